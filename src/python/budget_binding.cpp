#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <utility>

#include "eager_budget/budget_core.h"
#include "eager_budget/cuda_graphs.h"
#include "interop/tensor/data_access_hook.h"
#include "python/bindings.h"
#include "python/held.h"
#include "python/python_front_end.h"

namespace py = pybind11;

namespace refleet::python {
namespace {

class PythonBudget final : public PythonFrontEnd<detail::FrontEnd> {
 public:
  PythonBudget(const std::string& budget, py::object front_end)
      : front_end_(std::move(front_end)), core_(budget) {}

  void enter() { core_.enter(*this); }
  void leave(bool by_error) {
    using Leaving = detail::BudgetCore::Leaving;
    core_.leave(by_error ? Leaving::kByError : Leaving::kDone);
  }
  void rethrow_if_own(const std::string& message) const { core_.rethrow_if_own(message); }
  [[nodiscard]] Report report() const { return core_.report(); }

 private:
  [[nodiscard]] py::handle object() const override { return front_end_.get(); }

  Held front_end_;
  detail::BudgetCore core_;
};

}  // namespace

void bind_budget(py::module_& module) {
  module.def("tripwires_are_announced", &detail::supports_data_access_hooks);
  module.def("before_graph_replay", &detail::before_graph_replay);
  module.def("before_graph_recording", &detail::before_graph_recording);
  py::class_<PythonBudget>(module, "BudgetCore")
      .def(py::init<std::string, py::object>())
      .def("enter", &PythonBudget::enter)
      .def("leave", &PythonBudget::leave)
      .def("rethrow_if_own", &PythonBudget::rethrow_if_own)
      .def("report", &PythonBudget::report);
}

}  // namespace refleet::python
