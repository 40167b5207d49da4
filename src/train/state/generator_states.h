// torch's default generators and the named random streams, as saved state.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

namespace refleet::detail {

/// Throws std::invalid_argument inside a named stream's scope.
c10::IValue save_generators();
/// Checks the state, and returns what installs it. That of a device which is not here is left out.
std::function<void()> prepare_generators(const c10::IValue& saved);

}  // namespace refleet::detail
