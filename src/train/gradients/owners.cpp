#include "train/gradients/owners.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace refleet::detail {
namespace {

/// A weight above this part of a shard is cut, so that no shard is more than that part too large.
constexpr std::int64_t kShardPerWholeWeight = 8;

/// Whether runs of rows are runs of memory, as they are in the contiguous and channels-last
/// layouts.
bool has_separate_rows(const at::Tensor& tensor, int at_least) {
  return tensor.dim() > 0 && tensor.size(0) >= at_least && tensor.is_non_overlapping_and_dense() &&
         tensor.size(0) * tensor.stride(0) == tensor.numel();
}

}  // namespace

void Owners::add(std::span<const at::Tensor> parameters) {
  std::vector<std::size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t at) { return parameters[at].numel(); });
  for (const at::Tensor& parameter : parameters) {
    elements_ += parameter.numel();
  }
  const std::size_t first = owners_.size();
  owners_.resize(first + parameters.size(), kAllShards);
  for (const std::size_t at : order) {
    const at::Tensor& parameter = parameters[at];
    if (parameter.numel() * kShardPerWholeWeight * degree_ <= elements_ ||
        !allows(parameter, kAllShards)) {
      const auto least = std::ranges::min_element(loads_) - loads_.begin();
      reassign(static_cast<int>(first + at), parameter, static_cast<int>(least));
    }
  }
}

bool Owners::allows(const at::Tensor& parameter, std::int64_t owner) const {
  return owner == kAllShards ? cuts_ && has_separate_rows(parameter, degree_)
                             : owner >= 0 && owner < degree_;
}

void Owners::reassign(int weight, const at::Tensor& parameter, int owner) {
  if (!is_cut(weight)) {
    loads_[owners_[weight]] -= parameter.numel();
  }
  owners_[weight] = owner;
  if (!is_cut(weight)) {
    loads_[owner] += parameter.numel();
  }
}

at::Tensor Owners::part_of(const at::Tensor& tensor, int weight, int shard) const {
  const at::Tensor values = tensor.variable_data();
  if (!is_cut(weight)) {
    return owners_[weight] == shard ? values : values.new_empty({0});
  }
  const auto [begin, end] = rows_of(values.size(0), shard);
  return values.slice(0, begin, end).variable_data();
}

}  // namespace refleet::detail
