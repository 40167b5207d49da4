// The keys of Paddle Fleet's strategy that refleet does not implement. Listing them lets us read
// Paddle's files: a key that only tunes speed is ignored, and one that changes training is refused.
#include <array>
#include <initializer_list>
#include <map>

#include "base/format.h"
#include "train/strategy/strategy_keys.h"

namespace refleet::detail {
namespace {

using Type = SettingKey::Type;
using Support = SettingKey::Support;
using Keys = std::vector<SettingKey>;
using Names = std::initializer_list<const char*>;

/// Adds keys that share a default, and so a type.
void add(Keys& keys, Names names, const SettingValue& initial,
         Support support = Support::kIgnored) {
  constexpr std::array kTypes{Type::kBool, Type::kInt, Type::kReal, Type::kText};
  for (const char* name : names) {
    keys.push_back(
        {.name = name, .type = kTypes[initial.index()], .initial = initial, .support = support});
  }
}

void add_list(Keys& keys, const char* name, Type type, Support support = Support::kIgnored) {
  keys.push_back({.name = name, .type = type, .is_list = true, .support = support});
}

void add_unread(Keys& keys, Names names) {
  for (const char* name : names) {
    keys.push_back({.name = name, .type = Type::kUnread, .support = Support::kIgnored});
  }
}

Keys& add_group(Keys& keys, const char* name) {
  return keys.emplace_back(SettingKey{.name = name, .support = Support::kIgnored}).keys;
}

void extend_our_groups(Keys& top) {
  Keys& amp = find_named(top, "amp_configs")->keys;
  add(amp, {"use_fp16_guard"}, true);
  add(amp, {"use_optimizer_fp16"}, false, Support::kRefused);
  add_list(amp, "custom_black_varnames", Type::kText, Support::kRefused);

  Keys& recompute = find_named(top, "recompute_configs")->keys;
  add_list(recompute, "checkpoint_shape", Type::kInt);
  add(recompute, {"enable_tuning"}, false, Support::kRefused);

  add(find_named(top, "gradient_scale_configs")->keys, {"scale_gradient"}, false);
}

void add_top_level_keys(Keys& top) {
  add(top,
      {"pipeline", "elastic", "auto", "a_sync", "sync_batch_norm", "tensor_parallel", "asp",
       "semi_auto", "auto_search", "heter_ccl_mode", "is_fl_ps_mode", "with_coordinator", "qat",
       "adam_d2sum"},
      false, Support::kRefused);
  top.push_back(
      {.name = "mode", .type = Type::kMode, .initial = "COLLECTIVE", .support = Support::kRefused});

  // These tune Paddle's executor.
  add(top, {"sync_nccl_allreduce", "split_data"}, true);
  add(top,
      {"use_hierarchical_allreduce", "cudnn_exhaustive_search",
       "cudnn_batchnorm_spatial_persistent", "find_unused_parameters", "calc_comm_same_stream",
       "fuse_grad_merge"},
      false);
  add(top, {"nccl_comm_num", "hierarchical_allreduce_inter_nranks"}, 1);
  add(top, {"fuse_grad_size_in_num"}, 8);
  add(top, {"fuse_grad_size_in_TFLOPS"}, 50.0);
  add(top, {"conv_workspace_size_limit"}, 512);
  add_unread(top, {"build_strategy", "execution_strategy"});
}

/// The groups for model parallelism, parameter servers and quantization.
void add_paddle_groups(Keys& top) {
  Keys& sharding = find_named(top, "sharding_configs")->keys;
  add(sharding, {"sharding_segment_strategy"}, "segment_broadcast_MB");
  add(sharding, {"segment_broadcast_MB"}, 32.0);
  add_list(sharding, "segment_anchors", Type::kText);
  add(sharding, {"dp_degree"}, 1);
  add(sharding, {"mp_degree", "pp_degree", "gradient_merge_acc_step"}, 1, Support::kRefused);
  add(sharding,
      {"hybrid_dp", "pp_allreduce_in_optimize", "optimize_cast", "_dp_as_optimizer_sharding",
       "enable_tuning", "use_calc_stream"},
      false);

  Keys& pipeline = add_group(top, "pipeline_configs");
  add(pipeline, {"micro_batch_size", "accumulate_steps"}, 1);
  add(pipeline, {"schedule_mode"}, "1F1B");
  add(pipeline, {"p2p_cache_shape", "enable_partial_send_recv"}, true);

  Keys& tensor_parallel = add_group(top, "tensor_parallel_configs");
  add(tensor_parallel, {"tensor_parallel_degree"}, 1);
  add(tensor_parallel, {"tensor_init_seed"}, -1);

  Keys& hybrid = find_named(top, "hybrid_configs")->keys;
  add(hybrid, {"dp_degree"}, -1);
  add(hybrid,
      {"mp_degree", "pp_degree", "sep_degree", "ep_degree", "moe_sharding_degree", "cp_degree",
       "cp_sharding_degree"},
      1, Support::kRefused);
  add(hybrid, {"enable_optimizer_timer", "split_norm_comm"}, false);
  add_unread(hybrid, {"order", "mp_configs", "pp_configs", "sharding_configs", "dp_configs",
                      "sep_configs", "dp_sep_configs", "pp_tp_configs", "ep_configs",
                      "moe_sharding_configs", "default_comm_group_configs", "cp_configs",
                      "cp_sharding_configs", "dp_cp_configs", "cp_mp_configs"});

  Keys& a_sync = add_group(top, "a_sync_configs");
  add(a_sync, {"k_steps"}, -1);
  add(a_sync,
      {"max_merge_var_num", "min_send_grad_num_before_recv", "thread_pool_size", "send_wait_times"},
      1);
  add(a_sync, {"send_queue_size"}, 16);
  add(a_sync, {"independent_recv_thread", "runtime_split_send_recv"}, false);
  add(a_sync, {"launch_barrier"}, true);
  add(a_sync, {"heter_worker_device_guard"}, "cpu");
  add(a_sync, {"lr_decay_steps"}, 10);
  add(a_sync, {"use_ps_gpu", "use_gpu_graph"}, 0);
  add_unread(top, {"trainer_desc_configs", "downpour_table_param", "fs_client_param"});

  Keys& qat = add_group(top, "qat_configs");
  add(qat, {"channel_wise_abs_max"}, true);
  add(qat, {"weight_bits", "activation_bits"}, 8);
  add_list(qat, "not_quant_pattern", Type::kText);
  add(qat, {"algo"}, "");
}

/// What to do instead, if this key is refused and the setting asks for it.
std::optional<std::string_view> remedy_for(const SettingKey& key, const Setting& setting) {
  if (key.support != Support::kRefused || is_default(key, setting)) {
    return std::nullopt;
  }
  if (key.is_list) {
    return "Empty it, and name ops in custom_black_list instead";
  }
  if (key.type == Type::kInt && std::get<int>(setting.value) <= 1) {
    return std::nullopt;
  }
  static const std::map<std::string_view, std::string_view> kRemedies{
      {"pipeline", "Use torch.distributed.pipelining"},
      {"pp_degree", "Set it to 1, or use torch.distributed.pipelining"},
      {"tensor_parallel", "Use torch.distributed.tensor.parallel"},
      {"mp_degree", "Set it to 1, or use torch.distributed.tensor.parallel"},
      {"a_sync", "Use torch.distributed.rpc for parameter servers"},
      {"sync_batch_norm", "Use torch.nn.SyncBatchNorm"},
      {"gradient_merge_acc_step", "Set it to 1, and use gradient_merge"}};
  if (const auto remedy = kRemedies.find(key.name); remedy != kRemedies.end()) {
    return remedy->second;
  }
  if (key.type == Type::kInt) {
    return "Set it to 1: only dp_degree and sharding_degree may be larger";
  }
  return key.type == Type::kMode ? "Only COLLECTIVE is supported" : "Switch it off";
}

}  // namespace

SettingKey with_paddle_keys(SettingKey ours) {
  extend_our_groups(ours.keys);
  add_top_level_keys(ours.keys);
  add_paddle_groups(ours.keys);
  return ours;
}

std::optional<RefusedSetting> find_refused(const Setting& settings) {
  const auto refusal = [](const std::string& path, std::string_view remedy) {
    return RefusedSetting{.path = path,
                          .reason = format("refleet does not implement what Fleet's {} asks "
                                           "for. {}",
                                           path, remedy)};
  };
  for (const Setting& setting : settings.parts) {
    const SettingKey& key = *find_named(strategy_key().keys, setting.name);
    if (const auto remedy = remedy_for(key, setting)) {
      return refusal(key.name, *remedy);
    }
    if (is_switched_off(key.name, settings)) {
      continue;
    }
    for (const Setting& part : setting.parts) {
      if (const auto remedy = remedy_for(*find_named(key.keys, part.name), part)) {
        return refusal(key.name + "." + part.name, *remedy);
      }
    }
  }
  return std::nullopt;
}

}  // namespace refleet::detail
