#include "train/update/partial_updates.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <refleet/errors.h>

#include <algorithm>
#include <exception>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/gradients/own_parts.h"

namespace refleet::detail {
namespace {

/// One group is fetched and one stored while a third is updated.
constexpr std::int64_t kGroupsInSpareBytes = 4;
/// Larger groups would leave the link idle for longer at the start and the end.
constexpr std::int64_t kLargestGroupBytes = 256 << 20;

struct WeightGroup {
  std::vector<int> members;
  std::int64_t bytes = 0;
};

/// While the result lives, only the chosen weights have a gradient.
auto hide_other_gradients(const Weights& weights, const std::vector<int>& chosen,
                          const std::vector<ParameterGroup>& groups) {
  std::vector<std::pair<at::Tensor, at::Tensor>> hidden;
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      if (parameter.grad().defined() &&
          std::ranges::count(chosen, weights.index_of(parameter)) == 0) {
        hidden.emplace_back(parameter, std::move(parameter.mutable_grad()));
      }
    }
  }
  return c10::make_scope_exit([hidden = std::move(hidden)] {
    for (const auto& [parameter, gradient] : hidden) {
      parameter.mutable_grad() = gradient;
    }
  });
}

/// The allocator picks the best fit, but other gaps of the same size may come first. Returns
/// whether the storage has moved.
bool move_to_one_of(const std::set<const void*>& places, const c10::Storage& storage) {
  constexpr std::size_t kMostTries = 4;
  std::vector<c10::Storage> tried;
  try {
    while (tried.size() < kMostTries) {
      tried.push_back(
          allocate_storage(storage.device(), static_cast<std::int64_t>(storage.nbytes())));
      if (places.contains(tried.back().data())) {
        copy_into(tried.back(), storage);
        swap_memory(storage, tried.back());
        return true;
      }
    }
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): no gap is left to try
  }
  return false;
}

std::string names_of(const Weights& weights, const std::vector<int>& chosen) {
  std::vector<std::string> names;
  names.reserve(chosen.size());
  for (const int index : chosen) {
    names.push_back(weights.all()[index].name);
  }
  return c10::Join(", ", names);
}

}  // namespace

c10::Storage movable_storage(const at::Tensor& tensor) {
  const bool may_move = tensor.defined() && unusual_kind(tensor) == nullptr && !tensor.is_cpu() &&
                        tensor.nbytes() == tensor.storage().nbytes() &&
                        std::cmp_greater_equal(tensor.nbytes(), kSmallestMovedBytes);
  return may_move ? tensor.storage() : c10::Storage();
}

std::vector<c10::Storage> PartialUpdates::state_storages(const std::vector<int>& chosen) const {
  std::vector<c10::Storage> storages;
  for (const std::vector<at::Tensor>& tensors : rule_.state_of(chosen)) {
    for (const at::Tensor& tensor : tensors) {
      if (c10::Storage storage = movable_storage(tensor)) {
        storages.push_back(std::move(storage));
      }
    }
  }
  return storages;
}

std::unique_ptr<StagedStorages> PartialUpdates::stage(const std::vector<int>& chosen) const {
  std::vector<c10::Storage> storages = state_storages(chosen);
  for (const int index : chosen) {
    const Weight& weight = weights_.all()[index];
    // A storage that weights share stays where it is, since each group would store its own copy.
    storages.push_back(movable_storage(weight.parameter));
    storages.push_back(movable_storage(weight.master));
    if (const at::Tensor& sum = weight.parameter.grad();
        sum.defined() && unusual_kind(sum) == nullptr) {
      storages.push_back(sum.storage());
    }
  }
  return std::make_unique<StagedStorages>(storages);
}

void PartialUpdates::update(const std::vector<int>& chosen,
                            const std::vector<ParameterGroup>& groups, StagedStorages& staged,
                            const at::Tensor& factor) {
  std::vector<at::Tensor> unscaled;
  std::vector<int> with_state_on_host;
  for (const int index : chosen) {
    const Weight& weight = weights_.all()[index];
    at::Tensor& gradient = weight.parameter.mutable_grad();
    if (factor.defined() && gradient.has_storage() && is_on_host(gradient.storage())) {
      unscaled.push_back(gradient);
    }
    if (weight.master.defined() && gradient.scalar_type() != at::kFloat) {
      gradient = gradient.to(at::kFloat);
    }
    if (index < std::ssize(layout_.is_state_on_host) && layout_.is_state_on_host[index]) {
      with_state_on_host.push_back(index);
    }
  }
  staged.use();
  for (const at::Tensor& gradient : unscaled) {
    gradient.mul_(factor);
  }
  updating_ = chosen;
  try {
    const auto hidden = hide_other_gradients(weights_, chosen, groups);
    const OwnPartsInPlace own_parts(weights_, chosen);
    with_reserved_state(chosen, [&] { rule_.step(groups); });
    own_parts.require_same_shapes();
  } catch (...) {
    staged.store();
    throw;
  }
  updated_.insert(updated_.end(), chosen.begin(), chosen.end());
  updating_.clear();
  staged.store(with_state_on_host.empty() ? std::vector<c10::Storage>()
                                          : state_storages(with_state_on_host));
}

