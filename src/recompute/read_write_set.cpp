#include "recompute/read_write_set.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "interop/dispatch/op_info.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/generators.h"

namespace refleet::detail {
namespace {

const c10::StorageImpl* address_of(const at::Tensor& tensor) {
  const bool has_memory = tensor.defined() && unusual_kind(tensor) == nullptr &&
                          !tensor.unsafeGetTensorImpl()->is_wrapped_number();
  return has_memory ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

std::string type_of(const ReadWriteSet::External& external) {
  return TensorMeta{.dtype = external.dtype, .sizes = external.sizes}.type_name();
}

bool has_storage_of(const std::vector<ReadWriteSet::External>& list,
                    const ReadWriteSet::External& entry) {
  return std::ranges::any_of(
      list, [&](const ReadWriteSet::External& other) { return other.storage == entry.storage; });
}

ByteRange bytes_of(const at::Tensor& tensor) {
  return {.begin = tensor.storage_offset() * tensor.element_size(),
          .end = static_cast<std::int64_t>(at::detail::computeStorageNbytes(
              tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset()))};
}

}  // namespace

ReadWriteSet::ReadWriteSet(const std::vector<at::Tensor>& inputs, ReplayContext* context)
    : context_(context) {
  for (const at::Tensor& input : inputs) {
    if (External* external = find_or_add(input)) {
      // A trainable leaf is replayed as the very same tensor, like any weight.
      external->is_input = !is_trainable_leaf(input);
      streams_.add_current(input.device());
    }
  }
}

ReadWriteSet::External* ReadWriteSet::find_or_add(const at::Tensor& tensor) {
  const c10::StorageImpl* address = address_of(tensor);
  if (address == nullptr || tensor.is_inference()) {
    return nullptr;
  }
  const auto [place, is_new] = indices_.emplace(address, static_cast<int>(externals_.size()));
  if (is_new) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    externals_.push_back({.storage = tensor.storage().getWeakStorageImpl(),
                          .version_counter = counter,
                          .version = counter.current_version(),
                          .dtype = tensor.scalar_type(),
                          .sizes = c10::DimVector(tensor.sizes()),
                          .bytes = bytes_of(tensor)});
  }
  if (place->second == kMadeInside) {
    return nullptr;
  }
  External& external = externals_[place->second];
  const ByteRange bytes = bytes_of(tensor);
  external.bytes = {.begin = std::min(external.bytes.begin, bytes.begin),
                    .end = std::max(external.bytes.end, bytes.end)};
  return &external;
}

const ReadWriteSet::External* ReadWriteSet::find(const WeakStorage& storage) const {
  const auto place = indices_.find(storage._unsafe_get_target());
  return place == indices_.end() || place->second == kMadeInside ? nullptr
                                                                 : &externals_[place->second];
}

/// An op may draw from a generator that it is given, or from that of any device that it touches.
void ReadWriteSet::note_devices(std::span<const c10::IValue> arguments) {
  static const std::optional<c10::DeviceType> accelerator = at::getAccelerator();
  for (const c10::IValue& argument : arguments) {
    c10::Device device = argument.isDevice() ? argument.toDevice() : c10::Device(c10::kCPU);
    if (argument.isTensor() && argument.toTensor().defined()) {
      device = argument.toTensor().device();
    }
    if (argument.isGenerator()) {
      context_->add(argument.toGenerator());
    } else if (device.type() == accelerator && device.has_index()) {
      context_->add(default_generator(device));
      streams_.add_current(device);
    }
  }
}

void ReadWriteSet::before_op(const ObservedCall& call) {
  if (call.info.lifts_constant) {
    after_op(call.arguments);
  }
  if (context_ != nullptr) {
    note_devices(call.arguments);
  }
  if (call.info.ignores_data) {
    return;
  }
  forget_refills();
  // Reads come first, since an op may be given the same storage to read and to write.
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    External* external = find_or_add(tensor);
    if (external == nullptr) {
      return;
    }
    if (!external->is_input && context_ != nullptr) {
      in_op_.emplace_back(tensor, tensor.numel());
    }
    if (std::ranges::count(call.written, position) == 0) {
      external->is_read = external->is_read || (!external->is_written && !call.info.only_views);
    }
    if (context_ == nullptr && std::cmp_less(tensor.storage().nbytes(), bytes_of(tensor).end)) {
      forbid_freed(tensor, call);
    }
  });
  if (call.written.empty()) {
    return;
  }
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    if (std::ranges::count(call.written, position) > 0) {
      note_write(tensor, call, position);
    }
  });
}

/// The kernel would crash. A listener cannot throw, so the storage does.
void ReadWriteSet::forbid_freed(const at::Tensor& tensor, const ObservedCall& call) {
  if (!call.op.hasTag(at::Tag::inplace_view)) {
    forbidden_.push_back(tensor.storage());
    forbid_data_access(
        *tensor.storage().unsafeGetStorageImpl(),
        format("a tensor ({}) that a recomputed region reads has been freed since forward, by a "
               "resize of its storage. Fill it again before backward reaches the region.",
               TensorMeta::of(tensor).type_name()));
  }
}

void ReadWriteSet::note_write(const at::Tensor& tensor, const ObservedCall& call, int position) {
  if (address_of(tensor) == nullptr || tensor.is_inference()) {
    return;
  }
  External* external = find_or_add(tensor);
  if (external != nullptr && std::exchange(external->is_written, true)) {
    return;
  }
  const bool keeps_original = external != nullptr && context_ != nullptr;
  const c10::FunctionSchema& schema = call.op.schema();
  if ((schema.arguments()[position].is_out() || schema.name() == "aten::copy_") &&
      tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes() &&
      (external == nullptr || !(external->is_read || external->is_input))) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    overwrites_.push_back({.version_counter = counter, .version = counter.current_version()});
    if (keeps_original) {
      external->is_overwritten = true;
      copied_overwrites_.emplace_back(overwrites_.back(), external - externals_.data());
    }
  }
  if (keeps_original) {
    const KernelScope kernels;
    external->original = clone_storage(tensor.storage());
  }
}

