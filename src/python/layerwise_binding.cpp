#include <pybind11/stl.h>

#include <utility>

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

}  // namespace

void bind_layerwise(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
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
  module.def("require_updatable", &detail::require_updatable);
  module.def("require_state_of", &detail::require_state_of);
  module.def("make_update_state", &detail::make_update_state);
  module.def("restore_update_state", &detail::restore_update_state);
  module.def("lars_update", &detail::lars_update, WithoutGil());
  module.def("lamb_update", &detail::lamb_update, WithoutGil());
}

}  // namespace refleet::python
