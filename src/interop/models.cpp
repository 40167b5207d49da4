#include <refleet/detail/models.h>

#include <iomanip>
#include <limits>
#include <sstream>
#include <stdexcept>

namespace refleet::detail {
namespace {

void describe_module(const torch::nn::Module& module, StepCall& call, std::ostream& key) {
  // pretty_print is where torch's own modules show their options, such as dropout's rate.
  key << '(' << &module << module.is_training();
  module.pretty_print(key);
  for (const auto& tensors : {module.parameters(/*recurse=*/false), module.buffers(false)}) {
    call.state.insert(call.state.end(), tensors.begin(), tensors.end());
  }
  for (const auto& child : module.children()) {
    describe_module(*child, call, key);
  }
  key << ')';
}

}  // namespace

void Models::describe(StepCall& call) const {
  std::ostringstream key;
  key << std::setprecision(std::numeric_limits<double>::max_digits10);
  for (const auto& module : modules_) {
    if (!module) {
      throw std::invalid_argument("the model is a null pointer; pass a module");
    }
    describe_module(*module, call, key);
  }
  call.key += key.str();
}

}  // namespace refleet::detail
