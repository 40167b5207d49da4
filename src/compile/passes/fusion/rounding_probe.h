// Finds out how an op's kernel rounds, by running it on a sample.
#pragma once

#include <optional>

#include "compile/passes/fusion/op_formulas.h"

namespace refleet::detail {

/// With which write_formula() gives the bits of ATen's kernel on `device`, if there is one.
std::optional<Rounding> probe_rounding(const Op& op, c10::Device device);

}  // namespace refleet::detail
