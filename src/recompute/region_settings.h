// What a strategy sets for, and asks about, the calls of recompute() (regions) in the user's code.
#pragma once

#include <cstdint>
#include <memory>

namespace refleet::detail {

/// While the result lives, this thread's outermost eager regions offload every input that can move,
/// and a capture refuses regions. Destroy it on the same thread.
[[nodiscard]] std::shared_ptr<void> offload_regions();

/// How many regions the process has run, or marked under a capture, with gradients on.
std::int64_t regions_run();

}  // namespace refleet::detail
