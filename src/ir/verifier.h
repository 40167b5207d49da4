// Checks that a program is well formed, so that a faulty pass is found before any kernel runs.
#pragma once

#include "ir/program.h"

namespace refleet::detail {

/// Throws std::logic_error, naming the op, unless every value and generator state is made once and
/// before its uses, and every tensor lies within its value.
void verify(const Program& program);

}  // namespace refleet::detail
