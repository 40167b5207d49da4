// The parts of OptimizerCore that a memory limit and optimize_offload use.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "train/memory/job_memory.h"
#include "train/memory/loading.h"
#include "train/optimizer_core.h"

namespace refleet::detail {

std::shared_ptr<void> OptimizerCore::enter_loading() {
  const std::shared_ptr<JobMemory> job = job_.lock();
  if (!job) {
    return offloads_state() ? move_new_tensors_to_host(device_, 0) : nullptr;
  }
  for (const int weight : weights_.indices()) {
    partial_updates().reserve_state(weight, {}, /*on_host=*/false);
  }
  return job->enter_loading(device_);
}

const UpdateCosts& OptimizerCore::update_costs() {
  if (!update_costs_) {
    update_costs_ = measure_update_costs(*adapter_, weights_, composition_.strategy);
  }
  return *update_costs_;
}

void OptimizerCore::lay_out_state() {
  update_costs_.reset();
  if (!offloads_state()) {
    return;
  }
  // Room for a few groups of weights, which are fetched, updated and stored side by side.
  constexpr std::int64_t kSpareBytes = std::int64_t{1} << 30;
  constexpr std::int64_t kStatePerSpareByte = 8;
  UpdateLayout layout{.is_whole = false,
                      .is_state_on_host = std::vector(weights_.all().size(), true)};
  std::vector<std::vector<at::Tensor>> states = updater().state_of(weights_.indices());
  for (const int index : weights_.indices()) {
    const WeightCost& cost = update_costs().weights[index];
    layout.bytes.push_back(
        std::reduce(cost.state_bytes.begin(), cost.state_bytes.end(), cost.temporary_bytes));
    states[index].push_back(weights_.all()[index].master);
    for (const at::Tensor& tensor : states[index]) {
      if (const c10::Storage storage = movable_storage(tensor)) {
        set_on_host(storage, /*wants_host=*/true);
      }
    }
  }
  layout.spare_bytes = std::min(
      std::reduce(layout.bytes.begin(), layout.bytes.end()) / kStatePerSpareByte, kSpareBytes);
  partial_updates().set_layout(std::move(layout));
}

std::string OptimizerCore::obstacle_to_early_updates() {
  const DistributedStrategy& strategy = composition_.strategy;
  if (max_grad_norm_) {
    return "clipping needs the norm of all gradients";
  }
  if (scales_loss(strategy)) {
    return "loss scaling skips the whole update if any gradient overflows";
  }
  if (strategy.gradient_merge) {
    return "gradient merge sums the gradients of several micro-batches";
  }
  if (reducer_.size() > 1) {
    return "the ranks must agree that every backward has succeeded";
  }
  if (adapter_->has_step_hooks()) {
    return "the optimizer has step hooks, which may look at all gradients";
  }
  return update_costs().obstacle;
}

void OptimizerCore::use_accumulator() {
  if (!accumulator_) {
    make_accumulator();
    accumulator_->prepare(batch_);
  }
}

bool OptimizerCore::drop_accumulator() {
  if (!accumulator_ || needs_accumulator(reducer_.size()) || accumulator_->is_open() ||
      awaits_step_) {
    return false;
  }
  hooks_.reset();
  accumulator_.reset();
  return true;
}

void OptimizerCore::bypass_accumulator() {
  bypasses_accumulator_ = true;
  if (accumulator_) {
    accumulator_->free();
  }
}

std::unique_ptr<StagedStorages> OptimizerCore::stage(int weight) {
  if (bypasses_accumulator_) {
    return partial_updates().stage({weight});
  }
  const c10::Storage sum = accumulator_->storage_of(weight);
  return std::make_unique<StagedStorages>(std::span(&sum, 1));
}

void OptimizerCore::update_early(int weight, at::Tensor gradient, StagedStorages& staged) {
  if (batch_.weight == 0) {
    return;
  }
  // A program runs below autograd, but the weight's version must show the update.
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ForceDispatchKeyGuard as_usual(keys);
  at::Tensor& sum = weights_.all()[weight].parameter.mutable_grad();
  sum = sum.defined() ? gradient.add_(sum) : std::move(gradient);
  updater_->update_early(weight, groups_, staged);
}

}  // namespace refleet::detail
