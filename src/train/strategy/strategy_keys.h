// A strategy as plain data: the keys that exist, and trees of their values. Files, the table and
// Python all work on these.
#pragma once

#include <refleet/strategy.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace refleet::detail {

using SettingValue = std::variant<bool, int, double, std::string>;

struct SettingKey {
  /// Budgets, half types and modes are held as text. What a kUnread group holds is skipped.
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
  /// A list starts empty.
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

/// The group that holds all others: our keys, then those that only Paddle has.
const SettingKey& strategy_key();

bool is_default(const SettingKey& key, const Setting& setting);

/// For a group such as "amp_configs", whether "amp" is off. False for a group that has no switch.
bool is_switched_off(std::string_view group, const Setting& settings);

Setting settings_of(const DistributedStrategy& strategy);

/// Throws std::invalid_argument for a refused setting, and for a bad budget or half type.
DistributedStrategy strategy_from(const Setting& settings);

}  // namespace refleet::detail