/// What a refill wrote over is garbage, and its owner sees to it that a replay finds the contents.
/// So the region counts as only reading that storage.
void ReadWriteSet::forget_refills() {
  std::erase_if(copied_overwrites_, [&](const auto& entry) {
    const auto& [overwrite, index] = entry;
    if (overwrite.is_refill()) {
      externals_[index].is_written = externals_[index].is_overwritten = false;
      externals_[index].original = {};
    }
    return overwrite.is_refill();
  });
}

bool ReadWriteSet::has_refills() const {
  return had_refills_ || std::ranges::any_of(overwrites_, &Overwrite::is_refill);
}

void ReadWriteSet::after_op(std::span<const c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    note_made(tensor);
  });
  for (const auto& [tensor, elements] : in_op_) {
    if (tensor.numel() != elements) {
      resized_ = format("{} elements, and now {}", elements, tensor.numel());
    }
  }
  in_op_.clear();
  for (const c10::Storage& storage : std::exchange(forbidden_, {})) {
    allow_data_access(*storage.unsafeGetStorageImpl());
  }
}

void ReadWriteSet::after_write(const c10::StorageImpl* storage) {
  writes_after_last_save_ = writes_after_last_save_ || saved_.count(storage) > 0;
}

void ReadWriteSet::note_made(const at::Tensor& tensor) {
  const auto [place, is_new] = indices_.emplace(address_of(tensor), kMadeInside);
  if (is_new && place->first != nullptr && context_ != nullptr) {
    made_.push_back(tensor.storage().getWeakStorageImpl());
  }
}

void ReadWriteSet::note_saved(const at::Tensor& tensor) {
  note_made(tensor);
  saved_.insert(address_of(tensor));
  writes_after_last_save_ = false;
}

void ReadWriteSet::finish() {
  indices_ = {};
  saved_ = {};
  in_op_.clear();
  std::erase_if(made_, [](const WeakStorage& storage) { return storage.expired(); });
  made_.shrink_to_fit();
  forget_refills();
  had_refills_ = has_refills();
  overwrites_ = {};
  copied_overwrites_ = {};
  for (External& external : externals_) {
    // Whoever has freed it within the region must write it again before a replay reads it.
    const bool is_freed =
        std::cmp_less(external.storage._unsafe_get_target()->nbytes(), external.bytes.end);
    external.is_written = external.is_written || is_freed;
    if (external.is_input || is_freed) {
      external.original = {};
    }
  }
}

void ReadWriteSet::start_watching() {
  for (External& external : externals_) {
    if (external.is_written || external.watch) {
      continue;
    }
    if (const c10::Storage storage(external.storage.lock()); storage) {
      external.watch = StorageWatch::start(storage, external.bytes);
    }
  }
}

std::vector<ReadWriteSet::External> ReadWriteSet::stop_watching() {
  std::vector<External> written;
  for (External& external : externals_) {
    // One that was resized is taken to have been refilled, as autograd takes a saved weight.
    if (!external.watch || external.watch->change() != StorageWatch::Change::kWritten) {
      external.watch.reset();
    } else if (const c10::Storage storage(external.storage.lock()); storage) {
      written.push_back(external);
      written.back().watch = StorageWatch::start(storage, external.bytes);
    }
  }
  return written;
}

c10::Storage ReadWriteSet::original_of(const at::Tensor& input) const {
  const auto place = indices_.find(address_of(input));
  const bool is_input =
      place != indices_.end() && place->second != kMadeInside && externals_[place->second].is_input;
  return is_input ? externals_[place->second].original : c10::Storage();
}

std::optional<std::string> ReadWriteSet::overwritten() const {
  for (const External& external : externals_) {
    if (!external.is_written && external.version_counter.current_version() != external.version) {
      return type_of(external);
    }
  }
  return std::nullopt;
}

std::optional<std::string> ReadWriteSet::replaced_in(const ReadWriteSet& replay) const {
  // Compiled code's results, which no op has made, would pass for external tensors. FSDP reads
  // shards only in a run that gathers them, and makes each weight in the first.
  if (has_compiled_code_ || has_refills() || replay.has_refills()) {
    return std::nullopt;
  }
  for (const External& now : replay.externals_) {
    // One that is gone was made with no op, unless the first run left it for the replay to rebind.
    const bool is_temporary = now.storage.expired() && std::ranges::count(made_, now.storage) == 0;
    if (now.is_input || is_temporary || has_storage_of(externals_, now)) {
      continue;
    }
    for (const External& was : externals_) {
      if (!was.is_input && was.dtype == now.dtype && was.sizes == now.sizes &&
          !has_storage_of(replay.externals_, was)) {
        return type_of(was);
      }
    }
  }
  return std::nullopt;
}

std::optional<std::string> ReadWriteSet::left_unwritten_by(const ReadWriteSet& replay) const {
  for (const External& was : externals_) {
    const External* now = was.is_overwritten && was.original ? replay.find(was.storage) : nullptr;
    if (now != nullptr && now->is_read) {
      return type_of(was);
    }
  }
  return std::nullopt;
}

std::optional<std::string> ReadWriteSet::used_unchanged(
    const std::vector<External>& written) const {
  for (const External& was : written) {
    if (find(was.storage) != nullptr && was.watch &&
        was.watch->change() == StorageWatch::Change::kNone) {
      return type_of(was);
    }
  }
  return std::nullopt;
}

}  // namespace refleet::detail
