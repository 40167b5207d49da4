#include "recompute/read_write_set.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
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
                          .sizes = c10::DimVector(tensor.sizes())});
  }
  return place->second == kMadeInside ? nullptr : &externals_[place->second];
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
  if (call.lifts_constant) {
    after_op(call.arguments);
  }
  if (context_ != nullptr) {
    note_devices(call.arguments);
  }
  if (call.ignores_data) {
    return;
  }
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    External* external = find_or_add(tensor);
    if (external != nullptr && !external->is_input && context_ != nullptr) {
      in_op_.emplace_back(tensor, tensor.numel());
    }
    if (std::ranges::count(call.written, position) == 0) {
      return;
    }
    if (external != nullptr && !std::exchange(external->is_written, true) && context_ != nullptr) {
      const KernelScope kernels;
      external->original = clone_storage(tensor.storage());
    }
  });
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
  for (External& external : externals_) {
    if (external.is_input) {
      external.original = {};
    }
  }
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
  // Compiled code's results, which no op has made, would pass for external tensors.
  if (has_compiled_code_) {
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

void RewoundBuffers::wait_for_streams() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.join(stream->device());
    if (has_pinned_) {
      stream->synchronize();
    }
  }
}

void RewoundBuffers::signal_streams() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.lead(stream->device());
  }
}

RewoundBuffers::RewoundBuffers(const ReadWriteSet& read_write_set)
    : streams_(read_write_set.streams()) {
  has_pinned_ =
      std::ranges::any_of(read_write_set.externals(), [](const ReadWriteSet::External& external) {
        return external.original && is_pinned(c10::Storage(external.storage.lock()));
      });
  wait_for_streams();
  const KernelScope kernels;
  std::vector<c10::Storage> originals;
  for (const ReadWriteSet::External& external : read_write_set.externals()) {
    c10::Storage storage(external.storage.lock());
    if (external.is_input || !external.original || !storage) {
      continue;
    }
    originals.push_back(external.original);
    buffers_.push_back({.storage = storage,
                        .contents = clone_storage(storage),
                        .version_counter = external.version_counter,
                        .version = external.version_counter.current_version()});
  }
  // Only now, so that running out of memory above leaves every buffer as it was.
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    copy_into(buffers_[index].storage, originals[index]);
  }
  signal_streams();
}

// NOLINTNEXTLINE(bugprone-exception-escape): waits, and copies between live storages
RewoundBuffers::~RewoundBuffers() {
  wait_for_streams();
  const KernelScope kernels;
  for (SavedBuffer& buffer : buffers_) {
    copy_into(buffer.storage, buffer.contents);
    buffer.version_counter.set_version(buffer.version);
  }
  signal_streams();
}

}  // namespace refleet::detail