void PartialUpdates::update_in_groups(const std::vector<ParameterGroup>& groups,
                                      const at::Tensor& factor) {
  const std::int64_t most = std::min(layout_.spare_bytes / kGroupsInSpareBytes, kLargestGroupBytes);
  std::vector<WeightGroup> parts;
  for (const auto& [group, index] : weights_.with_gradients(groups)) {
    const std::int64_t bytes = index < std::ssize(layout_.bytes) ? layout_.bytes[index] : most;
    if (parts.empty() || parts.back().bytes + bytes > most) {
      parts.emplace_back();
    }
    parts.back().members.push_back(index);
    parts.back().bytes += bytes;
  }
  std::unique_ptr<StagedStorages> previous;
  std::unique_ptr<StagedStorages> next;
  for (std::size_t at = 0; at < parts.size(); ++at) {
    // A single weight may be too large to share the memory with its neighbours.
    const auto fits = [&](std::size_t first, std::size_t last) {
      std::int64_t bytes = most;
      for (std::size_t index = first; index <= std::min(last, parts.size() - 1); ++index) {
        bytes += parts[index].bytes;
      }
      return bytes <= layout_.spare_bytes;
    };
    if (at > 0 && !fits(at - 1, at + 1)) {
      previous.reset();
    }
    std::unique_ptr<StagedStorages> current = next ? std::move(next) : stage(parts[at].members);
    next = at + 1 < parts.size() && fits(at, at + 1) ? stage(parts[at + 1].members) : nullptr;
    update(parts[at].members, groups, *current, factor);
    previous = std::move(current);
  }
}

void PartialUpdates::throw_if_begun() {
  const std::vector<int> interrupted = std::exchange(updating_, {});
  std::vector<int> updated = std::exchange(updated_, {});
  if (updated.empty() && interrupted.empty()) {
    return;
  }
  std::ranges::sort(updated);
  std::string cause = "an unknown error";
  try {
    throw;
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  std::throw_with_nested(std::runtime_error(format(
      "the step failed in the middle of its update, which the memory limit has split up. {} of {} "
      "weights have been updated, with their optimizer state: {}. {}The others are as they were. "
      "Resume from a saved state. The cause: {}",
      updated.size(), weights_.all().size(), updated.empty() ? "none" : names_of(weights_, updated),
      interrupted.empty() ? ""
                          : format("The optimizer was working on {}, and may have changed that. ",
                                   names_of(weights_, interrupted)),
      cause)));
}

void PartialUpdates::reserve_state(int weight, const std::vector<std::int64_t>& sizes,
                                   bool on_host) {
  if (has_reserved(weight, sizes, on_host)) {
    return;
  }
  reserved_.erase(weight);
  freed_places_.clear();
  const c10::Device device = weights_.all()[weight].device;
  for (const std::int64_t bytes : sizes) {
    reserved_[weight].push_back(on_host ? allocate_on_host(device, bytes)
                                        : allocate_storage(device, bytes));
  }
}

bool PartialUpdates::has_reserved(int weight, const std::vector<std::int64_t>& sizes,
                                  bool on_host) const {
  return reserved_bytes(weight, !on_host) == 0 &&
         reserved_bytes(weight, on_host) == std::reduce(sizes.begin(), sizes.end());
}

std::int64_t PartialUpdates::reserved_bytes(int weight, bool on_host) const {
  std::size_t bytes = 0;
  if (const auto found = reserved_.find(weight); found != reserved_.end()) {
    for (const c10::Storage& storage : found->second) {
      bytes += is_on_host(storage) == on_host ? storage.nbytes() : 0;
    }
  }
  return static_cast<std::int64_t>(bytes);
}

void PartialUpdates::with_reserved_state(const std::vector<int>& chosen,
                                         const std::function<void()>& update) {
  std::vector<int> starting;
  for (std::size_t at = 0; at < chosen.size() && !reserved_.empty(); ++at) {
    if (const auto blocks = reserved_.extract(chosen[at]);
        blocks && !is_on_host(blocks.mapped()[0])) {
      starting.push_back(chosen[at]);
      for (const c10::Storage& storage : blocks.mapped()) {
        freed_places_.insert(storage.data());
      }
    }
  }
  update();
  if (starting.empty()) {
    return;
  }
  const bool is_whole = chosen.size() == weights_.all().size();
  for (const c10::Storage& storage : state_storages(starting)) {
    if (freed_places_.contains(storage.data()) || move_to_one_of(freed_places_, storage)) {
      continue;
    }
    try {
      // It must not stay among the activations. The next step brings it back from the host.
      set_on_host(storage, !is_whole);
    } catch (const BudgetError&) {  // NOLINT(bugprone-empty-catch): the host is full
    }
  }
}

}  // namespace refleet::detail
