#include "train/strategy/composition.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string_view>

#include "base/format.h"
#include "base/sizes.h"

namespace refleet::detail {
namespace {

using Strategy = DistributedStrategy;

struct Switch {
  std::string_view name;
  bool Strategy::* flag;
  bool needs_ranks = false;
};

constexpr Switch kHalfAllReduce{
    .name = "fp16_allreduce", .flag = &Strategy::fp16_allreduce, .needs_ranks = true};
constexpr Switch kMerge{.name = "gradient_merge", .flag = &Strategy::gradient_merge};
constexpr Switch kLocal{.name = "localsgd", .flag = &Strategy::localsgd, .needs_ranks = true};
constexpr Switch kAdaptive{
    .name = "adaptive_localsgd", .flag = &Strategy::adaptive_localsgd, .needs_ranks = true};
constexpr Switch kAmp{.name = "amp", .flag = &Strategy::amp};
constexpr Switch kRecompute{.name = "recompute", .flag = &Strategy::recompute};
constexpr Switch kLars{.name = "lars", .flag = &Strategy::lars};
constexpr Switch kLamb{.name = "lamb", .flag = &Strategy::lamb};
constexpr Switch kDgc{.name = "dgc", .flag = &Strategy::dgc, .needs_ranks = true};
constexpr Switch kSharding{.name = "sharding", .flag = &Strategy::sharding, .needs_ranks = true};

constexpr std::array kOutermostFirst{kHalfAllReduce, kMerge,     kLocal, kAdaptive, kSharding,
                                     kAmp,           kRecompute, kLars,  kLamb,     kDgc};

void require_combinable(const Strategy& strategy) {
  const auto refuse = [&](const Switch& one, const Switch& other, std::string_view reason) {
    if (strategy.*one.flag && strategy.*other.flag) {
      throw std::invalid_argument(
          format("{} and {} do not combine: {}. Turn one off", one.name, other.name, reason));
    }
  };
  constexpr std::string_view kTwoRules = "each replaces the optimizer's update";
  refuse(kLars, kLamb, kTwoRules);
  refuse(kDgc, kLars, kTwoRules);
  refuse(kDgc, kLamb, kTwoRules);
  refuse(kLocal, kAdaptive, "each sets the period between averages");
  refuse(kDgc, kHalfAllReduce, "dgc's sparse messages are no all-reduce");
  for (const Switch& local : {kDgc, kLocal, kAdaptive}) {
    refuse(local, kSharding, "the first keeps state for every weight on every rank");
  }
  for (const Switch& local : {kLocal, kAdaptive}) {
    refuse(kDgc, local, "one compresses the gradients that the other never sends");
    if (strategy.*local.flag && strategy.gradient_scale_configs.scale_strategy != "avg") {
      throw std::invalid_argument(
          format("{} averages weights, so gradient_scale_configs.scale_strategy must be 'avg'",
                 local.name));
    }
  }
}

void require_setting(bool holds, std::string_view key, double value, std::string_view range) {
  if (!holds || !std::isfinite(value)) {
    throw std::invalid_argument(format("{} is {}; it must be {}", key, value, range));
  }
}

void require_at_least(double lowest, std::string_view key, double value) {
  require_setting(value >= lowest, key, value, format("at least {}", lowest));
}

void require_in_range(const AmpConfigs& amp) {
  require_setting(amp.init_loss_scaling >= std::numeric_limits<float>::min() &&
                      amp.init_loss_scaling <= std::numeric_limits<float>::max(),
                  "amp_configs.init_loss_scaling", amp.init_loss_scaling, "a positive float32");
  require_at_least(1, "amp_configs.incr_every_n_steps", amp.incr_every_n_steps);
  require_at_least(1, "amp_configs.decr_every_n_nan_or_inf", amp.decr_every_n_nan_or_inf);
  require_at_least(1, "amp_configs.incr_ratio", amp.incr_ratio);
  require_setting(amp.decr_ratio > 0 && amp.decr_ratio < 1, "amp_configs.decr_ratio",
                  amp.decr_ratio, "between 0 and 1");
  if (amp.use_pure_fp16 && amp.use_pure_bf16) {
    throw std::invalid_argument("amp_configs has both use_pure_fp16 and use_pure_bf16; choose one");
  }
}

void require_in_range(const Strategy& strategy) {
  require_at_least(0, "fuse_grad_size_in_MB", strategy.fuse_grad_size_in_MB);
  require_at_least(0, "last_comm_group_size_MB", strategy.last_comm_group_size_MB);
  const std::string& scaling = strategy.gradient_scale_configs.scale_strategy;
  if (scaling != "avg" && scaling != "sum" && scaling != "customized") {
    throw std::invalid_argument(format(
        "gradient_scale_configs.scale_strategy is '{}'; it must be 'avg', 'sum' or 'customized'",
        scaling));
  }
  if (strategy.amp) {
    require_in_range(strategy.amp_configs);
  }
  if (strategy.gradient_merge) {
    require_at_least(1, "gradient_merge_configs.k_steps", strategy.gradient_merge_configs.k_steps);
  }
  if (strategy.localsgd) {
    require_at_least(1, "localsgd_configs.k_steps", strategy.localsgd_configs.k_steps);
    require_at_least(0, "localsgd_configs.begin_step", strategy.localsgd_configs.begin_step);
  }
  if (const auto& configs = strategy.adaptive_localsgd_configs; strategy.adaptive_localsgd) {
    require_at_least(1, "adaptive_localsgd_configs.init_k_steps", configs.init_k_steps);
    require_at_least(0, "adaptive_localsgd_configs.begin_step", configs.begin_step);
  }
  if (const DgcConfigs& dgc = strategy.dgc_configs; strategy.dgc) {
    require_at_least(0, "dgc_configs.rampup_begin_step", dgc.rampup_begin_step);
    require_at_least(1, "dgc_configs.rampup_step", dgc.rampup_step);
    for (const double sparsity : dgc.sparsity) {
      require_setting(sparsity >= 0 && sparsity <= 1, "an entry of dgc_configs.sparsity", sparsity,
                      "from 0 to 1");
    }
  }
}

/// Fleet has two ways to ask for sharding. The result has only the switch.
Strategy with_sharding_switch(Strategy strategy) {
  int& degree = strategy.sharding_configs.sharding_degree;
  if (const int hybrid = strategy.hybrid_configs.sharding_degree; hybrid > 1) {
    if (strategy.sharding && degree != hybrid && degree != ShardingConfigs().sharding_degree) {
      throw std::invalid_argument(format(
          "sharding_degree is {} in sharding_configs, and {} in hybrid_configs; set only one",
          degree, hybrid));
    }
    strategy.sharding = true;
    degree = hybrid;
  }
  return strategy;
}

void require_usable(const ShardingConfigs& sharding, int ranks) {
  require_setting(sharding.stage >= 1 && sharding.stage <= kFullySharded, "sharding_configs.stage",
                  sharding.stage, "1, 2 or 3");
  require_at_least(1, "sharding_degree", sharding.sharding_degree);
  require_setting(ranks == 1 || ranks % sharding.sharding_degree == 0, "sharding_degree",
                  sharding.sharding_degree, format("a divisor of the {} ranks", ranks));
}

/// Empty if the switch, which is on, has something to do.
std::string_view reason_to_be_inactive(const Switch& own, const Strategy& strategy, int ranks) {
  const GradientMergeConfigs& merge = strategy.gradient_merge_configs;
  if (own.needs_ranks && ranks == 1) {
    return "there is only one worker";
  }
  if (own.name == kMerge.name && merge.k_steps == 1 && merge.avg) {
    return "gradient_merge_configs.k_steps is 1";
  }
  const bool has_one_shard = strategy.sharding_configs.sharding_degree == 1;
  return own.name == kSharding.name && has_one_shard ? "sharding_degree is 1" : "";
}

/// Checks the optimizer for a switch that replaces its update but uses its settings.
void require_replaceable(std::string_view name, const OptimizerAdapter& adapter,
                         const std::vector<ParameterGroup>& groups) {
  const bool wants_adam = name == kLamb.name;
  if (adapter.kind() !=
      (wants_adam ? OptimizerAdapter::Kind::kAdam : OptimizerAdapter::Kind::kSgd)) {
    throw std::invalid_argument(
        format("{} takes its settings from {}, but the optimizer is {}; use that, or turn {} off",
               name, wants_adam ? "Adam or AdamW" : "SGD", adapter.optimizer_name(), name));
  }
  for (const ParameterGroup& group : groups) {
    const std::string unusual =
        name == kLars.name && group.nesterov ? "nesterov" : group.unusual_setting;
    if (!unusual.empty()) {
      throw std::invalid_argument(format("{} has no counterpart to {}'s {}; turn one off", name,
                                         adapter.optimizer_name(), unusual));
    }
    if (name != kDgc.name && group.weight_decay != 0) {
      throw std::invalid_argument(
          format("{0} decays the weights itself, but {1} has weight_decay {2} too; set that "
                 "to 0, and use {0}_configs.{0}_weight_decay",
                 name, adapter.optimizer_name(), group.weight_decay));
    }
  }
}

}  // namespace

c10::ScalarType amp_dtype(const AmpConfigs& configs) {
  return configs.use_pure_bf16 ? at::kBFloat16 : static_cast<c10::ScalarType>(configs.dtype);
}

bool scales_loss(const DistributedStrategy& strategy) {
  const AmpConfigs& configs = strategy.amp_configs;
  return strategy.amp && amp_dtype(configs) == at::kHalf &&
         (configs.use_dynamic_loss_scaling || configs.init_loss_scaling != 1);
}

Composition compose(const DistributedStrategy& requested, int ranks, bool can_offload) {
  const Strategy strategy = with_sharding_switch(requested);
  require_combinable(strategy);
  require_in_range(strategy);
  if (strategy.sharding) {
    require_usable(strategy.sharding_configs, ranks);
  }
  Composition composition{.requested = requested, .strategy = strategy};
  for (const Switch& each : kOutermostFirst) {
    bool& is_on = composition.strategy.*each.flag;
    if (const std::string_view reason = reason_to_be_inactive(each, strategy, ranks);
        is_on && !reason.empty()) {
      is_on = false;
      composition.inactive.emplace(each.name, reason);
    } else if (is_on) {
      composition.applied.emplace_back(each.name);
    }
  }
  bool& offloads = composition.strategy.sharding_configs.optimize_offload;
  if (strategy.sharding && offloads && !can_offload) {
    composition.inactive.emplace("optimize_offload", "the weights are on the host themselves");
  }
  offloads = strategy.sharding && offloads && can_offload;
  return composition;
}

void require_suits_fsdp(const DistributedStrategy& strategy, const OptimizerAdapter& adapter) {
  const auto refuse = [](bool applies, std::string_view setting, std::string_view remedy) {
    if (applies) {
      throw std::invalid_argument(format(
          "{} does not work under FSDP2, which runs sharding's stage 3. {}", setting, remedy));
    }
  };
  const ShardingConfigs& sharding = strategy.sharding_configs;
  const AmpConfigs& amp = strategy.amp_configs;
  for (const Switch& each : {kDgc, kLocal, kAdaptive}) {
    refuse(strategy.*each.flag, each.name, "Turn it off");
  }
  refuse(strategy.fp16_allreduce, kHalfAllReduce.name,
         "Give fully_shard a MixedPrecisionPolicy with a reduce_dtype");
  refuse(sharding.optimize_offload, "optimize_offload", "Give fully_shard a CPUOffloadPolicy");
  refuse(strategy.sharding && sharding.stage != kFullySharded, format("stage {}", sharding.stage),
         "Turn sharding off, or pass a plain model");
  refuse(strategy.amp && (amp.use_pure_fp16 || amp.use_pure_bf16) && adapter.is_fully_sharded(),
         "casting the weights of a model that is sharded already",
         "Give fully_shard a MixedPrecisionPolicy, and turn pure half precision off");
  refuse(strategy.recompute && is_set(strategy.recompute_configs.memory_limit), "memory_limit",
         "Give a memory_budget");
  refuse(strategy.gradient_scale_configs.scale_strategy != "avg", "summing over the ranks",
         "Leave it out, or use stage 2 on a plain model");
  refuse(adapter.kind() == OptimizerAdapter::Kind::kLbfgs, "L-BFGS", "Use another optimizer");
  if (!adapter.is_fully_sharded()) {
    adapter.require_fully_shardable(sharding.sharding_degree, weight_dtype(strategy).has_value());
  }
}

void require_suitable(const Composition& composition, std::optional<double> max_grad_norm,
                      const OptimizerAdapter& adapter, const std::vector<ParameterGroup>& groups) {
  if (max_grad_norm && !(*max_grad_norm > 0)) {
    throw std::invalid_argument(
        format("max_grad_norm is {}; give a positive number, or none", *max_grad_norm));
  }
  const auto refuse_for_lbfgs = [&](std::string_view name) {
    if (adapter.kind() == OptimizerAdapter::Kind::kLbfgs) {
      throw std::invalid_argument(
          format("{} evaluates the loss many times in one step, so {} cannot work with it; use "
                 "another optimizer",
                 adapter.optimizer_name(), name));
    }
  };
  if (max_grad_norm) {
    refuse_for_lbfgs("max_grad_norm");
  }
  for (const std::string& name : composition.applied) {
    if (name == kLars.name || name == kLamb.name || name == kDgc.name) {
      require_replaceable(name, adapter, groups);
    } else if (name != kRecompute.name) {
      refuse_for_lbfgs(name);
    }
  }
}

void require_no_optimizer_switch(const DistributedStrategy& strategy) {
  for (const Switch& each : kOutermostFirst) {
    if (with_sharding_switch(strategy).*each.flag && each.name != kRecompute.name) {
      throw std::invalid_argument(
          format("the strategy has {} on, which only an optimizer can apply. Give the strategy "
                 "to distributed_optimizer, and its result to compile as `optimizer`",
                 each.name));
    }
  }
}

}  // namespace refleet::detail
