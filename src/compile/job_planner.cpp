#include "compile/job_planner.h"

#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <refleet/errors.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include "backend/offload/host_storages.h"
#include "compile/program_builder.h"
#include "train/memory/job_report.h"
#include "train/optimizer_core.h"

namespace refleet::detail {
namespace {

/// A plan leaves this part of its budget unused, so that it still fits when a batch is a little
/// larger, or the caller holds a few more tensors.
constexpr std::int64_t kBudgetPerSpareStepByte = 64;
/// A capture holds a weight, its gradient and a copy, and some activations.
constexpr std::int64_t kWeightsInCapture = 3;
constexpr std::int64_t kLimitPerCaptureByte = 10;
/// The first try gives a step this part of its plain peak, but at most this part of the limit.
constexpr std::int64_t kPlainPerFirstByte = 16;
constexpr std::int64_t kLimitPerFirstByte = 2;
/// A plan that is slower than a full recomputation may do better with more on the host. That must
/// gain this much, or the search ends.
constexpr double kSlowOverhead = 0.35;
constexpr double kWorthwhileTimeRatio = 0.97;
/// A device's allocator takes memory in segments of up to about this size, unless a block is
/// larger.
constexpr std::int64_t kSegmentBytes = 24 << 20;
/// For the limit that an error names, since ops that were too large have not been measured.
constexpr double kSafePercentOfSmallest = 110;

/// The peak that leaves the allocator its slack within `room`. On the CPU that is what glibc holds
/// free and what libraries keep for themselves, and on a device the gaps between blocks.
std::int64_t budget_within(std::int64_t room, c10::Device device) {
  constexpr std::int64_t kHeapBytes = 64 << 20;
  const std::int64_t slack = device.is_cpu() ? (room / 16) + std::min(room / 6, kHeapBytes)
                                             : (room / 12) + std::min(room / 4, kSegmentBytes);
  return std::max<std::int64_t>(room - slack, 1);
}

std::int64_t room_for(std::int64_t budget, c10::Device device) {
  std::int64_t room = budget;
  while (budget_within(room, device) < budget) {
    room += budget - budget_within(room, device);
  }
  return room;
}

std::int64_t made_by_step(const JobSurvey& found) {
  std::int64_t bytes = 0;
  for (const Holding& holding : found.holdings) {
    bytes += holding.is_made_by_step && !holding.belongs_on_host ? holding.bytes : 0;
  }
  return bytes;
}

std::vector<bool> places_in(const JobSurvey& found) {
  return c10::fmap(found.holdings, [](const Holding& own) { return own.belongs_on_host; });
}

/// For bringing tensors back to the device. Those that stay on the host work there too.
void as_far_as_memory_allows(const std::function<void()>& move) {
  try {
    move();
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
  }
}

bool is_weight(const Holding& holding) {
  return holding.part >= Holding::Part::kFrozenWeight;
}

}  // namespace

JobPlanner::JobPlanner(std::shared_ptr<JobMemory> job, CompileOptions& options,
                       const ProgramTraining& training)
    : job_(std::move(job)),
      options_(options),
      training_(training),
      optimizer_(options.optimizer.core.get()) {}

JobSurvey JobPlanner::survey() const {
  return job_->survey(tensors_, updates_in_backward_);
}

void JobPlanner::apply(JobSurvey& found) {
  if (updates_in_backward_ && !is_evaluating()) {
    optimizer_->bypass_accumulator();
  }
  // Nothing is brought to a device that is too full, so the survey must not forget what was chosen.
  const auto renew = [&] {
    JobSurvey fresh = survey();
    for (std::size_t index = 0; index < fresh.holdings.size(); ++index) {
      fresh.holdings[index].belongs_on_host = found.holdings[index].belongs_on_host;
    }
    found = std::move(fresh);
  };
  while (true) {
    try {
      if (job_->apply(found)) {
        renew();
      }
      return;
    } catch (const c10::OutOfMemoryError&) {
      // The gaps between blocks show only once those exist.
      renew();
      if (!make_room(found, job_->room(found) + (job_->limit_bytes() / kLimitPerCaptureByte))) {
        throw;
      }
    }
  }
}

void JobPlanner::begin(const Invocation& call) {
  tensors_ = {.of_models = call.described.state, .others = call.inputs.tensors};
  updates_in_backward_ = updates_in_backward_ && optimizer_->obstacle_to_early_updates().empty();
  if (has_planned_) {
    capture_bytes_ = room_for(rule_of(options_.memory_budget).bytes, latest_.device);
    return;
  }
  const JobSurvey found = survey_of_existing();
  std::int64_t largest = 0;
  for (const Holding& holding : found.holdings) {
    if (is_weight(holding) && !holding.storages.empty()) {
      largest = std::max(largest, holding.device_bytes + holding.host_bytes);
    }
    for (const c10::Storage& storage : holding.storages) {
      if (!is_on_host(storage)) {
        first_on_device_.push_back(storage.getWeakStorageImpl());
      }
    }
  }
  move_existing_until((kWeightsInCapture * largest) + (job_->limit_bytes() / kLimitPerCaptureByte));
  options_.memory_budget = budget_within(capture_bytes_, found.device);
}

JobSurvey JobPlanner::survey_of_existing() const {
  JobSurvey found = survey();
  for (Holding& holding : found.holdings) {
    holding.bytes = holding.belongs_on_host ? holding.host_bytes : holding.device_bytes;
    holding.expected.clear();
    holding.may_move = holding.may_move && holding.part != Holding::Part::kGradient;
  }
  return found;
}

bool JobPlanner::move_existing_until(std::int64_t wanted) {
  JobSurvey found = survey_of_existing();
  bool has_moved = false;
  // Moving a tensor may leave a gap in its segment, and then more must follow.
  while (job_->move_to_host_until(found, wanted) && job_->move_existing_to_host(found)) {
    found = survey_of_existing();
    has_moved = true;
  }
  capture_bytes_ = job_->room(found);
  return has_moved;
}

bool JobPlanner::make_room_for_capture() {
  return move_existing_until((2 * std::max<std::int64_t>(job_->room(survey_of_existing()), 0)) +
                             (job_->limit_bytes() / kLimitPerCaptureByte));
}

void JobPlanner::reset() {
  has_planned_ = updates_in_backward_ = has_gradients_ = false;
  if (first_on_device_.empty()) {
    return;
  }
  as_far_as_memory_allows([&] {
    for (const WeakStorage& weak : std::exchange(first_on_device_, {})) {
      if (auto storage = weak.lock()) {
        set_on_host(c10::Storage(std::move(storage)), false);
      }
    }
    if (optimizer_ != nullptr) {
      // The optimizer forgets what it was told, apart from where its tensors now are.
      JobSurvey found = job_->survey({}, /*updates_in_backward=*/false);
      for (Holding& holding : found.holdings) {
        holding.belongs_on_host = std::ranges::any_of(holding.storages, is_on_host);
        holding.expected.clear();
      }
      job_->apply(found);
    }
  });
}

void JobPlanner::place(JobSurvey& found, const std::vector<bool>& is_on_host) {
  for (std::size_t index = 0; index < found.holdings.size(); ++index) {
    found.holdings[index].belongs_on_host = is_on_host[index];
  }
  apply(found);
}

std::int64_t JobPlanner::step_room(const JobSurvey& found) const {
  return job_->room(found) + (has_gradients_ ? 0 : made_by_step(found));
}

JobLayout JobPlanner::layout(const JobSurvey& found, std::span<const at::Tensor> inputs) const {
  JobLayout layout{.has_gradients = has_gradients_};
  for (const at::Tensor& input : inputs) {
    layout.is_on_host.push_back(is_on_host(input.storage()));
  }
  if (optimizer_ == nullptr || is_evaluating()) {
    return layout;
  }
  layout.updates_in_backward = updates_in_backward_;
  layout.sums_gradients = !updates_in_backward_ && optimizer_->accumulator() != nullptr;
  layout.final_bytes = updates_in_backward_ ? 0 : least_update_bytes(found, job_->optimizers());
  const std::vector<UpdateBytes> updates = update_bytes_of(found, *optimizer_);
  for (const at::Tensor& input : inputs) {
    WeightUpdate& update = layout.updates.emplace_back();
    if (const int weight = optimizer_->weights().index_of(input); weight != Weights::kAbsent) {
      const WeightCost& cost = optimizer_->update_costs().weights[weight];
      update = {.temporary_bytes = updates[weight].temporary,
                .staged_bytes = updates[weight].staged,
                .staged_sum_bytes = updates[weight].staged_sum,
                .block_bytes = std::max(cost.block_bytes, updates[weight].staged_sum),
                .seconds = cost.seconds};
    }
  }
  return layout;
}

bool JobPlanner::wants_early_updates(const JobSurvey& found, const Capture& capture) const {
  if (optimizer_ == nullptr || !optimizer_->obstacle_to_early_updates().empty()) {
    return false;
  }
  const std::int64_t for_update =
      made_by_step(found) + least_update_bytes(found, job_->optimizers());
  return budget_within(step_room(found), found.device) <
         std::max(is_evaluating() ? 0 : capture.plain_peak_bytes, for_update);
}

bool JobPlanner::make_room(JobSurvey& found, std::int64_t wanted) const {
  return job_->make_room(found, wanted,
                         [&](std::int64_t bytes) { return room_for(bytes, found.device); });
}

double JobPlanner::seconds_after_backward(const JobSurvey& found, double per_byte) const {
  if (optimizer_ == nullptr || updates_in_backward_) {
    return 0;
  }
  double computing = 0;
  for (const WeightCost& cost : optimizer_->update_costs().weights) {
    computing += cost.seconds;
  }
  // The gradients' norm reads them once more.
  double copying = 0;
  for (const UpdateBytes& update : update_bytes_of(found, *optimizer_)) {
    copying += per_byte * static_cast<double>(update.staged + update.staged_sum);
  }
  return std::max(computing, copying) / cycle_length(optimizer_->composition().strategy);
}

JobPlanner::Attempt JobPlanner::attempt(const JobSurvey& found, Capture& capture,
                                        std::span<const at::Tensor> inputs,
                                        std::span<const PlannedProgram* const> earlier,
                                        bool is_last) {
  const c10::Device device = found.device;
  const std::int64_t room = step_room(found);
  const std::int64_t most = budget_within(room, device);
  Attempt result{.budget = most - (most / kBudgetPerSpareStepByte), .is_on_host = places_in(found)};
  options_.memory_budget = result.budget;
  BuildOptions build{.job = layout(found, inputs), .is_last_try = is_last};
  const auto refuse_if_last = [&](std::int64_t least, std::string_view cause) {
    // Under another limit the job's tensors lie elsewhere, and leave other gaps.
    const std::int64_t gaps = device.is_cpu() ? 0 : kSegmentBytes;
    const StepBytes step{.peak = least,
                         .gradients = has_gradients_ ? -1 : std::min(made_by_step(found), least),
                         .slack = room_for(least, device) - least + gaps};
    if (is_last) {
      throw job_too_large(summarize_job(*job_, found, step, updates_in_backward_), found,
                          /*is_compiled=*/true,
                          format("In what the limit leaves the step, {}", cause));
    }
  };
  try {
    if (supports(device, Feature::kHostStorages)) {
      build.offloading = {.seconds_per_byte = link_seconds_per_byte(device, room),
                          .host_bytes = job_->host_room(found),
                          .reserved_limit = std::max<std::int64_t>(room, 1)};
    }
    result.planned =
        build_program(capture, inputs, result.budget, options_, training_, earlier, build);
    result.seconds = result.planned->plan.cost +
                     seconds_after_backward(found, build.offloading.seconds_per_byte);
  } catch (const BudgetError& error) {
    refuse_if_last(percent_of(error.smallest_bytes, kSafePercentOfSmallest), error.what());
  } catch (const c10::OutOfMemoryError&) {
    refuse_if_last(2 * most, "its ops cannot even be timed one by one, so its need is a guess.");
  }
  return result;
}

JobPlanner::Attempt JobPlanner::search(JobSurvey& found, Capture& capture,
                                       std::span<const at::Tensor> inputs,
                                       std::vector<const PlannedProgram*> earlier) {
  // Each is faster than the one before.
  std::vector<Attempt> fitting;
  make_room(found, std::min(capture.plain_peak_bytes / kPlainPerFirstByte,
                            job_->limit_bytes() / kLimitPerFirstByte));
  for (bool has_moved = true; has_moved;) {
    apply(found);
    JobSurvey further = found;
    const bool is_last = fitting.empty() && !job_->move_to_host_until(further, kUnlimitedBytes / 2);
    const Attempt next = attempt(found, capture, inputs, earlier, is_last);
    if (!fitting.empty() &&
        (!next.planned || next.seconds > kWorthwhileTimeRatio * fitting.back().seconds)) {
      break;
    }
    if (next.planned) {
      earlier.insert(earlier.begin(), fitting.emplace_back(next).planned.get());
    }
    const std::int64_t more =
        std::max(step_room(found) / 2, job_->limit_bytes() / kLimitPerCaptureByte);
    has_moved = (!next.planned || next.planned->pressure_overhead() > kSlowOverhead) &&
                make_room(found, job_->room(found) + more);
  }
  TORCH_INTERNAL_ASSERT(!fitting.empty());
  place(found, fitting.back().is_on_host);
  return fitting.back();
}

void JobPlanner::update_plan(const Invocation& call, CachedProgram& cached,
                             std::span<const at::Tensor> inputs,
                             std::vector<const PlannedProgram*> earlier) {
  const auto restore = c10::make_scope_exit([this, of_call = tensors_] { tensors_ = of_call; });
  tensors_ = {.of_models = call.described.state, .others = inputs};
  JobSurvey found = survey();
  has_gradients_ = has_gradients_ || std::ranges::any_of(found.holdings, [](const Holding& own) {
                     return own.is_made_by_step && own.device_bytes > 0;
                   });
  if (const PlannedProgram* planned = cached.planned.get(); planned != nullptr && has_planned_) {
    apply(found);
    if (const std::int64_t most = budget_within(step_room(found), found.device);
        planned->plan.peak <= most && planned->suits(inputs) &&
        planned->source.passes.job == layout(found, inputs)) {
      options_.memory_budget = most;
      latest_ = std::move(found).without_storages();
      return;
    }
  }
  const std::vector<bool> earlier_places = places_in(found);
  const bool was_in_backward = updates_in_backward_;
  if (!has_planned_) {
    found.prefer_device();
  }
  if (!updates_in_backward_ && wants_early_updates(found, cached.capture)) {
    updates_in_backward_ = true;
    found = survey();
    if (!has_planned_) {
      found.prefer_device();
    }
  }
  try {
    const Attempt best = search(found, cached.capture, inputs, std::move(earlier));
    cached.planned = best.planned;
    cached.budget_bytes = best.budget;
    cached.layouts = {};
    options_.memory_budget = best.budget;
  } catch (...) {
    // One batch that is too large must not slow down all later ones.
    updates_in_backward_ = was_in_backward;
    if (has_planned_) {
      found = survey();
      as_far_as_memory_allows([&] { place(found, earlier_places); });
    } else {
      reset();
    }
    throw;
  }
  has_planned_ = true;
  latest_ = std::move(found).without_storages();
}

std::int64_t JobPlanner::lasting_bytes() const {
  // On a device, new state takes the place of reserved blocks or of the old state.
  const bool makes_state = updates_in_backward_ && latest_.device.is_cpu();
  std::int64_t bytes = 0;
  for (const Holding& holding : latest_.holdings) {
    if (holding.part == Holding::Part::kState && makes_state) {
      bytes += optimizer_->update_costs().replaces_state
                   ? holding.bytes
                   : std::reduce(holding.expected.begin(), holding.expected.end());
    } else if (holding.is_made_by_step && has_gradients_) {
      bytes += holding.bytes - holding.device_bytes;
    }
  }
  return is_evaluating() ? 0 : bytes;
}

void JobPlanner::complete(Report& report, const PlannedProgram& planned) const {
  const PassOptions& passes = planned.source.passes;
  const bool is_whole = !updates_in_backward_ && !passes.job.updates.empty() &&
                        optimizer_->partial_updates().layout().is_whole;
  const std::int64_t for_update =
      is_whole ? made_by_step(latest_) + optimizer_->update_costs().whole_temporary_bytes : 0;
  const std::int64_t peak = std::max(planned.plan.peak, for_update);
  const std::int64_t gradients =
      for_update > planned.plan.peak ? made_by_step(latest_) : planned.gradient_bytes_at_peak;
  JobSummary summary = summarize_job(
      *job_, latest_,
      {.peak = has_gradients_ && for_update > planned.plan.peak ? peak - gradients : peak,
       .gradients = has_gradients_ ? -1 : gradients,
       .slack = std::min(room_for(peak, latest_.device), std::max(step_room(latest_), peak)) - peak,
       .on_host = planned.offloaded_bytes},
      updates_in_backward_);
  const double after = passes.job.updates.empty()
                           ? 0
                           : seconds_after_backward(latest_, passes.offloading.seconds_per_byte);
  summary.seconds = planned.plan.cost + after;
  const double after_without_copies =
      passes.job.updates.empty() ? 0 : seconds_after_backward(latest_, 0);
  summary.waiting_share =
      (planned.waiting_seconds + after - after_without_copies) / summary.seconds;
  if (planned.copied_bytes > 0 || summary.waiting_share > 0) {
    summary.notes.push_back(
        format("The device is predicted to wait for copies to and from the host for {:.1f}% of its "
               "time.",
               100 * summary.waiting_share));
  }
  add_to_report(std::move(summary), report);
}

}  // namespace refleet::detail
