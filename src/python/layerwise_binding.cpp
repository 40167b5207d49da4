#include <pybind11/stl.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "python/bindings.h"
#include "train/update/layerwise.h"

namespace refleet::python {

namespace py = pybind11;

namespace {

using detail::LambSettings;
using detail::LarsSettings;

template <typename Settings>
Settings validated(const Settings& settings) {
  detail::require_valid(settings);
  return settings;
}

/// `find(weight)` returns a state's step and tensors; `store(weight, step, tensors)` keeps them.
void run_layerwise_step(const std::vector<detail::LayerwiseGroup>& groups, py::handle find,
                        py::handle store) {
  const py::gil_scoped_release released;
  detail::layerwise_step(
      groups,
      [find](const at::Tensor& weight) {
        const py::gil_scoped_acquire gil;
        auto [step, tensors] =
            find(weight).cast<std::pair<std::int64_t, std::vector<at::Tensor>>>();
        return detail::LayerwiseState{.step = step, .tensors = std::move(tensors)};
      },
      [store](const at::Tensor& weight, const detail::LayerwiseState& state) {
        const py::gil_scoped_acquire gil;
        store(weight, state.step, state.tensors);
      });
}

}  // namespace

void bind_layerwise(py::module_& module) {
  py::class_<LarsSettings>(module, "LarsSettings")
      .def(py::init([](double lr, double momentum, double lars_coeff, double decay, double eps) {
        return validated(LarsSettings{.lr = lr,
                                      .momentum = momentum,
                                      .lars_coeff = lars_coeff,
                                      .weight_decay = decay,
                                      .epsilon = eps});
      }));
  py::class_<LambSettings>(module, "LambSettings")
      .def(py::init([](double lr, std::pair<double, double> betas, double eps, double decay) {
        return validated(LambSettings{.lr = lr,
                                      .beta1 = betas.first,
                                      .beta2 = betas.second,
                                      .eps = eps,
                                      .weight_decay = decay});
      }));
  module.def("layerwise_step", &run_layerwise_step);
  module.def("restore_update_state", &detail::restore_update_state);
}

}  // namespace refleet::python
