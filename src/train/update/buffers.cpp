#include "train/update/buffers.h"

#include <ATen/ops/where.h>

#include "interop/tensor/storages.h"

namespace refleet::detail {

void RunningStatistics::remember(const std::vector<NamedTensor>& buffers) {
  for (const NamedTensor& buffer : buffers) {
    if (buffer.in_norm && buffer.tensor.is_floating_point()) {
      remembered_[buffer.name] = buffer.tensor.clone();
    }
  }
}

void RunningStatistics::repair(const std::vector<NamedTensor>& buffers) const {
  for (const auto& [name, tensor, in_norm] : buffers) {
    const auto earlier = remembered_.find(name);
    if (earlier != remembered_.end() && earlier->second.sizes() == tensor.sizes()) {
      tensor.copy_(at::where(tensor.isfinite(), tensor, earlier->second));
    }
  }
}

void unify_buffers(const std::vector<NamedTensor>& buffers, Reducer& reducer) {
  // As offsets from rank 0's, so that equal buffers stay as they are, bit for bit.
  std::vector<at::Tensor> averaged;
  std::vector<at::Tensor> offsets;
  for (const NamedTensor& buffer : buffers) {
    if (unusual_kind(buffer.tensor) != nullptr) {
      continue;
    }
    const at::Tensor own = buffer.tensor.clone();
    reducer.broadcast(buffer.tensor);
    if (own.is_floating_point()) {
      averaged.push_back(buffer.tensor);
      offsets.push_back(own.sub(buffer.tensor).masked_fill_(own.eq(buffer.tensor), 0));
    }
  }
  reducer.sum(offsets);
  for (std::size_t index = 0; index < averaged.size(); ++index) {
    if (offsets[index].any().item<bool>()) {
      averaged[index].add_(offsets[index], 1.0 / reducer.size());
    }
  }
}

void RunningStatistics::list_state(StateFields& fields) {
  for (const auto& [name, tensor] : remembered_) {
    fields.contents("amp.finite." + name, tensor);
  }
}

}  // namespace refleet::detail
