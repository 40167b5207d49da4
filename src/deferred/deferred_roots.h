// Decides which calls begin a chain of deferred ops: a large product, or an op that makes a tensor
// of the size of one that is deferred already.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>

#include "deferred/deferred_tensor.h"
#include "deferred/deferring_step.h"

namespace refleet::detail {

class DeferredRoots {
 public:
  using Root = std::shared_ptr<const DeferredRoot>;

  /// Each returns null for a call of another kind. This one is for a product in forward.
  [[nodiscard]] Root of_product(const c10::OperatorHandle& op,
                                std::span<const c10::IValue> arguments, DeferringStep& step) const;
  /// Backward makes a large value's gradient from small tensors, so only the size shows that.
  [[nodiscard]] Root of_expansion(const c10::OperatorHandle& op, const OpInfo& info,
                                  std::span<const c10::IValue> arguments,
                                  DeferringStep& step) const;
  /// An embedding may be tied to a head whose product has as many columns as it has rows.
  [[nodiscard]] Root of_embedding_gradient(const c10::OperatorHandle& op,
                                           std::span<const c10::IValue> arguments) const;

  void note_large_value(std::int64_t elements, const Root& root);
  /// For a product that leads to a random op, such as dropout. That is made whole anyway, so
  /// deferring others of its kind would only keep them from being evicted.
  void give_up(const DeferredRoot& root);
  void end_step() { by_elements_.clear(); }

 private:
  std::map<std::int64_t, Root> by_elements_;
  /// Inner sizes and columns.
  std::set<std::pair<std::int64_t, std::int64_t>> given_up_;
};

}  // namespace refleet::detail
