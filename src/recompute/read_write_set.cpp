#include "recompute/read_write_set.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/generators.h"
#include "interop/tensor/pinned_memory.h"

namespace refleet::detail {
namespace {

const c10::StorageImpl* address_of(const at::Tensor& tensor) {
  const bool has_memory = tensor.defined() && unusual_kind(tensor) == nullptr &&
                          !tensor.unsafeGetTensorImpl()->is_wrapped_number();
  return has_memory ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

std::string type_of(const ReadWriteSet::Outside& outside) {
  return TensorMeta{.dtype = outside.dtype, .sizes = outside.sizes}.type_name();
}

bool has_storage_of(const std::vector<ReadWriteSet::Outside>& list,
                    const ReadWriteSet::Outside& entry) {
  return std::ranges::any_of(
      list, [&](const ReadWriteSet::Outside& other) { return other.storage == entry.storage; });
}

}  // namespace

ReadWriteSet::ReadWriteSet(const std::vector<at::Tensor>& inputs, ReplayContext* ambient)
    : ambient_(ambient) {
  for (const at::Tensor& input : inputs) {
    if (Outside* outside = meet(input)) {
      // A trainable leaf is replayed as the very same tensor, like any weight.
      outside->is_input = !is_trainable_leaf(input);
      streams_.add_current(input.device());
    }
  }
}

ReadWriteSet::Outside* ReadWriteSet::meet(const at::Tensor& tensor) {
  const c10::StorageImpl* address = address_of(tensor);
  if (address == nullptr || tensor.is_inference()) {
    return nullptr;
  }
  const auto [place, is_new] = places_.emplace(address, static_cast<int>(outside_.size()));
  if (is_new) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    outside_.push_back({.storage = tensor.storage().getWeakStorageImpl(),
                        .version_counter = counter,
                        .version = counter.current_version(),
                        .dtype = tensor.scalar_type(),
                        .sizes = c10::DimVector(tensor.sizes())});
  }
  return place->second == kMadeInside ? nullptr : &outside_[place->second];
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
      ambient_->add(argument.toGenerator());
    } else if (device.type() == accelerator && device.has_index()) {
      ambient_->add(default_generator(device));
      streams_.add_current(device);
    }
  }
}

void ReadWriteSet::before_op(const ObservedCall& call) {
  if (call.lifts_constant) {
    after_op(call.arguments);
  }
  if (ambient_ != nullptr) {
    note_devices(call.arguments);
  }
  if (call.ignores_data) {
    return;
  }
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    Outside* outside = meet(tensor);
    if (outside != nullptr && !outside->is_input && ambient_ != nullptr) {
      in_op_.emplace_back(tensor, tensor.numel());
    }
    if (std::ranges::count(call.written, position) == 0) {
      return;
    }
    if (outside != nullptr && !std::exchange(outside->is_written, true) && ambient_ != nullptr) {
      const KernelScope kernels;
      outside->original = clone_storage(tensor.storage());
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
  const auto [place, is_new] = places_.emplace(address_of(tensor), kMadeInside);
  if (is_new && place->first != nullptr && ambient_ != nullptr) {
    made_.push_back(tensor.storage().getWeakStorageImpl());
  }
}

void ReadWriteSet::note_saved(const at::Tensor& tensor) {
  note_made(tensor);
  saved_.insert(address_of(tensor));
  writes_after_last_save_ = false;
}

void ReadWriteSet::finish() {
  places_ = {};
  saved_ = {};
  in_op_.clear();
  std::erase_if(made_, [](const WeakStorage& storage) { return storage.expired(); });
  made_.shrink_to_fit();
  for (Outside& outside : outside_) {
    if (outside.is_input) {
      outside.original = {};
    }
  }
}

c10::Storage ReadWriteSet::original_of(const at::Tensor& input) const {
  const auto place = places_.find(address_of(input));
  const bool is_kept =
      place != places_.end() && place->second != kMadeInside && outside_[place->second].is_input;
  return is_kept ? outside_[place->second].original : c10::Storage();
}

std::optional<std::string> ReadWriteSet::overwritten() const {
  for (const Outside& outside : outside_) {
    if (!outside.is_written && outside.version_counter.current_version() != outside.version) {
      return type_of(outside);
    }
  }
  return std::nullopt;
}

std::optional<std::string> ReadWriteSet::replaced_in(const ReadWriteSet& replay) const {
  // Its results, which no op has made, would pass for tensors from outside.
  if (has_compiled_code_) {
    return std::nullopt;
  }
  for (const Outside& now : replay.outside_) {
    // One that is gone was made with no op, unless the first run left it for the replay to rebind.
    const bool is_temporary = now.storage.expired() && std::ranges::count(made_, now.storage) == 0;
    if (now.is_input || is_temporary || has_storage_of(outside_, now)) {
      continue;
    }
    for (const Outside& was : outside_) {
      if (!was.is_input && was.dtype == now.dtype && was.sizes == now.sizes &&
          !has_storage_of(replay.outside_, was)) {
        return type_of(was);
      }
    }
  }
  return std::nullopt;
}

void RewoundBuffers::settle() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.join(stream->device());
    if (has_pinned_) {
      stream->synchronize();
    }
  }
}

void RewoundBuffers::announce() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.lead(stream->device());
  }
}

RewoundBuffers::RewoundBuffers(const ReadWriteSet& footprint) : streams_(footprint.streams()) {
  has_pinned_ = std::ranges::any_of(footprint.outside(), [](const ReadWriteSet::Outside& outside) {
    return outside.original && is_pinned(c10::Storage(outside.storage.lock()));
  });
  settle();
  const KernelScope kernels;
  std::vector<c10::Storage> originals;
  for (const ReadWriteSet::Outside& outside : footprint.outside()) {
    c10::Storage storage(outside.storage.lock());
    if (outside.is_input || !outside.original || !storage) {
      continue;
    }
    originals.push_back(outside.original);
    present_.push_back({.storage = storage,
                        .contents = clone_storage(storage),
                        .version_counter = outside.version_counter,
                        .version = outside.version_counter.current_version()});
  }
  // Only now, so that running out of memory above leaves every buffer as it was.
  for (std::size_t index = 0; index < present_.size(); ++index) {
    copy_into(present_[index].storage, originals[index]);
  }
  announce();
}

// NOLINTNEXTLINE(bugprone-exception-escape): waits, and copies between live storages
RewoundBuffers::~RewoundBuffers() {
  settle();
  const KernelScope kernels;
  for (Present& present : present_) {
    copy_into(present.storage, present.contents);
    present.version_counter.set_version(present.version);
  }
  announce();
}

}  // namespace refleet::detail
