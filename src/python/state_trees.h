// Between Python's plain values and the core's trees. The caller has the GIL.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/utils/pybind.h>

namespace refleet::python {

/// For what `refleet._plain_values.to_plain` returns.
c10::IValue to_tree(pybind11::handle object);
pybind11::object from_tree(const c10::IValue& tree);

}  // namespace refleet::python
