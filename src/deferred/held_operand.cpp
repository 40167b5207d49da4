#include "deferred/held_operand.h"

#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

/// Up to this size, copying an operand is cheaper than watching it.
constexpr std::int64_t kLargestCopiedOperandBytes = 64 << 10;

at::Tensor byte_range_of(const at::Tensor& tensor) {
  const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
  return make_tensor(
      tensor.storage(),
      {.sizes = {TensorMeta::of(tensor).extent_bytes() - begin}, .strides = {1}, .offset = begin});
}

}  // namespace

HeldOperand::HeldOperand(const at::Tensor& tensor)
    : bytes_(byte_range_of(tensor)),
      is_weight_(is_trainable_leaf(tensor.is_view() ? at::Tensor(tensor._base()) : tensor)) {
  if (bytes_.numel() <= kLargestCopiedOperandBytes) {
    keep_copy();
    return;
  }
  counter_ = tensor.unsafeGetTensorImpl()->version_counter();
  version_ = counter_.enabled() ? counter_.current_version() : 0;
  renew_watch();
}

bool HeldOperand::has_changed() const {
  return !bytes_.defined() || (counter_.enabled() && counter_.current_version() != version_) ||
         (watch_ && watch_->change() != StorageWatch::Change::kNone);
}

at::Tensor HeldOperand::bytes() const {
  // Under a storage of its own, so that kernels that read it set off no data access hook.
  if (is_freed()) {
    return rebase(shared_);
  }
  return has_changed() ? at::Tensor() : rebase(bytes_);
}

bool HeldOperand::lies_in(const c10::Storage& storage) const {
  return bytes_.defined() && !is_freed() && same_storage(bytes_.storage(), storage);
}

void HeldOperand::keep_copy() {
  const at::Tensor original = bytes();
  const UnobservedScope unobserved;
  const at::Tensor copy =
      original.defined() ? as_bytes(clone_storage(original.storage())) : at::Tensor();
  discard();
  bytes_ = copy;
}

void HeldOperand::discard() {
  watch_.reset();
  counter_ = {};
  bytes_.reset();
  shared_.reset();
}

void HeldOperand::share_memory() {
  if (watch_ && !shared_.defined() && !has_changed()) {
    shared_ = make_tensor(second_owner_of(bytes_.storage()), TensorMeta::of(bytes_));
  }
}

void HeldOperand::renew_watch() {
  if (is_freed()) {
    return;
  }
  if (has_changed()) {
    discard();
    return;
  }
  const std::int64_t begin = bytes_.storage_offset();
  watch_ = StorageWatch::start(bytes_.storage(), {.begin = begin, .end = begin + bytes_.numel()});
}

}  // namespace refleet::detail
