// Imitates the GPU threads that share a row of a generated kernel, with their barriers.
#pragma once

#include <functional>

namespace refleet::simulated {

/// Runs `body(0)` to `body(count - 1)` on this thread, in turns, as the GPU threads that share a
/// row.
void run_in_turns(unsigned count, const std::function<void(unsigned)>& body);

/// A barrier for such bodies: returns once each of the others has called it too, or has ended.
void sync_row_threads();

}  // namespace refleet::simulated
