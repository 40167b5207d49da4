#include <string>

#include "deferred/deferred_key.h"
#include "eager_budget/eager_budget.h"
#include "interop/tensor/data_access_hook.h"
#include "python/bindings.h"
#include "python/python_objects.h"
#include "train/memory/eager_job.h"
#include "train/optimizer_core.h"

namespace refleet::python {
namespace {

using detail::EagerBudget;
using detail::EagerJob;

/// The core of a `refleet.MemoryBudget`, with the front end that it reports to.
struct PythonBudget final : PythonFrontEnd<detail::FrontEnd> {
  PythonBudget(const std::string& budget, const py::object& object, bool is_exact)
      : PythonFrontEnd(object),
        front_end(share(object)),
        text(budget),
        exact(is_exact),
        core(budget, is_exact) {}
  PythonBudget(const std::shared_ptr<EagerJob>& job, const py::object& object, bool is_exact)
      : PythonFrontEnd(object), front_end(share(object)), exact(is_exact), core(job, is_exact) {}

  SharedObject front_end;
  std::string text;
  bool exact;
  EagerBudget core;
};

}  // namespace

void bind_budget(py::module_& module) {
  module.def("supports_data_access_hooks", &detail::supports_data_access_hooks);
  module.def("before_graph_replay", &detail::before_graph_replay);
  module.def("before_graph_recording", &detail::before_graph_recording);
  module.def("is_inside_budget", &EagerBudget::is_entered);
  module.def("refuse_fsdp", &detail::refuse_fsdp);
  module.def("compute_deferred", [](const at::Tensor& tensor, const std::string& reader) {
    if (detail::is_deferred(tensor)) {
      const py::gil_scoped_release released;
      const c10::IValue item(tensor);
      detail::compute_deferred({&item, 1}, reader);
    }
  });
  py::class_<EagerJob, std::shared_ptr<EagerJob>>(module, "EagerJob")
      .def(py::init([](const std::string& limit, const std::string& host_limit) {
        return std::make_shared<EagerJob>(std::make_shared<detail::JobMemory>(limit, host_limit));
      }))
      .def("add_optimizer", &EagerJob::add_optimizer, WithoutGil())
      .def("remove_optimizer", &EagerJob::remove_optimizer, WithoutGil())
      .def(
          "prepare_update",
          [](EagerJob& job, py::handle front_end) {
            job.prepare_update(PythonFrontEnd<detail::FrontEnd>(front_end).model_tensors());
          },
          WithoutGil())
      .def("enter_loading", [](EagerJob& job, c10::Device device) {
        return ClosableScope{.guard = job.enter_loading(device)};
      });
  py::class_<PythonBudget>(module, "EagerBudget")
      .def(py::init<std::shared_ptr<EagerJob>, py::object, bool>())
      .def(py::init<std::string, py::object, bool>())
      .def_readonly("exact", &PythonBudget::exact)
      .def_readonly("text", &PythonBudget::text)
      .def("enter", [](PythonBudget& self) { self.core.enter(self); })
      .def(
          "leave",
          [](PythonBudget& self, bool by_error) {
            self.core.leave(by_error ? EagerBudget::Leaving::kByError
                                     : EagerBudget::Leaving::kDone);
          },
          WithoutGil())
      .def("leave_before_backward",
           [](PythonBudget& self) { self.core.leave(EagerBudget::Leaving::kBeforeBackward); })
      .def(
          "abandon", [](PythonBudget& self) { self.core.leave(EagerBudget::Leaving::kAbandoned); },
          WithoutGil())
      .def("awaits_backward", [](PythonBudget& self) { return self.core.awaits_backward(); })
      .def("expect_backward",
           [](PythonBudget& self, bool is_expected) { self.core.expect_backward(is_expected); })
      .def("limit_bytes", [](PythonBudget& self) { return self.core.limit_bytes(); })
      .def("rethrow_if_own", [](PythonBudget& self,
                                const std::string& message) { self.core.rethrow_if_own(message); })
      .def("report", [](PythonBudget& self) { return self.core.report(); });
}

}  // namespace refleet::python
