// A strategy as plain data: a tree of the keys that exist (SettingKey), and a tree of their values
// (Setting). Strategy files, the printed table and the Python class all work on these.
#pragma once

#include <refleet/strategy.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace refleet::detail {

using SettingValue = std::variant<bool, int, double, std::string>;

struct SettingKey {
  /// Budgets, half types and modes are held as text. A kUnread group's contents are skipped.
  enum class Type : std::uint8_t {
    kBool,
    kInt,
    kReal,
    kText,
    kBudget,
    kHalfType,
    kMode,
    kGroup,
    kUnread
  };
  enum class Support : std::uint8_t { kUsed, kIgnored, kRefused };

  std::string name{};
  Type type = Type::kGroup;
  /// A list's default is empty.
  bool is_list = false;
  SettingValue initial{};
  std::vector<SettingKey> keys{};
  Support support = Support::kUsed;
};

/// One value, or a group or list of `parts`. A group may leave out keys, which have their defaults.
struct Setting {
  std::string name{};
  SettingValue value{};
  std::vector<Setting> parts{};
};

/// The key or setting of this name, or null.
template <class Items>
auto* find_named(Items& items, std::string_view name) {
  const auto found = std::ranges::find_if(items, [&](auto& item) { return item.name == name; });
  return found == items.end() ? nullptr : &*found;
}

/// The root group: our keys, then those that only Paddle has.
const SettingKey& strategy_key();

bool is_default(const SettingKey& key, const Setting& setting);

/// For a group such as "amp_configs", whether "amp" is off. False for a group that has no switch.
bool is_switched_off(std::string_view group, const Setting& settings);

/// Adds the keys of Paddle's strategy that ours lacks. Each of them is ignored or refused.
SettingKey with_paddle_keys(SettingKey ours);

struct RefusedSetting {
  /// As in "hybrid_configs.mp_degree".
  std::string path;
  std::string reason;
};

/// The first setting that asks for something that we do not implement.
std::optional<RefusedSetting> find_refused(const Setting& settings);

Setting settings_of(const DistributedStrategy& strategy);

/// Throws std::invalid_argument for a refused setting, and for a bad budget or half type.
DistributedStrategy strategy_from(const Setting& settings);

}  // namespace refleet::detail
