// A model's buffers, which forward writes and each rank keeps to itself.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>

#include <map>
#include <string>
#include <vector>

#include "train/gradients/reducer.h"

namespace refleet::detail {

/// Keeps an overflow in forward from ruining normalisation layers' statistics for good.
class RunningStatistics {
 public:
  void remember(const std::vector<NamedTensor>& buffers);
  /// Each entry that is not finite gets its remembered value back.
  void repair(const std::vector<NamedTensor>& buffers) const;
  void list_state(StateFields& fields);

 private:
  std::map<std::string, at::Tensor> remembered_;
};

/// Floating-point buffers become their mean over the ranks, and the others rank 0's.
void unify_buffers(const std::vector<NamedTensor>& buffers, Reducer& reducer);

}  // namespace refleet::detail
