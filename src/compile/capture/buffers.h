// Follows each storage that a capture sees (a buffer), and knows which value of the program it
// holds. A capture sees only ops, so between ops it makes data_ptr() throw on most buffers.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "interop/tensor/storages.h"
#include "ir/program.h"

namespace refleet::detail {

/// Part of the error that such a call of data_ptr() throws.
inline constexpr std::string_view kForbiddenAccessText = "refleet is capturing this tensor";

struct Buffer {
  enum class Kind : std::uint8_t {
    /// Named by the caller.
    kInput,
    /// Used by the step and made by no op: a constant, or a tensor from the code's closure.
    kExternal,
    /// Built from host data during the step, as by torch.tensor().
    kConstant,
    kMade,
  };

  [[nodiscard]] bool outlives_step() const {
    return kind == Kind::kInput || kind == Kind::kExternal;
  }
  [[nodiscard]] bool is_alive() const { return !storages.back().expired(); }
  /// Whether a tensor on this buffer lies in a placeholder, and not in the real storage.
  [[nodiscard]] bool is_placeholder(const at::Tensor& tensor) const {
    return storages.front()._unsafe_get_target() != tensor.storage().unsafeGetStorageImpl();
  }
  /// These two do nothing unless the buffer is `ops_only`.
  void allow_access() const;
  void forbid_access() const;
  /// For a buffer that outlives the step.
  [[nodiscard]] const c10::Storage& first_contents() const { return backup ? backup : held; }
  /// Copies the contents of a buffer that outlives the step, once.
  void back_up();

  Kind kind = Kind::kMade;
  int id = 0;
  ValueId first = kNone;
  ValueId current = kNone;
  /// The real storage, then each placeholder that has replaced it.
  std::vector<WeakStorage> storages;
  /// For a buffer that outlives the step: its storage, and a copy of its first contents.
  c10::Storage held;
  c10::Storage backup;
  /// An op may have written it, even if that op then threw.
  bool needs_restoring = false;
  std::optional<CapturedTensor> external;
  /// Only ops may access the data, so that nothing enters or leaves the program unnoticed.
  bool ops_only = false;
  /// Allocated, left accessible for host code to fill, and not yet written by an op.
  bool is_uninitialized = false;
  /// How many of autograd's saved tensors stand for this buffer without keeping it alive.
  int evicted_saves = 0;
  /// Keeps an unpacked storage shared while those remain, or autograd would add into it in place.
  c10::Storage unpacked;
};

/// A tensor argument of the op that is being captured.
struct TracedOperand {
  [[nodiscard]] bool is_placeholder() const { return buffer->is_placeholder(tensor); }
  /// Whether it lies in a fake storage, which has no memory.
  [[nodiscard]] bool is_fake() const {
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    return storage.nbytes() > 0 && storage._mutable_data_ptr_no_checks().get() == nullptr;
  }

  at::Tensor tensor;
  Buffer* buffer = nullptr;
  bool is_written = false;
};
using TracedOperands = std::span<const TracedOperand>;

/// Lets our own code use the buffers' memory while it lives.
class AllowedAccess {
 public:
  explicit AllowedAccess(std::span<const Buffer* const> buffers);
  explicit AllowedAccess(TracedOperands operands);
  AllowedAccess(const AllowedAccess&) = delete;
  AllowedAccess& operator=(const AllowedAccess&) = delete;
  ~AllowedAccess();

 private:
  c10::SmallVector<const Buffer*, 8> buffers_;
};

/// A value that exists before the step, and its contents.
struct Source {
  ValueId value = kNone;
  c10::Storage storage;
};

/// For a fake storage that outlives its capture.
void forbid_use_without_values(c10::StorageImpl& storage);

/// Throws the Refusal for a step that resizes a tensor of this type, which outlives it.
[[noreturn]] void refuse_resize(const std::string& type_name);

class Buffers {
 public:
  explicit Buffers(Program& program) : program_(program) {}
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;
  /// Restores what the step wrote, and allows all access again, but to fake storages.
  ~Buffers();

  Buffer& add_input(const at::Tensor& tensor, bool ops_only);
  Buffer& add_constant(const at::Tensor& tensor);
  Buffer& add_made(const at::Tensor& tensor, bool is_uninitialized);
  /// The tensor's buffer. An unknown storage becomes an external one.
  Buffer& resolve(const at::Tensor& tensor);
  [[nodiscard]] Buffer* find(const at::Tensor& tensor);

  /// The value that the buffer holds now: a new constant, if host code has written into it.
  ValueId current_value(Buffer& buffer, const at::Tensor& tensor);
  /// Starts a new version, made by the op that is being recorded.
  Write record_write(Buffer& buffer, const at::Tensor& tensor);

  /// The buffer's storage, or if that has been freed a new placeholder: zeros, or a fake storage.
  c10::Storage storage_or_placeholder(Buffer& buffer, bool is_fake);

  /// Call once the step has released everything. External buffers that someone still holds become
  /// inputs of the program, and the others constants. If `takes_any`, only borrowed memory does.
  /// Returns the new inputs.
  std::vector<at::Tensor> classify_externals(bool takes_any);
  [[nodiscard]] std::span<const Buffer* const> outliving() const { return outliving_; }
  [[nodiscard]] std::vector<Source> sources() const;
  [[nodiscard]] const std::deque<Buffer>& all() const { return buffers_; }

 private:
  Buffer& add(const at::Tensor& tensor, Buffer::Kind kind, Value::Origin origin);
  ValueId add_value(const at::Tensor& tensor, Value::Origin origin);

  Program& program_;
  std::deque<Buffer> buffers_;
  std::vector<const Buffer*> outliving_;
  std::unordered_map<const c10::StorageImpl*, Buffer*> by_storage_;
};

}  // namespace refleet::detail
