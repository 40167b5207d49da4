// The one file that holds every rank's training state. It is also a safetensors file.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail {

/// One tensor's description, and its place among the file's data.
struct StoredTensor {
  static StoredTensor of(const at::Tensor& tensor);
  /// Contiguous, on the host.
  static at::Tensor to_plain(const at::Tensor& tensor);

  [[nodiscard]] std::int64_t bytes() const;

  c10::ScalarType dtype = at::kByte;
  std::vector<std::int64_t> sizes;
  /// To load it with, since kernels round by layout. The bytes are always in contiguous order.
  std::vector<std::int64_t> strides{};
  std::uint64_t checksum = 0;
  std::int64_t offset = 0;
};

/// A rank's state: a tree, and the tensors that it refers to.
struct RankIndex {
  [[nodiscard]] std::string encode() const;
  static RankIndex decode(std::string_view bytes);

  std::string tree;
  std::vector<StoredTensor> tensors;
};

/// Where everything goes. Tensors with equal contents are stored once, unless they are named.
struct StateLayout {
  struct Block {
    int rank = 0;
    std::size_t tensor = 0;
  };

  /// `names` are for the first of rank 0's tensors, where they are not empty.
  StateLayout(std::vector<RankIndex> ranks, const std::vector<std::string>& names);

  /// The file is the head, each block's bytes, and the tail.
  std::string head;
  std::vector<Block> blocks;
  std::string tail;
};

/// All that it throws for a bad file is std::invalid_argument.
class StateReader {
 public:
  explicit StateReader(const std::filesystem::path& file);

  [[nodiscard]] int ranks() const { return static_cast<int>(ranks_.size()); }
  /// Differs between any two states.
  [[nodiscard]] std::uint64_t identity() const { return identity_; }
  c10::IValue read(int rank);

 private:
  std::string read_bytes(std::int64_t offset, std::int64_t count);
  void read_into(char* target, std::int64_t offset, std::int64_t count);

  std::ifstream file_;
  std::int64_t data_start_ = 0;
  std::int64_t data_bytes_ = 0;
  std::uint64_t identity_ = 0;
  std::vector<std::string> ranks_;
};

}  // namespace refleet::detail
