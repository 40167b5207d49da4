// A CUDA graph reads and writes memory with no op, so a front end announces its use.
#pragma once

namespace refleet::detail {

/// Both throw CaptureError in a capture, and do nothing on a thread that is outside a budget.
void before_graph_replay();
/// Throws std::runtime_error inside a budget.
void before_graph_recording();

}  // namespace refleet::detail
