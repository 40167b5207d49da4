#include "train/memory/job_memory.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "backend/offload/host_storages.h"
#include "backend/offload/pinned_pool.h"
#include "base/sizes.h"
#include "train/memory/loading.h"
#include "train/optimizer_core.h"

namespace refleet::detail {
namespace {

/// "auto" leaves the rest to a GPU's libraries, which load their kernels late, or to the system.
constexpr double kAutoPercentOfDevice = 97;
constexpr double kAutoPercentOfCpu = 90;
constexpr double kAutoPercentOfHost = 75;
/// A whole update's temporaries are many blocks of any size, which need room for gaps.
constexpr double kPercentOfRoomForUpdate = 75;
/// Blocks of a few MiB can leave a third of their segments unused. Larger gaps are a step's own
/// memory, which some tensor keeps from being released.
constexpr std::int64_t kLargestFixedGapBytes = 64 << 20;
constexpr std::int64_t kAllocatedPerGapByte = 2;

void require_size(const Budget& budget, const char* name, const char* meaning) {
  if (const BudgetRule::Kind kind = rule_of(budget).kind;
      kind == BudgetRule::Kind::kPercent || kind == BudgetRule::Kind::kSmallest) {
    throw std::invalid_argument(
        format(R"({} takes a size such as "24GiB", or "auto" for {}. A share and "min" are for )"
               "memory_budget, which bounds only what a step adds.",
               name, meaning));
  }
}

std::int64_t storage_bytes(const Holding& holding, bool on_host) {
  std::size_t bytes = 0;
  for (const c10::Storage& storage : holding.storages) {
    bytes += is_on_host(storage) == on_host ? storage.nbytes() : 0;
  }
  return static_cast<std::int64_t>(bytes);
}

/// Whether all of the holding that should exist by now is where it belongs.
bool is_in_place(const Holding& holding) {
  if (holding.part == Holding::Part::kGradient) {
    return holding.belongs_on_host
               ? holding.host_bytes == holding.bytes
               : holding.is_made_by_step || holding.device_bytes == holding.bytes;
  }
  return storage_bytes(holding, !holding.belongs_on_host) == 0 &&
         (holding.part != Holding::Part::kState ||
          holding.optimizer->partial_updates().has_reserved(holding.weight, holding.expected,
                                                            holding.belongs_on_host));
}

void put_in_place(const Holding& holding) {
  const bool to_host = holding.belongs_on_host;
  for (const c10::Storage& storage : holding.storages) {
    set_on_host(storage, to_host);
  }
  if (holding.part == Holding::Part::kState) {
    holding.optimizer->partial_updates().reserve_state(holding.weight, holding.expected, to_host);
  } else if (holding.part == Holding::Part::kGradient && holding.optimizer != nullptr) {
    if (to_host) {
      holding.optimizer->use_accumulator();
    }
    if (Accumulator* accumulator = holding.optimizer->accumulator()) {
      accumulator->set_on_host(holding.weight, to_host);
    }
  }
}

bool has_sums_on_host(const JobSurvey& survey, const OptimizerCore* optimizer) {
  return std::ranges::any_of(survey.holdings, [&](const Holding& own) {
    return own.optimizer == optimizer && own.part == Holding::Part::kGradient &&
           own.belongs_on_host;
  });
}

}  // namespace

void require_one_bound(const Budget& memory_budget, const Budget& memory_limit) {
  if (is_set(memory_budget) && is_set(memory_limit)) {
    throw std::invalid_argument(
        "there is both a memory_budget and a memory_limit; give only one. The limit bounds the "
        "whole job, and the step's budget follows from it");
  }
}

std::int64_t resolve_host_limit(const Budget& host_limit) {
  require_size(host_limit, "host_memory_limit", "most of the host's free memory");
  return rule_of(host_limit).kind == BudgetRule::Kind::kBytes
             ? rule_of(host_limit).bytes
             : percent_of(pinned_bytes() + available_host_memory(), kAutoPercentOfHost);
}

std::vector<UpdateBytes> update_bytes_of(const JobSurvey& survey, OptimizerCore& optimizer) {
  std::vector<UpdateBytes> updates;
  for (const WeightCost& cost : optimizer.update_costs().weights) {
    updates.push_back({.temporary = cost.temporary_bytes});
  }
  for (const Holding& holding : survey.holdings) {
    if (holding.optimizer == &optimizer && holding.belongs_on_host) {
      updates[holding.weight].staged += holding.bytes;
      updates[holding.weight].staged_sum +=
          holding.part == Holding::Part::kGradient ? holding.bytes : 0;
    }
  }
  return updates;
}

std::int64_t least_update_bytes(const JobSurvey& survey,
                                std::span<const std::shared_ptr<OptimizerCore>> optimizers) {
  std::int64_t least = 0;
  for (const std::shared_ptr<OptimizerCore>& optimizer : optimizers) {
    const UpdateCosts& costs = optimizer->update_costs();
    least = std::max(
        {least, costs.exchange_bytes, costs.obstacle.empty() ? 0 : costs.whole_temporary_bytes});
    for (const UpdateBytes& update : update_bytes_of(survey, *optimizer)) {
      least = std::max(least, update.temporary + update.staged);
    }
  }
  return least;
}

JobMemory::JobMemory(const Budget& limit, const Budget& host_limit)
    : limit_(limit), host_limit_(host_limit) {
  require_size(limit, "memory_limit", "the whole device");
  require_size(host_limit, "host_memory_limit", "most of the host's free memory");
}

JobMemory::~JobMemory() {
  try {
    trim_pinned_pool();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, or the process is ending.
  }
}

void JobMemory::add_optimizer(std::shared_ptr<OptimizerCore> optimizer) {
  optimizer->come_under(shared_from_this());
  if (std::ranges::count(optimizers_, optimizer) == 0) {
    optimizers_.push_back(std::move(optimizer));
  }
}

void JobMemory::remove_optimizer(const OptimizerCore* optimizer) {
  std::erase_if(optimizers_, [&](const auto& own) { return own.get() == optimizer; });
}

void JobMemory::resolve(c10::Device device, std::int64_t held_bytes) {
  if (device_ == device) {
    set_pinned_limit(host_limit_bytes_);
    return;
  }
  const Backend& backend = backend_for(device);
  if (rule_of(limit_).kind == BudgetRule::Kind::kBytes) {
    limit_bytes_ = rule_of(limit_).bytes;
  } else if (device.is_cpu()) {
    limit_bytes_ = held_bytes + percent_of(available_memory(device), kAutoPercentOfCpu);
  } else {
    limit_bytes_ = percent_of(backend.capacity(device), kAutoPercentOfDevice);
  }
  if (supports(device, Feature::kHostStorages)) {
    host_limit_bytes_ = resolve_host_limit(host_limit_);
    set_pinned_limit(host_limit_bytes_);
  }
  measure_gaps(device);
  device_ = device;
}

void JobMemory::measure_gaps(c10::Device device) {
  backend_for(device).empty_cache(device);
  const auto [allocated, reserved] = backend_for(device).usage(device);
  gap_bytes_ =
      std::min(reserved - allocated, kLargestFixedGapBytes + (allocated / kAllocatedPerGapByte));
}

JobSurvey JobMemory::survey(const JobTensors& tensors, bool updates_in_backward) {
  for (const std::shared_ptr<OptimizerCore>& optimizer : optimizers_) {
    optimizer->come_under(shared_from_this());
  }
  JobSurvey survey = JobSurvey::take(tensors, optimizers_, updates_in_backward);
  std::int64_t held = survey.other_bytes;
  for (const Holding& holding : survey.holdings) {
    held += holding.device_bytes;
  }
  resolve(survey.device, held);
  return survey;
}

std::int64_t JobMemory::room(const JobSurvey& survey) const {
  return limit_bytes() - gap_bytes_ - survey.bytes(/*on_host=*/false);
}

std::int64_t JobMemory::host_room(const JobSurvey& survey) const {
  std::int64_t used_by_others = used_pinned_bytes();
  for (const Holding& holding : survey.holdings) {
    used_by_others -= holding.host_bytes;
  }
  return std::max<std::int64_t>(
      usable_pinned_bytes(host_limit_bytes_) - used_by_others - survey.bytes(/*on_host=*/true), 0);
}

bool JobMemory::move_to_host_until(JobSurvey& survey, std::int64_t wanted) const {
  std::int64_t missing = wanted - room(survey);
  if (missing <= 0) {
    return false;
  }
  std::int64_t left = host_room(survey);
  bool has_moved = false;
  for (Holding& holding : survey.holdings) {
    if (missing > 0 && holding.may_move && !holding.belongs_on_host && holding.bytes <= left) {
      has_moved = holding.belongs_on_host = true;
      missing -= holding.bytes;
      left -= holding.bytes;
    }
  }
  return has_moved;
}

bool JobMemory::make_room(JobSurvey& survey, std::int64_t wanted,
                          const std::function<std::int64_t(std::int64_t)>& with_slack) const {
  bool has_moved = false;
  // Staging a weight's state takes room too.
  while (move_to_host_until(
      survey, std::max(wanted, with_slack(least_update_bytes(survey, optimizers_))))) {
    has_moved = true;
  }
  return has_moved;
}

bool JobMemory::move_existing_to_host(const JobSurvey& survey) {
  bool has_moved = false;
  for (const Holding& holding : survey.holdings) {
    if (holding.belongs_on_host && holding.part != Holding::Part::kGradient &&
        !is_in_place(holding)) {
      put_in_place(holding);
      has_moved = true;
    }
  }
  measure_gaps(survey.device);
  return has_moved;
}

void JobMemory::move(const JobSurvey& survey, bool fits) const {
  auto returning = survey.holdings | std::views::filter([&](const Holding& holding) {
                     return fits && !holding.belongs_on_host;
                   });
  auto next = returning.begin();
  for (const Holding& holding : survey.holdings) {
    const auto host_is_full = [&] {
      return used_pinned_bytes() + holding.bytes - holding.host_bytes >
             usable_pinned_bytes(host_limit_bytes_);
    };
    if (holding.belongs_on_host) {
      for (; host_is_full() && next != returning.end(); ++next) {
        put_in_place(*next);
      }
      if (fits || !host_is_full()) {
        put_in_place(holding);
      }
    }
  }
  // What comes to the device for good must not lie in the memory of a step.
  backend_for(survey.device).empty_cache(survey.device);
  std::ranges::for_each(next, returning.end(), put_in_place);
}

bool JobMemory::apply(const JobSurvey& survey) {
  const bool fits = room(survey) > 0;
  lay_out_updates(survey);
  bool is_settled = survey.device.is_cpu() || std::ranges::all_of(survey.holdings, is_in_place);
  for (const std::shared_ptr<OptimizerCore>& optimizer : optimizers_) {
    if (!has_sums_on_host(survey, optimizer.get()) && optimizer->drop_accumulator()) {
      is_settled = false;
    }
  }
  if (!is_settled) {
    move(survey, fits);
  }
  for (const Holding& holding : survey.holdings) {
    // Buckets that exist are left alone, since `.grad` may refer to them until zero_grad().
    if (fits && holding.part == Holding::Part::kGradient && holding.optimizer != nullptr &&
        holding.optimizer->accumulator() != nullptr &&
        (holding.is_made_by_step || holding.device_bytes + holding.host_bytes == 0)) {
      holding.optimizer->accumulator()->allocate();
    }
  }
  if (!is_settled) {
    measure_gaps(survey.device);
  }
  return !is_settled;
}

void JobMemory::lay_out_updates(const JobSurvey& survey) {
  const std::int64_t spare =
      percent_of(std::max<std::int64_t>(room(survey), 0), kPercentOfRoomForUpdate);
  for (const std::shared_ptr<OptimizerCore>& optimizer : optimizers_) {
    const UpdateCosts& costs = optimizer->update_costs();
    UpdateLayout layout{.is_whole = costs.whole_temporary_bytes <= spare,
                        .spare_bytes = spare,
                        .is_state_on_host = std::vector<bool>(costs.weights.size())};
    for (const UpdateBytes& update : update_bytes_of(survey, *optimizer)) {
      layout.bytes.push_back(update.temporary + update.staged);
      layout.is_whole = layout.is_whole && update.staged == 0;
    }
    layout.is_whole = layout.is_whole || !costs.obstacle.empty();
    for (const Holding& holding : survey.holdings) {
      if (holding.optimizer == optimizer.get() && holding.part == Holding::Part::kState) {
        layout.is_state_on_host[holding.weight] = holding.belongs_on_host;
      }
    }
    optimizer->partial_updates().set_layout(std::move(layout));
  }
}

std::shared_ptr<void> JobMemory::enter_loading(c10::Device device) {
  if (!supports(device, Feature::kHostStorages)) {
    return nullptr;
  }
  resolve(device, 0);
  // Blocks that were cut from a step's memory would keep all of it reserved.
  backend_for(device).empty_cache(device);
  return move_new_tensors_to_host(device, limit_bytes() / 2);
}

}  // namespace refleet::detail
