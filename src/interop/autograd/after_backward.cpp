#include "interop/autograd/after_backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <memory>
#include <utility>

namespace refleet::detail {

void run_after_backward(std::function<void()> callback) {
  namespace autograd = torch::autograd;
  autograd::Engine::get_default_engine().queue_callback([callback = std::move(callback)]() mutable {
    // A node that is still running has started this backward, and its hooks belong to the outer
    // one.
    const auto outer = autograd::get_current_node();
    if (!outer) {
      std::exchange(callback, {})();
      return;
    }
    outer->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [once = std::exchange(callback, {})](const autograd::variable_list& outputs,
                                             const autograd::variable_list& /*inputs*/) mutable {
          if (once) {
            run_after_backward(std::exchange(once, {}));
          }
          return outputs;
        }));
  });
}

}  // namespace refleet::detail
