// The host memory behind the device's blocks and pinned blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace refleet::simulated {

/// In counting mode, a block over 4 MiB has addresses but no data, and work on it is left out.
void set_counting(bool is_on);
bool is_counting();
bool is_only_counted(std::size_t block_bytes);

/// One block. Queued work shares it, so a use after free reads poison and does not crash.
class Memory {
 public:
  static std::shared_ptr<Memory> make(std::size_t bytes);
  /// The block that holds the address, or null.
  static std::shared_ptr<Memory> around(const void* address);

  explicit Memory(std::size_t bytes);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  [[nodiscard]] void* data() const { return data_; }
  /// Fills it with what reads as NaN, or as -1. In counting mode it is zeros, for valid indices.
  void poison() const;

 private:
  std::size_t bytes_;
  bool is_mapped_;
  void* data_;
};

}  // namespace refleet::simulated
