// The size of an op's results, before it has run.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <span>

namespace refleet::detail {

/// By the Meta kernel of one of ATen's ops, or 0 if there is none that can tell. That kernel may be
/// Python's, so hold no lock that a thread with the GIL may want.
std::int64_t result_bytes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

}  // namespace refleet::detail
