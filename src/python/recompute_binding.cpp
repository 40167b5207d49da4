#include <refleet/recompute.h>
#include <refleet/rng_tracker.h>

#include <memory>
#include <optional>
#include <utility>

#include "python/bindings.h"
#include "python/python_objects.h"
#include "recompute/checkpoint_listener.h"
#include "recompute/region_settings.h"

namespace refleet::python {
namespace {

/// Forwards to a `refleet._recompute.region.Region`.
class PythonRegion final : public detail::RegionFunction {
 public:
  explicit PythonRegion(py::object region) : region_(share(std::move(region))) {}

  std::vector<at::Tensor> run() override {
    return call_method<std::vector<at::Tensor>>(*region_, "run");
  }
  std::vector<at::Tensor> replay(const std::vector<at::Tensor>& inputs) override {
    return call_method<std::vector<at::Tensor>>(*region_, "replay", inputs);
  }
  [[nodiscard]] std::string name() const override {
    return call_method<std::string>(*region_, "name");
  }
  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer) override {
    return python::pack_saved_tensors(std::move(packer));
  }

 private:
  SharedObject region_;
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

}  // namespace

void bind_recompute(py::module_& module) {
  module.def("run_region", &run_region);
  module.def("select_offloaded", &detail::select_offloaded);
  module.def("chunk_ends", &detail::chunk_ends);
  module.def("is_recomputing", &is_recomputing,
             "Whether this thread is replaying a function that was given to `recompute`.");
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
  module.def("use_random_stream", [](const std::string& name) {
    return ClosableScope{.guard = std::make_shared<RngStateTracker::Scope>(name)};
  });
  module.def("exclude_ops",
             [] { return ClosableScope{.guard = std::make_shared<detail::ExcludedOps>()}; });
  module.def("offload_regions", [] { return ClosableScope{.guard = detail::offload_regions()}; });
}

}  // namespace refleet::python
