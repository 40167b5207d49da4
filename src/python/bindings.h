// The areas of the extension module.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace refleet::python {

void bind_strategy(pybind11::module_& module);
void bind_compile(pybind11::module_& module);
void bind_budget(pybind11::module_& module);
void bind_group(pybind11::module_& module);
void bind_layerwise(pybind11::module_& module);
void bind_optimizer(pybind11::module_& module);
void bind_state(pybind11::module_& module);
void bind_recompute(pybind11::module_& module);
void bind_autocast(pybind11::module_& module);

}  // namespace refleet::python
