#pragma once

#include <functional>

namespace refleet::detail {

/// Call during a backward. Runs `callback` when the outermost one has ended, whereas autograd's own
/// callbacks run at the end of each reentrant checkpoint. If backward fails, it is only destroyed.
void run_after_backward(std::function<void()> callback);

}  // namespace refleet::detail
