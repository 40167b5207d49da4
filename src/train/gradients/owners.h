// Which rank updates which weight under sharding. A weight belongs whole to one shard, or is cut
// between its rows into a part for each.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace refleet::detail {

struct RowSpan {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Rank r has the shard r % degree. By default there is one shard, which has everything.
class Owners {
 public:
  static constexpr int kAllShards = -1;

  Owners() = default;
  /// `cuts` says that the update can work on some of a weight's rows.
  Owners(int degree, int rank, bool cuts)
      : degree_(degree), own_shard_(rank % degree), cuts_(cuts), loads_(degree) {}

  /// Gives owners to the next weights, the largest first, so that the shards stay even.
  void add(std::span<const at::Tensor> parameters);

  /// Whether the parameter may have this owner: a shard, or kAllShards.
  [[nodiscard]] bool allows(const at::Tensor& parameter, std::int64_t owner) const;
  /// Gives a weight another owner, which allows() must accept.
  void reassign(int weight, const at::Tensor& parameter, int owner);

  [[nodiscard]] const std::vector<int>& all() const { return owners_; }
  [[nodiscard]] int degree() const { return degree_; }
  [[nodiscard]] int own_shard() const { return own_shard_; }
  /// A shard, or kAllShards.
  [[nodiscard]] int owner_of(int weight) const { return owners_[weight]; }
  [[nodiscard]] bool is_cut(int weight) const { return owners_[weight] == kAllShards; }
  [[nodiscard]] bool has_part(int weight) const {
    return is_cut(weight) || owners_[weight] == own_shard_;
  }
  /// A shard's rows of a cut weight that has `rows` of them.
  [[nodiscard]] RowSpan rows_of(std::int64_t rows, int shard) const {
    return {.begin = rows * shard / degree_, .end = rows * (shard + 1) / degree_};
  }
  /// The shard's part of a tensor that is shaped like the weight. Its shape is [0] if it has none.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& tensor, int weight, int shard) const;
  [[nodiscard]] at::Tensor own_part(const at::Tensor& tensor, int weight) const {
    return part_of(tensor, weight, own_shard_);
  }

 private:
  /// Whether a shard may not be this much larger than the mean.
  [[nodiscard]] bool is_excess(std::int64_t elements) const;

  int degree_ = 1;
  int own_shard_ = 0;
  bool cuts_ = false;
  std::vector<int> owners_;
  /// By shard: the elements of its whole weights.
  std::vector<std::int64_t> loads_{0};
  std::int64_t elements_ = 0;
};

}  // namespace refleet::detail
