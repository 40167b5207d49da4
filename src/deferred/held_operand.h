// An operand of a deferred op that has its data. The op runs later, so the operand must not change
// meanwhile: it is copied before a write that we see, and any other write is detected.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "interop/tensor/storage_watch.h"

namespace refleet::detail {

class HeldOperand {
 public:
  explicit HeldOperand(const at::Tensor& tensor);

  /// From the operand's first element to its last. Undefined if they have changed.
  [[nodiscard]] at::Tensor bytes() const;
  [[nodiscard]] bool lies_in(const c10::Storage& storage) const;
  /// Whether it is a trainable leaf, or a view of one.
  [[nodiscard]] bool is_weight() const { return is_weight_; }

  /// Call one of these before an op writes the storage.
  void keep_copy();
  void discard();
  /// From now on the operand keeps its memory, even if the storage is resized to nothing.
  void share_memory();
  /// A watch may rely on the data access hook of an eager step, which ends with that step.
  void renew_watch();

 private:
  [[nodiscard]] bool has_changed() const;
  [[nodiscard]] bool is_freed() const { return shared_.defined() && watch_->is_resized(); }

  at::Tensor bytes_;
  /// The same bytes under a second owner. Defined only while there is a watch.
  at::Tensor shared_;
  bool is_weight_;
  c10::VariableVersion counter_;
  std::uint32_t version_ = 0;
  std::shared_ptr<StorageWatch> watch_;
};

}  // namespace refleet::detail
