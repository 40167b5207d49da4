#include "eager_budget/cuda_graphs.h"

#include <stdexcept>

#include "base/refusal.h"
#include "eager_budget/eager_budget.h"

namespace refleet::detail {
namespace {

void require_no_capture() {
  if (DispatchMode::is_capturing()) {
    throw Refusal("it uses a CUDA graph, whose kernels a program would leave out",
                  "Call the graph's code itself")
        .at({});
  }
}

}  // namespace

void before_graph_replay() {
  require_no_capture();
  if (EagerStep* step = EagerBudget::followed_step()) {
    step->before_unseen_writes();
  }
}

void before_graph_recording() {
  require_no_capture();
  if (EagerBudget::followed_step() != nullptr) {
    throw std::runtime_error(
        "a CUDA graph cannot be recorded inside a memory budget, which would take its ops for done "
        "and free memory that it uses. Record it before the budget's scope, and replay it inside. "
        "With torch.compile, use a mode without CUDA graphs.");
  }
}

}  // namespace refleet::detail
