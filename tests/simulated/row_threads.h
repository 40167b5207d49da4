#pragma once

#include <functional>

namespace refleet::simulated {

/// Runs `body(0)` to `body(count - 1)` on this thread, in turns, as the GPU threads that share a
/// row.
void run_in_turns(unsigned count, const std::function<void(unsigned)>& body);

/// Within such a body: returns once each of the others has come to its own call, or has ended.
void meet_other_threads();

}  // namespace refleet::simulated
