// Estimates an op's time from its shapes alone. The seconds are those of a typical machine.
#pragma once

#include <cstdint>

#include "ir/program.h"

namespace refleet::detail {

bool is_matrix_product(const Op& op);

/// The op must have its results. `device` is the program's.
double estimated_seconds(const Op& op, c10::Device device);
double estimated_copy_seconds(std::int64_t bytes, c10::Device device);

}  // namespace refleet::detail
