#include "train/start_up.h"

#include <c10/util/StringUtil.h>

#include <unordered_set>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/gradients/weights.h"
#include "train/strategy/strategy_text.h"

namespace refleet::detail {

std::vector<NamedTensor> shared_tensors(const OptimizerAdapter& adapter,
                                        const std::vector<ParameterGroup>& groups) {
  std::vector<NamedTensor> tensors;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const std::vector<NamedTensor>& list :
       {adapter.parameters(), name_by_place(groups), adapter.buffers()}) {
    for (const NamedTensor& named : list) {
      if (seen.insert(named.tensor.unsafeGetTensorImpl()).second) {
        tensors.push_back(named);
      }
    }
  }
  return tensors;
}

std::string describe_tensors(const std::vector<NamedTensor>& tensors) {
  std::string text;
  for (const auto& [name, tensor, in_norm] : tensors) {
    const char* kind = unusual_kind(tensor);
    text += format("{}: {}", name, kind != nullptr ? kind : TensorMeta::of(tensor).type_name());
    if (kind == nullptr && !tensor.is_contiguous()) {
      text += format(" with strides {}", c10::Join(", ", tensor.strides()));
    }
    text += tensor.requires_grad() ? ", trainable\n" : "\n";
  }
  return text;
}

std::string describe_set_up(DistributedStrategy strategy, std::optional<double> max_grad_norm,
                            const OptimizerAdapter& adapter,
                            const std::vector<ParameterGroup>& groups) {
  // Ranks may have different memory, and plan differently.
  strategy.recompute_configs.memory_budget = {};
  std::string text =
      format("{}the end of the strategy\nmax_grad_norm {}\n{}{}\n", to_prototxt(strategy),
             max_grad_norm.value_or(0), describe_tensors(shared_tensors(adapter, groups)),
             adapter.optimizer_name());
  for (const ParameterGroup& group : groups) {
    text += format(
        "a group of {} parameters with lr {}, weight decay {}, momentum {}, nesterov {}, betas {} "
        "and {}, eps {} {}\n",
        group.parameters.size(), group.lr, group.weight_decay, group.momentum, group.nesterov,
        group.beta1, group.beta2, group.eps, group.unusual_setting);
  }
  return text + describe_tensors(name_by_place(groups));
}

std::string run_start_up(const std::vector<NamedTensor>& tensors, const Reducer& reducer) {
  std::string text;
  for (const auto& [name, tensor, in_norm] : tensors) {
    if (reducer.size() > 1 && unusual_kind(tensor) == nullptr) {
      reducer.broadcast(tensor);
      text +=
          format("refleet::broadcast({}: {}, root=0)\n", name, TensorMeta::of(tensor).type_name());
    }
  }
  return text;
}

}  // namespace refleet::detail
