#include "train/strategy/strategy_keys.h"

#include <stdexcept>
#include <tuple>

#include "base/format.h"
#include "base/prototxt.h"

namespace refleet {

HalfType::HalfType(c10::ScalarType type) : type_(type) {
  if (type != c10::kHalf && type != c10::kBFloat16) {
    throw std::invalid_argument(
        format("amp's dtype must be float16 or bfloat16, not {}", c10::toString(type)));
  }
}

HalfType::HalfType(std::string_view name) : type_(name == "float16" ? c10::kHalf : c10::kBFloat16) {
  if (name != "float16" && name != "bfloat16") {
    throw std::invalid_argument(format(R"(amp's dtype must be "float16" or "bfloat16", not {})",
                                       detail::prototxt::excerpt(name)));
  }
}

}  // namespace refleet

namespace refleet::detail {
namespace {

using Type = SettingKey::Type;

template <class Owner, class Member>
struct Field {
  const char* name;
  Member Owner::* member;
};

// Spells each name once, so that a key cannot be paired with another's member.
#define FIELD(name)                     \
  Field<Owner, decltype(Owner::name)> { \
    #name, &Owner::name                 \
  }

/// The field table. A member that is listed here is read, written, printed and known to Python.
template <class Owner>
constexpr auto fields() {
  if constexpr (std::same_as<Owner, AmpConfigs>) {
    return std::tuple(FIELD(init_loss_scaling), FIELD(incr_every_n_steps),
                      FIELD(decr_every_n_nan_or_inf), FIELD(incr_ratio), FIELD(decr_ratio),
                      FIELD(use_dynamic_loss_scaling), FIELD(custom_white_list),
                      FIELD(custom_black_list), FIELD(use_pure_fp16), FIELD(use_pure_bf16),
                      FIELD(dtype));
  } else if constexpr (std::same_as<Owner, RefinedOpsPattern>) {
    return std::tuple(FIELD(main_ops), FIELD(num), FIELD(pre_ops), FIELD(suf_ops));
  } else if constexpr (std::same_as<Owner, RecomputeConfigs>) {
    return std::tuple(FIELD(checkpoints), FIELD(no_recompute_segments), FIELD(refined_ops_patterns),
                      FIELD(enable_offload), FIELD(memory_budget), FIELD(exact),
                      FIELD(memory_limit), FIELD(host_memory_limit));
  } else if constexpr (std::same_as<Owner, GradientMergeConfigs>) {
    return std::tuple(FIELD(k_steps), FIELD(avg));
  } else if constexpr (std::same_as<Owner, GradientScaleConfigs>) {
    return std::tuple(FIELD(scale_strategy));
  } else if constexpr (std::same_as<Owner, LarsConfigs>) {
    return std::tuple(FIELD(lars_coeff), FIELD(lars_weight_decay), FIELD(epsilon),
                      FIELD(exclude_from_weight_decay));
  } else if constexpr (std::same_as<Owner, LambConfigs>) {
    return std::tuple(FIELD(lamb_weight_decay), FIELD(exclude_from_weight_decay));
  } else if constexpr (std::same_as<Owner, DgcConfigs>) {
    return std::tuple(FIELD(rampup_begin_step), FIELD(rampup_step), FIELD(sparsity));
  } else if constexpr (std::same_as<Owner, LocalSgdConfigs>) {
    return std::tuple(FIELD(k_steps), FIELD(begin_step));
  } else if constexpr (std::same_as<Owner, AdaptiveLocalSgdConfigs>) {
    return std::tuple(FIELD(init_k_steps), FIELD(begin_step));
  } else if constexpr (std::same_as<Owner, ShardingConfigs>) {
    return std::tuple(FIELD(sharding_degree), FIELD(stage), FIELD(optimize_offload));
  } else if constexpr (std::same_as<Owner, HybridConfigs>) {
    return std::tuple(FIELD(sharding_degree));
  } else {
    return std::tuple(
        FIELD(amp), FIELD(amp_configs), FIELD(recompute), FIELD(recompute_configs),
        FIELD(gradient_merge), FIELD(gradient_merge_configs), FIELD(lars), FIELD(lars_configs),
        FIELD(lamb), FIELD(lamb_configs), FIELD(dgc), FIELD(dgc_configs), FIELD(localsgd),
        FIELD(localsgd_configs), FIELD(adaptive_localsgd), FIELD(adaptive_localsgd_configs),
        FIELD(fp16_allreduce), FIELD(without_graph_optimization), FIELD(fuse_all_reduce_ops),
        FIELD(fuse_grad_size_in_MB), FIELD(last_comm_group_size_MB), FIELD(gradient_scale_configs),
        FIELD(sharding), FIELD(sharding_configs), FIELD(hybrid_configs));
  }
}

#undef FIELD

template <class Owner, class Visit>
void for_each_field(Owner& owner, const Visit& visit) {
  std::apply([&](auto... field) { (visit(field.name, owner.*field.member), ...); },
             fields<std::remove_const_t<Owner>>());
}

template <class T>
concept Group = std::is_aggregate_v<T>;

template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;

template <class T>
constexpr Type kTypeOf = std::same_as<T, bool>          ? Type::kBool
                         : std::same_as<T, int>         ? Type::kInt
                         : std::same_as<T, double>      ? Type::kReal
                         : std::same_as<T, std::string> ? Type::kText
                         : std::same_as<T, Budget>      ? Type::kBudget
                         : std::same_as<T, HalfType>    ? Type::kHalfType
                                                        : Type::kGroup;

/// In the largest unit that loses nothing.
std::string exact_size(std::int64_t bytes) {
  std::string_view unit;
  for (const char* larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (bytes % 1024 == 0) {
      bytes /= 1024;
      unit = larger;
    }
  }
  return format("{}{}", bytes, unit);
}

SettingValue value_of(const Budget& budget) {
  const BudgetRule& rule = rule_of(budget);
  switch (rule.kind) {
    case BudgetRule::Kind::kBytes:
      return exact_size(rule.bytes);
    case BudgetRule::Kind::kPercent:
      return format("{}%", rule.percent);
    case BudgetRule::Kind::kAuto:
      return "auto";
    case BudgetRule::Kind::kSmallest:
      return "min";
    case BudgetRule::Kind::kNone:
      break;
  }
  return "none";
}

SettingValue value_of(const HalfType& type) {
  return c10::ScalarType(type) == c10::kHalf ? "float16" : "bfloat16";
}

template <class T>
SettingValue value_of(const T& value) {
  return value;
}

template <class T>
SettingKey key_of(const char* name, const T& initial) {
  SettingKey key{.name = name, .type = kTypeOf<T>};
  if constexpr (List<T>) {
    key = key_of(name, typename T::value_type());
    key.is_list = true;
  } else if constexpr (Group<T>) {
    for_each_field(initial, [&](const char* field, const auto& member) {
      key.keys.push_back(key_of(field, member));
    });
  } else {
    key.initial = value_of(initial);
  }
  return key;
}

template <class T>
Setting setting_of(const char* name, const T& source) {
  Setting setting{.name = name};
  if constexpr (List<T>) {
    for (const auto& item : source) {
      setting.parts.push_back(setting_of("", item));
    }
  } else if constexpr (Group<T>) {
    for_each_field(source, [&](const char* field, const auto& member) {
      setting.parts.push_back(setting_of(field, member));
    });
  } else {
    setting.value = value_of(source);
  }
  return setting;
}

template <class T>
void fill(T& target, const Setting& setting) {
  if constexpr (List<T>) {
    for (const Setting& item : setting.parts) {
      fill(target.emplace_back(), item);
    }
  } else if constexpr (Group<T>) {
    for_each_field(target, [&](const char* field, auto& member) {
      if (const Setting* part = find_named(setting.parts, field)) {
        fill(member, *part);
      }
    });
  } else if constexpr (std::is_arithmetic_v<T>) {
    target = std::get<T>(setting.value);
  } else {
    target = std::get<std::string>(setting.value);
  }
}

}  // namespace

const SettingKey& strategy_key() {
  static const SettingKey key = with_paddle_keys(key_of("", DistributedStrategy()));
  return key;
}

bool is_default(const SettingKey& key, const Setting& setting) {
  if (key.is_list) {
    return setting.parts.empty();
  }
  if (key.type != Type::kGroup) {
    return setting.value == key.initial;
  }
  return std::ranges::all_of(setting.parts, [&](const Setting& part) {
    return is_default(*find_named(key.keys, part.name), part);
  });
}

bool is_switched_off(std::string_view group, const Setting& settings) {
  const std::string_view name = group.substr(0, group.rfind("_configs"));
  const SettingKey* key = find_named(strategy_key().keys, name);
  const Setting* setting = find_named(settings.parts, name);
  return name != group && key != nullptr && (setting == nullptr || is_default(*key, *setting));
}

Setting settings_of(const DistributedStrategy& strategy) {
  return setting_of("", strategy);
}

DistributedStrategy strategy_from(const Setting& settings) {
  if (const auto refused = find_refused(settings)) {
    throw std::invalid_argument(refused->reason);
  }
  DistributedStrategy strategy;
  fill(strategy, settings);
  return strategy;
}

}  // namespace refleet::detail
