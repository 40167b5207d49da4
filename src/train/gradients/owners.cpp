#include "train/gradients/owners.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>

namespace refleet::detail {
namespace {

/// No shard is more than this part too large, which only a weight above that size can make it.
constexpr std::int64_t kShardPerExcess = 8;
/// A cut weight takes a message for each shard. Beyond this many, only those are cut that must be.
constexpr std::size_t kCheapMessages = 256;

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
  std::vector<std::size_t> large;
  std::ranges::copy_if(order, std::back_inserter(large), [&](std::size_t at) {
    return is_excess(parameters[at].numel()) && allows(parameters[at], kAllShards);
  });
  const Owners before = *this;
  for (std::size_t cuts = kCheapMessages / degree_;; cuts += 1 + (cuts / 4)) {
    const auto cut = std::span(large).first(std::min(cuts, large.size()));
    *this = before;
    owners_.resize(owners_.size() + parameters.size(), kAllShards);
    for (const std::size_t at : order) {
      if (std::ranges::find(cut, at) == cut.end()) {
        const auto least = std::ranges::min_element(loads_) - loads_.begin();
        reassign(static_cast<int>(before.owners_.size() + at), parameters[at],
                 static_cast<int>(least));
      }
    }
    const std::int64_t mean = std::reduce(loads_.begin(), loads_.end()) / degree_;
    if (cut.size() == large.size() || !is_excess(std::ranges::max(loads_) - mean)) {
      return;
    }
  }
}

bool Owners::is_excess(std::int64_t elements) const {
  return elements * kShardPerExcess * degree_ > elements_;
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
