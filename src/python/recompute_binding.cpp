#include <pybind11/stl.h>
#include <refleet/recompute.h>
#include <refleet/rng_tracker.h>

#include <memory>
#include <optional>
#include <utility>

#include "python/bindings.h"
#include "python/held.h"
#include "python/saved_tensors.h"
#include "recompute/checkpoint_listener.h"
#include "recompute/region_settings.h"

namespace refleet::python {
namespace {

namespace py = pybind11;

/// Forwards to a `refleet._recompute.Region`.
class PythonRegion final : public detail::RegionFunction {
 public:
  explicit PythonRegion(py::object region) : region_(std::move(region)) {}

  std::vector<at::Tensor> run() override { return call<std::vector<at::Tensor>>("run"); }
  std::vector<at::Tensor> replay(const std::vector<at::Tensor>& inputs) override {
    return call<std::vector<at::Tensor>>("replay", inputs);
  }
  [[nodiscard]] std::string name() const override { return call<std::string>("name"); }
  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer) override {
    return python::pack_saved_tensors(std::move(packer));
  }

 private:
  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const py::gil_scoped_acquire gil;
    return region_.get().attr(method)(arguments...).template cast<Result>();
  }

  Held region_;
};

std::vector<at::Tensor> run_region(py::object region, const std::vector<at::Tensor>& inputs,
                                   bool use_reentrant, bool preserve_rng_state,
                                   std::vector<bool> offload, std::optional<Group> partition) {
  const auto function = std::make_shared<PythonRegion>(std::move(region));
  const py::gil_scoped_release released;
  return detail::run_region(function, inputs,
                            {.use_reentrant = use_reentrant,
                             .preserve_rng_state = preserve_rng_state,
                             .offload = std::move(offload),
                             .partition = std::move(partition)});
}

/// A C++ scope guard that Python ends by close(), not whenever the object is collected.
template <typename Guard>
struct Closable {
  std::unique_ptr<Guard> guard;
};

struct OffloadedRegions {
  std::shared_ptr<void> setting = detail::offload_regions();
};

template <typename Guard, typename... Arguments>
void bind_guard(py::module_& module, const char* name) {
  py::class_<Closable<Guard>>(module, name)
      .def(py::init([](const Arguments&... arguments) {
        return Closable<Guard>{std::make_unique<Guard>(arguments...)};
      }))
      .def("close", [](Closable<Guard>& self) { self.guard.reset(); });
}

}  // namespace

void bind_recompute(py::module_& module) {
  module.def("run_region", &run_region);
  module.def("select_offloaded", &detail::select_offloaded);
  module.def("chunk_ends", &detail::chunk_ends);
  module.def("is_recomputing", &is_recomputing,
             "Whether this thread is running a recomputed region for the second time.");
  module.def("is_capturing", [] { return detail::CheckpointListener::current() != nullptr; });
  module.def("regions_run", &detail::regions_run);
  module.def("reach_checkpoint", [](const std::string& name) {
    if (detail::CheckpointListener* listener = detail::CheckpointListener::current()) {
      listener->end_scope(name);
    }
  });
  module.def("add_random_stream", [](const std::string& name, std::uint64_t seed) {
    get_rng_state_tracker().add(name, seed);
  });
  module.def("reset_random_streams", [] { get_rng_state_tracker().reset(); });
  bind_guard<detail::ExcludedOps>(module, "ExcludedOps");
  bind_guard<OffloadedRegions>(module, "OffloadedRegions");
  bind_guard<RngStateTracker::Scope, std::string>(module, "RandomStreamScope");
}

}  // namespace refleet::python
