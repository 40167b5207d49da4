// Some of torch's composite ops look at values in a way that their caller never sees. Traced as
// they are, they would leave guards that fail on almost every batch.
#pragma once

#include <cstdint>

#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {

/// Passes each op on to `next`, except for those parts of composite ops. While it lives, it follows
/// which composite op this thread is in.
class CompositeOpFilter final : public OpObserver {
 public:
  explicit CompositeOpFilter(OpObserver& next);
  CompositeOpFilter(const CompositeOpFilter&) = delete;
  CompositeOpFilter& operator=(const CompositeOpFilter&) = delete;
  ~CompositeOpFilter() override;

  void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               torch::jit::Stack& stack) override;

 private:
  void join_selected_weight(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack& stack);

  OpObserver& next_;
  std::uint64_t callback_;
  /// The operands so far of `refleet::selected_weight`, and the empty tensor that stands for the
  /// result of the latest op that it replaces.
  torch::jit::Stack operands_;
  at::Tensor stand_in_;
};

}  // namespace refleet::detail
