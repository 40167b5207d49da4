// Follows every storage that a capture meets, and says which value it holds at the moment.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "interop/tensor/storages.h"
#include "ir/program.h"

namespace refleet::detail {

/// In the error of code that asks for a sealed storage's data pointer.
inline constexpr std::string_view kSealMark = "refleet is capturing this tensor";

struct Buffer {
  enum class Kind : std::uint8_t {
    /// Named by the caller.
    kInput,
    /// Met in the step and made by no op: a constant, or a tensor from the code's closure.
    kFound,
    kConstant,
    kMade,
  };

  [[nodiscard]] bool outlives_step() const { return kind == Kind::kInput || kind == Kind::kFound; }

  Kind kind = Kind::kMade;
  int id = 0;
  ValueId first = kNone;
  ValueId current = kNone;
  /// The real storage, then each that has stood in for it.
  std::vector<WeakStorage> storages;
  /// For buffers that are not made: the storage, and its first contents once they may be lost.
  c10::Storage held;
  c10::Storage backup;
  /// An op has been let at it, even if that op then threw.
  bool may_differ = false;
  std::optional<CapturedTensor> found_as;
  /// Only ops may see a sealed buffer's data, so nothing can leave or enter the graph unnoticed.
  bool sealed = false;
  /// Allocated, left open for host code to fill, and not yet written by an op.
  bool blank = false;
  /// How many times autograd holds it as a saved tensor that we dropped.
  int packs = 0;
  /// Keeps an unpacked storage shared while packs remain, or autograd would add into it.
  c10::Storage unpacked;
};

class Buffers {
 public:
  enum class Filling : std::uint8_t { kZeros, kAnything, kHollow };

  explicit Buffers(Program& program) : program_(program) {}
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;
  /// Unseals everything, fills what is hollow and still held, and puts back the contents of what
  /// the step wrote.
  ~Buffers();

  Buffer& add_input(const at::Tensor& tensor, bool sealed);
  Buffer& add_constant(const at::Tensor& tensor);
  Buffer& add_made(const at::Tensor& tensor, bool blank);
  /// A storage that is not known yet counts as found.
  Buffer& resolve(const at::Tensor& tensor);
  [[nodiscard]] Buffer* find(const at::Tensor& tensor);

  /// Starts a new constant if host code has filled a blank buffer, or changed a constant.
  void absorb_host_writes(Buffer& buffer, const at::Tensor& tensor);
  static void back_up(Buffer& buffer);
  /// Starts a new version, made by the op that is being recorded.
  Write record_write(Buffer& buffer, const at::Tensor& tensor);

  /// The buffer's storage, or new memory in its place if it is gone.
  c10::Storage storage_or_stand_in(Buffer& buffer, Filling filling);
  [[nodiscard]] static bool is_stand_in(const Buffer& buffer, const at::Tensor& tensor);
  [[nodiscard]] static bool is_alive(const Buffer& buffer);
  static void set_sealed(const Buffer& buffer, bool sealed);

  /// Once the step has let go of everything: found buffers that someone else still holds become
  /// inputs of the program, and the others constants.
  void sort_out_found();
  [[nodiscard]] const std::deque<Buffer>& all() const { return buffers_; }

 private:
  Buffer& add(const at::Tensor& tensor, Buffer::Kind kind, Value::Origin origin);
  ValueId add_value(const at::Tensor& tensor, Value::Origin origin);

  Program& program_;
  std::deque<Buffer> buffers_;
  std::unordered_map<const c10::StorageImpl*, Buffer*> by_storage_;
};

}  // namespace refleet::detail
