#include "compile/capture/buffers.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/fake_storage.h"

namespace refleet::detail {
namespace {

/// Host code builds small constants by filling fresh memory, as torch::tensor does.
constexpr std::size_t kLargestHostFilledBytes = 64 << 10;
/// Such memory starts with this in each byte, so that we can tell when host code has written it.
constexpr unsigned char kBlankByte = 0xA5;

c10::Storage snapshot(const c10::Storage& storage) {
  const KernelScope kernels;
  return clone_storage(storage);
}

bool is_blank(const c10::Storage& storage) {
  const std::span bytes(static_cast<const unsigned char*>(storage.data()), storage.nbytes());
  return std::ranges::all_of(bytes, [](unsigned char byte) { return byte == kBlankByte; });
}

/// Works while access is forbidden, as does a write through a pointer that host code has kept.
bool has_changed(const c10::Storage& storage, const c10::Storage& earlier) {
  const void* bytes = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return bytes != nullptr && storage.nbytes() == earlier.nbytes() &&
         std::memcmp(bytes, earlier.data(), storage.nbytes()) != 0;
}

}  // namespace

void Buffer::allow_access() const {
  if (const auto storage = storages.back().lock(); storage && ops_only) {
    allow_data_access(*storage);
  }
}

void Buffer::forbid_access() const {
  static const std::string message = format(
      "{}, so only PyTorch ops may use its memory until the capture ends", kForbiddenAccessText);
  if (const auto storage = storages.back().lock(); storage && ops_only) {
    forbid_data_access(*storage, message);
  }
}

void Buffer::back_up() {
  if (outlives_step() && !backup) {
    backup = snapshot(held);
  }
}

AllowedAccess::AllowedAccess(std::span<const Buffer* const> buffers)
    : buffers_(buffers.begin(), buffers.end()) {
  std::ranges::for_each(buffers_, &Buffer::allow_access);
}

AllowedAccess::AllowedAccess(TracedOperands operands) {
  for (const TracedOperand& operand : operands) {
    buffers_.emplace_back(operand.buffer)->allow_access();
  }
}

AllowedAccess::~AllowedAccess() {
  std::ranges::for_each(buffers_, &Buffer::forbid_access);
}

void forbid_use_without_values(c10::StorageImpl& storage) {
  forbid_data_access(storage,
                     "this tensor has no values, because the compiled step that made it did not "
                     "run to its end");
}

void refuse_resize(const std::string& type_name) {
  throw Refusal(format("it resizes a tensor ({}) that outlives the step", type_name),
                "Give the tensor its final size before compiling");
}

// NOLINTNEXTLINE(bugprone-exception-escape): a copy between two live storages
Buffers::~Buffers() {
  const KernelScope kernels;
  for (const Buffer& buffer : buffers_) {
    buffer.allow_access();
    if (const auto storage = buffer.storages.back().lock();
        storage && !buffer.outlives_step() && storage->nbytes() > 0 &&
        storage->_mutable_data_ptr_no_checks().get() == nullptr) {
      forbid_use_without_values(*storage);
    }
    if (buffer.backup && buffer.held && buffer.needs_restoring) {
      copy_into(buffer.held, buffer.backup);
    }
  }
}

ValueId Buffers::add_value(const at::Tensor& tensor, Value::Origin origin) {
  program_.values.push_back(
      {.origin = origin,
       .bytes = static_cast<std::int64_t>(tensor.storage().nbytes()),
       .device = tensor.device(),
       .type_name = TensorMeta::of(tensor).type_name(),
       .producer = origin == Value::Origin::kOp ? static_cast<OpId>(program_.ops.size()) : kNone});
  return static_cast<ValueId>(program_.values.size()) - 1;
}

Buffer& Buffers::add(const at::Tensor& tensor, Buffer::Kind kind, Value::Origin origin) {
  Buffer& buffer = buffers_.emplace_back();
  buffer.kind = kind;
  buffer.id = static_cast<int>(buffers_.size()) - 1;
  buffer.first = buffer.current = add_value(tensor, origin);
  buffer.storages.push_back(tensor.storage().getWeakStorageImpl());
  if (buffer.outlives_step()) {
    buffer.held = tensor.storage();
    outliving_.push_back(&buffer);
  }
  by_storage_[tensor.storage().unsafeGetStorageImpl()] = &buffer;
  return buffer;
}

Buffer* Buffers::find(const at::Tensor& tensor) {
  const auto entry = by_storage_.find(tensor.storage().unsafeGetStorageImpl());
  return entry == by_storage_.end() ? nullptr : entry->second;
}

Buffer& Buffers::add_input(const at::Tensor& tensor, bool ops_only) {
  Buffer* buffer = find(tensor);
  if (buffer == nullptr) {
    buffer = &add(tensor, Buffer::Kind::kInput, Value::Origin::kInput);
  }
  buffer->ops_only |= ops_only;
  buffer->forbid_access();
  return *buffer;
}

Buffer& Buffers::add_constant(const at::Tensor& tensor) {
  Buffer& buffer = add(tensor, Buffer::Kind::kConstant, Value::Origin::kConstant);
  program_.values[buffer.first].constant = snapshot(tensor.storage());
  return buffer;
}

Buffer& Buffers::add_made(const at::Tensor& tensor, bool is_uninitialized) {
  Buffer& buffer = add(tensor, Buffer::Kind::kMade, Value::Origin::kOp);
  const c10::Storage& storage = tensor.storage();
  buffer.is_uninitialized = is_uninitialized && tensor.is_cpu() && storage.nbytes() > 0 &&
                            storage.nbytes() <= kLargestHostFilledBytes;
  buffer.ops_only = !buffer.is_uninitialized;
  if (buffer.is_uninitialized) {
    if (storage.data() == nullptr) {
      storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
    }
    std::memset(storage.mutable_data(), kBlankByte, storage.nbytes());
  }
  return buffer;
}

Buffer& Buffers::resolve(const at::Tensor& tensor) {
  if (Buffer* known = find(tensor)) {
    return *known;
  }
  Buffer& buffer = add(tensor, Buffer::Kind::kExternal, Value::Origin::kInput);
  buffer.external = CapturedTensor::of(tensor);
  // Borrowed memory may be gone by the time we know that it is a constant.
  const c10::Storage& storage = tensor.storage();
  if (!storage.resizable() && (storage.nbytes() <= kLargestHostFilledBytes ||
                               storage.data_ptr().get_context() == nullptr)) {
    buffer.back_up();
  }
  return buffer;
}

ValueId Buffers::current_value(Buffer& buffer, const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const c10::Storage constant = program_.values[buffer.current].constant;
  const bool is_host_constant = constant && tensor.is_cpu() && !buffer.is_placeholder(tensor);
  if (buffer.is_uninitialized ? !is_blank(storage)
                              : is_host_constant && has_changed(storage, constant)) {
    buffer.allow_access();
    buffer.current = add_value(tensor, Value::Origin::kConstant);
    program_.values[buffer.current].constant = snapshot(storage);
    buffer.forbid_access();
    buffer.ops_only |= std::exchange(buffer.is_uninitialized, false);
  }
  return buffer.current;
}

Write Buffers::record_write(Buffer& buffer, const at::Tensor& tensor) {
  const Write write{.before = buffer.current, .after = add_value(tensor, Value::Origin::kOp)};
  buffer.current = write.after;
  buffer.is_uninitialized = false;
  // What an op has written may depend on the batch, so host code must not read it.
  buffer.ops_only = true;
  const Value& before = program_.values[write.before];
  Value& after = program_.values[write.after];
  if (before.bytes == after.bytes) {
    after.type_name = before.type_name;
  } else if (buffer.outlives_step()) {
    refuse_resize(before.type_name);
  }
  return write;
}

c10::Storage Buffers::storage_or_placeholder(Buffer& buffer, bool is_fake) {
  if (auto storage = buffer.storages.back().lock()) {
    return {std::move(storage)};
  }
  const KernelScope kernels;
  const Value& value = program_.values[buffer.current];
  c10::Storage placeholder = is_fake ? make_fake_storage(value.device, value.bytes)
                                     : allocate_storage(value.device, value.bytes);
  if (!is_fake) {
    as_bytes(placeholder).zero_();
  }
  buffer.storages.push_back(placeholder.getWeakStorageImpl());
  by_storage_[placeholder.unsafeGetStorageImpl()] = &buffer;
  buffer.forbid_access();
  return placeholder;
}

std::vector<Source> Buffers::sources() const {
  std::vector<Source> sources;
  sources.reserve(outliving_.size());
  for (const Buffer* buffer : outliving_) {
    sources.push_back({.value = buffer->first, .storage = buffer->first_contents()});
  }
  return sources;
}

std::vector<at::Tensor> Buffers::classify_externals(bool takes_any) {
  std::vector<at::Tensor> inputs;
  for (Buffer& buffer : buffers_) {
    if (!buffer.external) {
      continue;
    }
    if (buffer.held.use_count() > 1 || (takes_any && buffer.held.resizable())) {
      if (buffer.backup && !buffer.needs_restoring && buffer.held.device().is_cpu() &&
          has_changed(buffer.held, buffer.backup)) {
        throw Refusal(format("it changes a tensor ({}) without an op after an op has read it",
                             program_.values[buffer.first].type_name),
                      "Use a new array each time");
      }
      CapturedTensor& captured = program_.captured.emplace_back(*buffer.external);
      if (captured.tensor && captured.tensor->expired()) {
        captured.tensor.reset();
      }
      inputs.push_back(captured.lock());
      if (takes_any && !inputs.back().defined()) {
        inputs.back() = as_bytes(buffer.held);
      }
      program_.inputs.push_back({.value = buffer.first,
                                 .final_value = buffer.current,
                                 .bumps_version = buffer.current != buffer.first});
    } else {
      buffer.allow_access();
      Value& value = program_.values[buffer.first];
      value.origin = Value::Origin::kConstant;
      value.constant = buffer.first_contents();
      buffer.held = {};
    }
  }
  return inputs;
}

}  // namespace refleet::detail
