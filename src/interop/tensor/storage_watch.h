// Finds out whether a tensor's memory has changed in ways that its version counter does not show:
// by a write through `.data`, NumPy or a raw pointer, or by a resize of its storage.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "interop/tensor/storage_checksum.h"

namespace refleet::detail {

/// It reads nothing until someone asks for the storage's writable pointer. Then it takes a
/// checksum, since kernels also ask for that pointer only to read. Memory that others can write
/// without asking gets its checksum at once, except on a GPU with a torch that has no data access
/// hooks.
class StorageWatch {
 public:
  enum class Change : std::uint8_t {
    kNone,
    kWritten,
    /// The storage has other memory now, and what the old one held is not known.
    kResized,
  };

  struct Block;

  /// Does not keep the storage alive. Returns null if `bytes` are not all in the storage.
  static std::shared_ptr<StorageWatch> start(const c10::Storage& storage, ByteRange bytes);
  /// Call before a write that the storage's data access hook will not announce.
  static void before_write(c10::StorageImpl& storage);

  StorageWatch(std::shared_ptr<Block> block, ByteRange bytes);

  /// With a checksum, this reads the memory, and waits for its device.
  [[nodiscard]] Change change() const;
  [[nodiscard]] bool has_checksum() const { return has_checksum_; }
  [[nodiscard]] bool is_resized() const;

 private:
  void take_checksum(c10::StorageImpl& storage);

  std::shared_ptr<Block> block_;
  ByteRange bytes_;
  std::size_t checksum_ = 0;
  std::atomic<bool> has_checksum_ = false;
};

}  // namespace refleet::detail
