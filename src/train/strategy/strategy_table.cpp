// Prints a strategy for people.
#include <ostream>
#include <utility>

#include "base/format.h"
#include "train/strategy/strategy_text.h"

namespace refleet::detail {
namespace {

struct Row {
  std::string name;
  std::string value;
};

std::string item_text(const SettingKey& key, const Setting& item);

/// Each item of a list has a row of its own, so that long lists stay narrow.
void add_rows(const SettingKey& key, const Setting& setting, std::string name,
              std::string_view note, std::vector<Row>& rows) {
  const auto add = [&](const std::string& value) {
    rows.push_back({.name = std::exchange(name, ""), .value = format("{}{}", value, note)});
  };
  if (!key.is_list) {
    add(item_text(key, setting));
  } else if (setting.parts.empty()) {
    add("[]");
  }
  for (const Setting& item : setting.parts) {
    add(item_text(key, item));
  }
}

std::string item_text(const SettingKey& key, const Setting& item) {
  if (key.type != SettingKey::Type::kGroup) {
    return literal_of(item.value);
  }
  std::string text = "{";
  for (const Setting& part : item.parts) {
    for (const Setting& value : part.parts) {
      text += format(" {}: {}", part.name, literal_of(value.value));
    }
    if (!find_named(key.keys, part.name)->is_list) {
      text += format(" {}: {}", part.name, literal_of(part.value));
    }
  }
  return text + " }";
}

/// What is in force always shows. The rest shows if it was changed, with why it has no effect.
void add_setting(const SettingKey& key, const Setting& setting, const std::string& name,
                 bool is_off, std::vector<Row>& rows) {
  const bool is_used = key.support == SettingKey::Support::kUsed;
  if (is_used && !is_off) {
    add_rows(key, setting, name, "", rows);
  } else if (!is_default(key, setting)) {
    add_rows(key, setting, name, is_off ? "  (switched off)" : "  (ignored)", rows);
  }
}

std::vector<Row> rows_of(const Setting& settings) {
  std::vector<Row> rows;
  for (const Setting& setting : settings.parts) {
    const SettingKey& key = *find_named(strategy_key().keys, setting.name);
    if (key.type != SettingKey::Type::kGroup) {
      add_setting(key, setting, key.name, false, rows);
    }
    for (const Setting& part : setting.parts) {
      add_setting(*find_named(key.keys, part.name), part, key.name + "." + part.name,
                  is_switched_off(key.name, settings), rows);
    }
  }
  return rows;
}

}  // namespace

std::string to_table(const Setting& settings) {
  const std::vector<Row> rows = rows_of(settings);
  std::size_t width = 0;
  for (const Row& row : rows) {
    width = std::max(width, row.name.size());
  }
  std::string text = format("{0:{1}}  Value\n{2:-<{1}}  -----", "DistributedStrategy", width, "");
  for (const Row& row : rows) {
    text += format("\n{:{}}  {}", row.name, width, row.value);
  }
  return text;
}

}  // namespace refleet::detail

namespace refleet {

std::ostream& operator<<(std::ostream& out, const DistributedStrategy& strategy) {
  return out << detail::to_table(detail::settings_of(strategy));
}

}  // namespace refleet
