// The format of the file that holds every rank's training state. It is a safetensors file, whose
// last tensor is our own index of each rank's values.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace refleet::detail {

/// One tensor's description, and its place among the file's data.
struct StoredTensor {
  static StoredTensor of(const at::Tensor& tensor);
  /// The tensor as it is stored: contiguous, and on the host.
  static at::Tensor to_plain(const at::Tensor& tensor);

  [[nodiscard]] std::int64_t bytes() const;

  c10::ScalarType dtype = at::kByte;
  std::vector<std::int64_t> sizes;
  /// The strides to restore, since rounding depends on layout. The stored bytes are contiguous.
  std::vector<std::int64_t> strides{};
  std::uint64_t checksum = 0;
  std::int64_t offset = 0;
};

/// One rank's state: an encoded tree (see state_tree.h), and the tensors that it refers to.
struct RankIndex {
  [[nodiscard]] std::string encode() const;
  static RankIndex decode(std::string_view bytes);

  std::string tree;
  std::vector<StoredTensor> tensors;
};

/// The layout of a file to write. Unnamed tensors with equal contents are stored once.
struct StateLayout {
  struct Block {
    int rank = 0;
    std::size_t tensor = 0;
  };

  /// `names[i]`, unless it is empty or missing, is the safetensors name of rank 0's tensor `i`.
  /// Where `is_cut[i]`, the first `shards` ranks each have some rows of it. Those are stored side
  /// by side, so that the name gives the whole tensor.
  StateLayout(std::vector<RankIndex> ranks, const std::vector<std::string>& names,
              const std::vector<bool>& is_cut, int shards);

  /// The file is the head, each block's bytes, and the tail.
  std::string head;
  std::vector<Block> blocks;
  std::string tail;
};

/// Reads a state file. Throws only std::invalid_argument for a bad one.
class StateReader {
 public:
  explicit StateReader(const std::filesystem::path& file);

  [[nodiscard]] int ranks() const { return static_cast<int>(ranks_.size()); }
  /// A checksum that tells one saved state from another.
  [[nodiscard]] std::uint64_t identity() const { return identity_; }
  /// The rank's tree, with tensors that have a shape but no data.
  c10::IValue outline(int rank);
  /// Reads a tensor of an outline. Any other is returned as it is.
  at::Tensor fetch(const at::Tensor& tensor);

 private:
  std::string read_bytes(std::int64_t offset, std::int64_t count);
  void read_into(char* target, std::int64_t offset, std::int64_t count);

  std::ifstream file_;
  std::int64_t data_start_ = 0;
  std::int64_t data_bytes_ = 0;
  std::uint64_t identity_ = 0;
  std::vector<std::string> ranks_;
  /// Holding each tensor keeps its address from being used again.
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, StoredTensor>> outlined_;
};

}  // namespace refleet::detail
