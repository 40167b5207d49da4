// Sets an OptimizerCore up, and registers its parameters, also those added or unfrozen later.
// Registering checks that all ranks have the same parameters, and gives them rank 0's values.
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backend/backend.h"
#include "base/format.h"
#include "eager_budget/eager_budget.h"
#include "interop/tensor/storages.h"
#include "recompute/region_settings.h"
#include "train/gradients/gradient_accumulator.h"
#include "train/gradients/sharded_accumulator.h"
#include "train/memory/eager_job.h"
#include "train/optimizer_core.h"
#include "train/strategy/strategy_text.h"

namespace refleet::detail {
namespace {

c10::Device device_of(const std::vector<ParameterGroup>& groups) {
  for (const ParameterGroup& group : groups) {
    if (!group.parameters.empty()) {
      return group.parameters.front().device();
    }
  }
  throw std::invalid_argument("the optimizer has no parameters");
}

/// The dtype that pure amp casts the weights to, if that is on.
std::optional<c10::ScalarType> weight_dtype(const DistributedStrategy& strategy) {
  const AmpConfigs& amp = strategy.amp_configs;
  const bool is_pure = strategy.amp && (amp.use_pure_fp16 || amp.use_pure_bf16);
  return is_pure ? std::optional(amp_dtype(amp)) : std::nullopt;
}

AccumulatorSettings accumulator_settings(const DistributedStrategy& strategy,
                                         OptimizerAdapter::Kind kind, int ranks) {
  const auto bytes = [&](double mebibytes) {
    constexpr double kMost = 0x1p40;
    constexpr double kMebibyte = 1 << 20;
    // With nothing to send, each weight has a bucket of its own, which can move to the host.
    return strategy.fuse_all_reduce_ops && ranks > 1
               ? static_cast<std::int64_t>(std::min(mebibytes, kMost) * kMebibyte)
               : 0;
  };
  return {.bucket_sizes = {.bytes = bytes(strategy.fuse_grad_size_in_MB),
                           .last_bytes = bytes(strategy.last_comm_group_size_MB)},
          .merges = strategy.gradient_merge,
          .averages_micro_batches = !strategy.gradient_merge || strategy.gradient_merge_configs.avg,
          .averages_ranks = strategy.gradient_scale_configs.scale_strategy == "avg",
          .sends_half = strategy.fp16_allreduce && !uses_local_sgd(strategy),
          .keeps_sparse = kind == OptimizerAdapter::Kind::kSparseAdam};
}

/// Stage 3 has no owners of ours.
Owners owners_for(const DistributedStrategy& strategy, const OptimizerAdapter& adapter, int rank) {
  const ShardingConfigs& sharding = strategy.sharding_configs;
  return strategy.sharding && sharding.stage < kFullySharded
             ? Owners(sharding.sharding_degree, rank, adapter.is_elementwise())
             : Owners();
}

/// One line for each tensor, with all that must be equal on every rank.
std::string describe_tensors(const std::vector<NamedTensor>& tensors) {
  std::string text;
  for (const auto& [name, tensor, module_class] : tensors) {
    const char* kind = unusual_kind(tensor);
    text += format("{}: {}", name, kind != nullptr ? kind : TensorMeta::of(tensor).type_name());
    if (kind == nullptr && !tensor.is_contiguous()) {
      text += format(" with strides {}", c10::Join(", ", tensor.strides()));
    }
    if (tensor.requires_grad() && gradient_dtype(tensor) != tensor.scalar_type()) {
      text += format(" with {} gradients", short_dtype_name(gradient_dtype(tensor)));
    }
    text += tensor.requires_grad() ? ", trainable\n" : "\n";
  }
  return text;
}

std::string describe_set_up(DistributedStrategy strategy, std::optional<double> max_grad_norm,
                            const OptimizerAdapter& adapter,
                            const std::vector<ParameterGroup>& groups) {
  // Ranks may have different memory, and plan differently.
  RecomputeConfigs& memory = strategy.recompute_configs;
  memory.memory_budget = memory.memory_limit = memory.host_memory_limit = {};
  std::string text =
      format("{}the end of the strategy\nmax_grad_norm {}\n{}{}\n", to_prototxt(strategy),
             max_grad_norm.value_or(0), describe_tensors(shared_tensors(adapter, groups)),
             adapter.optimizer_name());
  for (const ParameterGroup& group : groups) {
    text += format(
        "a group of {} parameters with lr {}, weight decay {}, momentum {}, nesterov {}, betas {} "
        "and {}, eps {} {}\n",
        group.parameters.size(), group.lr, group.weight_decay, group.momentum, group.nesterov,
        group.beta1, group.beta2, group.eps, group.unusual_setting);
  }
  return text + describe_tensors(name_by_position(groups));
}

/// Gives every rank the values of rank 0. Returns the broadcasts as a program's text.
std::string broadcast_from_rank_0(const std::vector<NamedTensor>& tensors, const Reducer& reducer) {
  std::string text;
  for (const auto& [name, tensor, module_class] : tensors) {
    if (reducer.size() > 1 && unusual_kind(tensor) == nullptr) {
      reducer.broadcast(tensor);
      text +=
          format("refleet::broadcast({}: {}, root=0)\n", name, TensorMeta::of(tensor).type_name());
    }
  }
  return text;
}

}  // namespace

OptimizerCore::OptimizerCore(std::shared_ptr<OptimizerAdapter> adapter,
                             const DistributedStrategy& strategy, const Group& group,
                             std::optional<double> max_grad_norm)
    : adapter_(std::move(adapter)),
      max_grad_norm_(max_grad_norm),
      device_(device_of(adapter_->groups())),
      reducer_(group, device_),
      regions_at_set_up_(regions_run()) {
  // Compare the ranks first, so that every check below fails on all of them or on none.
  reducer_.require_same(describe_set_up(strategy, max_grad_norm, *adapter_, adapter_->groups()));
  composition_ = compose(strategy, reducer_.size(), supports(device_, Feature::kHostStorages));
  const DistributedStrategy& active = composition_.strategy;
  is_fully_sharded_ = adapter_->is_fully_sharded();
  const bool shards_fully =
      !is_fully_sharded_ && active.sharding && active.sharding_configs.stage == kFullySharded;
  if (is_fully_sharded_ || shards_fully) {
    require_suits_fsdp(active, *adapter_);
  }
  std::vector<ParameterGroup> groups = checked_groups();
  if (active.lars || active.lamb) {
    LayerwiseRule(active).require_usable(groups);
  }
  if (active.amp) {
    cast_lists_ =
        make_cast_lists(active.amp_configs.custom_white_list, active.amp_configs.custom_black_list);
  }
  const RecomputeConfigs memory = active.recompute ? active.recompute_configs : RecomputeConfigs();
  require_one_bound(memory.memory_budget, memory.memory_limit);
  if (is_set(memory.memory_limit)) {
    const auto job = std::make_shared<JobMemory>(memory.memory_limit, memory.host_memory_limit);
    // The budget is ours, so the job may keep a plain pointer to us.
    job->add_optimizer({std::shared_ptr<void>(), this});
    budget_ = std::make_shared<EagerBudget>(std::make_shared<EagerJob>(job), /*exact=*/true);
  } else if (is_set(memory.memory_budget)) {
    budget_ = std::make_shared<EagerBudget>(memory.memory_budget);
  }
  weights_ = Weights(owners_for(active, *adapter_, group.rank()));
  require_usable(weights_.new_parameters(groups, *adapter_));
  require_shardable(weights_.new_parameters(groups, *adapter_));
  warn_of_set_up();

  start_up_program_ = broadcast_from_rank_0(shared_tensors(*adapter_, groups), reducer_);
  if (shards_fully) {
    adapter_->fully_shard(active.sharding_configs.sharding_degree, weight_dtype(active));
    is_fully_sharded_ = true;
    groups = adapter_->groups();
  }
  updater_.emplace(active, max_grad_norm, *adapter_, weights_, reducer_, device_);
  const std::shared_ptr<void> loading = job_.expired() ? nullptr : enter_loading();
  register_weights(weights_.new_parameters(groups, *adapter_));
  if (const auto half = weight_dtype(active); half && !is_fully_sharded_) {
    for (const NamedTensor& parameter : adapter_->parameters()) {
      // A trainable parameter that we do not train keeps its precision for another optimizer.
      if (!parameter.tensor.requires_grad()) {
        cast_to_half(parameter, *half);
      }
    }
  }
}

void OptimizerCore::require_shardable(const std::vector<NamedTensor>& parameters) {
  if (weights_.owners().degree() == 1 && !offloads_state()) {
    return;
  }
  Weights weights;
  weights.add(parameters, std::nullopt);
  if (const std::string obstacle = measure_update_costs(*adapter_, weights, {}).obstacle;
      !obstacle.empty()) {
    throw std::invalid_argument(
        format("sharding has each rank update some weights by themselves, but {}. Use another "
               "optimizer, or turn sharding off",
               obstacle));
  }
  if (weights_.owners().degree() > 1 && composition_.strategy.sharding_configs.stage == 2) {
    if (adapter_->kind() == OptimizerAdapter::Kind::kSparseAdam) {
      throw std::invalid_argument(
          "sharding's stage 2 makes gradients dense, which SparseAdam cannot take; use stage 1");
    }
    enable_sharded_gradients();
    shard_ranks_ = std::make_shared<ShardRanks>(reducer_, weights_.owners().degree());
  }
}

void OptimizerCore::warn_of_set_up() const {
  for (const std::string& name :
       cast_lists_ ? cast_lists_->ignored() : std::vector<std::string>()) {
    adapter_->warn(
        format("amp's lists ignore Paddle's {}, since no op of torch does the same", name));
  }
  for (const auto& [name, reason] : composition_.inactive) {
    adapter_->warn(format("{} is inactive: {}", name, reason));
  }
  if (const DistributedStrategy& active = composition_.strategy; active.lars || active.lamb) {
    LayerwiseRule(active).warn_of_unused_exclusions(*adapter_);
  }
}

std::vector<ParameterGroup> OptimizerCore::checked_groups() {
  std::vector<ParameterGroup> groups = adapter_->groups();
  require_suitable(composition_, max_grad_norm_, *adapter_, groups);
  return groups;
}

void OptimizerCore::require_usable(const std::vector<NamedTensor>& new_parameters) const {
  const DistributedStrategy& strategy = composition_.strategy;
  for (const auto& [name, tensor, module_class] : new_parameters) {
    if (tensor.device() != device_) {
      throw std::invalid_argument(format(
          "the parameter '{}' is on {}, and the first on {}; use one optimizer for each device",
          name, tensor.device().str(), device_.str()));
    }
    const char* kind = unusual_kind(tensor);
    if (kind != nullptr && !is_fully_sharded_ && (reducer_.size() > 1 || needs_accumulator(1))) {
      throw std::invalid_argument(format(
          "the parameter '{}' is a {} tensor, whose gradients cannot be merged or reduced; use a "
          "plain dense one",
          name, kind));
    }
    if (is_fully_sharded_ && weight_dtype(strategy) &&
        c10::isReducedFloatingType(tensor.scalar_type())) {
      throw std::invalid_argument(
          format("the parameter '{}' was sharded with no float32 master, since the optimizer did "
                 "not have it; give it to the optimizer from the start, even while it is frozen",
                 name));
    }
    if (tensor.scalar_type() == at::kHalf && scales_loss(strategy) && !weight_dtype(strategy)) {
      throw std::invalid_argument(
          format("the parameter '{}' is float16, in which unscaled gradients underflow; keep "
                 "it in float32, or set amp_configs.use_pure_fp16",
                 name));
    }
  }
  if (strategy.sharding && reducer_.size() > 1) {
    weights_.require_separate_memory(new_parameters);
  }
}

void OptimizerCore::register_weights(const std::vector<NamedTensor>& new_parameters) {
  const DistributedStrategy& strategy = composition_.strategy;
  for (const NamedTensor& named : new_parameters) {
    PlainBackwardHooks::retire_on(named.tensor);
  }
  // Under FSDP2 the shards are the masters.
  weights_.add(new_parameters, is_fully_sharded_ ? std::nullopt : weight_dtype(strategy));
  updater_->on_new_weights();
  lay_out_state();
  if (accumulator_ || needs_accumulator(reducer_.size())) {
    make_accumulator();
  }
}

bool OptimizerCore::needs_accumulator(int ranks) const {
  const DistributedStrategy& strategy = composition_.strategy;
  return (ranks > 1 && !uses_local_sgd(strategy)) || strategy.gradient_merge ||
         scales_loss(strategy) || weight_dtype(strategy);
}

void OptimizerCore::make_accumulator() {
  const AccumulatorSettings settings =
      accumulator_settings(composition_.strategy, adapter_->kind(), reducer_.size());
  accumulator_.reset();
  if (shard_ranks_ || is_fully_sharded_) {
    ShardedAccumulator::Host host{
        .ranks = shard_ranks_,
        .after_plain_backward = [this] { after_plain_backward(); },
        .warn = [this](const std::string& message) { adapter_->warn(message); }};
    for (const NamedTensor& named : shared_tensors(*adapter_, adapter_->groups())) {
      host.model_order.push_back(weights_.index_of(named.tensor));
    }
    accumulator_ = std::make_unique<ShardedAccumulator>(weights_, reducer_, settings, host);
    accumulator_->watch(adapter_->groups());
  } else {
    accumulator_ = std::make_unique<GradientAccumulator>(weights_, reducer_, settings);
  }
}

void OptimizerCore::note_new_group() {
  // Between backward and step, a new parameter's gradient would miss the all-reduce. It is left
  // unregistered, so that update() refuses it.
  if (!awaits_step_ || !is_cycle_complete_) {
    register_new_parameters(checked_groups());
  }
}

void OptimizerCore::register_new_parameters(const std::vector<ParameterGroup>& groups) {
  hooks_.reset();
  const std::vector<NamedTensor> added = weights_.new_parameters(groups, *adapter_);
  if (accumulator_) {
    weights_.require_same_gradient_dtypes();
    accumulator_->watch(groups);
  }
  if (added.empty()) {
    return;
  }
  if (micro_batches_ > 0) {
    throw std::runtime_error(
        format("the parameter '{}' became trainable between the micro-batches of an update; "
               "call flush() before you add or unfreeze parameters",
               added.front().name));
  }
  reducer_.require_same(describe_tensors(added));
  require_usable(added);
  start_up_program_ += broadcast_from_rank_0(added, reducer_);
  register_weights(added);
}

void OptimizerCore::synchronize() {
  if (reducer_.size() > 1) {
    end_plain_backward();
    reducer_.handshake(Reducer::Purpose::kSynchronize);
    reducer_.require_same(describe_tensors(shared_tensors(*adapter_, adapter_->groups())));
    updater_->synchronize();
  }
}

}  // namespace refleet::detail
