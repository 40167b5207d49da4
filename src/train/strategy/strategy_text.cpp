#include "train/strategy/strategy_text.h"

#include <array>
#include <map>
#include <ostream>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/files.h"
#include "base/format.h"
#include "base/prototxt.h"
#include "base/text.h"
#include "interop/nearest_name.h"

namespace refleet::detail {
namespace {

using prototxt::Entry;
using prototxt::Error;
using Type = SettingKey::Type;

constexpr std::uint64_t kMostFileBytes = 1U << 20U;
constexpr std::string_view kFormatLine = "# refleet strategy, format ";
constexpr int kStrategyFileFormat = 1;

void write_group(const SettingKey& group, const Setting& settings, const std::string& indent,
                 std::string& text) {
  for (const SettingKey& key : group.keys) {
    const Setting* setting = find_named(settings.parts, key.name);
    if (setting == nullptr || is_default(key, *setting)) {
      continue;
    }
    for (const Setting& item : key.is_list ? std::span(setting->parts) : std::span(setting, 1)) {
      if (key.type == Type::kGroup) {
        text += format("{}{} {{\n", indent, key.name);
        write_group(key, item, indent + "  ", text);
        text += format("{}}}\n", indent);
      } else {
        text += format("{}{}: {}\n", indent, key.name, literal_of(item.value));
      }
    }
  }
}

/// A file with no version line is accepted: it is Paddle's, or was written by hand.
void require_known_format(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  if (!text.starts_with(kFormatLine)) {
    return;
  }
  text.remove_prefix(kFormatLine.size());
  const std::string_view version = text.substr(0, text.find_first_of(" \t\n"));
  if (prototxt::to_int(version) != kStrategyFileFormat) {
    throw Error(1, format("the file has format {}, and this refleet reads format {}. Upgrade "
                          "refleet",
                          prototxt::excerpt(version), kStrategyFileFormat));
  }
}

Error wrong_type(const SettingKey& key, const Entry& entry, const std::string& path) {
  // In the order of SettingKey::Type.
  constexpr std::array kWanted{"true or false",
                               "a whole number that fits 32 bits",
                               "a number",
                               "a string in plain quotes",
                               R"(a budget such as "1.5GiB")",
                               R"("float16" or "bfloat16")",
                               "a word such as COLLECTIVE",
                               "a group in { }",
                               "a group in { }"};
  std::string found = entry.kind == Entry::Kind::kGroup ? "a group" : "a list";
  if (entry.kind == Entry::Kind::kWord || entry.kind == Entry::Kind::kString) {
    found = (entry.kind == Entry::Kind::kWord ? "the bare " : "the string ") +
            prototxt::excerpt(entry.text);
  }
  return {entry.line,
          format("{} takes {}, not {}", path, kWanted.at(static_cast<int>(key.type)), found)};
}

/// Parses the text as a `Checked` now, so that an error can name its line.
template <class Checked>
SettingValue checked_text(const Entry& entry) {
  try {
    [[maybe_unused]] const Checked checked(entry.text);
  } catch (const std::invalid_argument& error) {
    throw Error(entry.line, error.what());
  }
  return entry.text;
}

std::optional<SettingValue> value_in(const Entry& entry, Type type) {
  const bool is_word = entry.kind == Entry::Kind::kWord && is_utf8(entry.text);
  const bool is_string = entry.kind == Entry::Kind::kString;
  if (type == Type::kBudget && (is_word || is_string)) {
    return checked_text<Budget>(entry);
  }
  if (type == Type::kHalfType && (is_word || is_string)) {
    return checked_text<HalfType>(entry);
  }
  if (type == Type::kText && is_string) {
    return entry.text;
  }
  if (!is_word) {
    return std::nullopt;
  }
  switch (type) {
    case Type::kBool:
      return prototxt::to_bool(entry.text);
    case Type::kInt:
      return prototxt::to_int(entry.text);
    case Type::kReal:
      return prototxt::to_real(entry.text);
    case Type::kMode:
      // An enumerator may be given by its number.
      return entry.text == "1" ? "COLLECTIVE" : entry.text;
    default:
      return std::nullopt;
  }
}

Error unknown_key(const SettingKey& group, const Entry& entry) {
  constexpr std::size_t kLongestCompared = 100;
  std::vector<std::string> known;
  std::ranges::transform(group.keys, std::back_inserter(known), &SettingKey::name);
  const std::string meant = nearest_name(entry.name.substr(0, kLongestCompared), known);
  std::string hint = format("Did you mean \"{}\"?", meant);
  if (&group == &strategy_key()) {
    std::string owners;
    for (const SettingKey& key : group.keys) {
      if (find_named(key.keys, entry.name) != nullptr) {
        owners += format("{}{} {{ }}", owners.empty() ? "" : " or ", key.name);
      }
    }
    hint = owners.empty() ? hint : "It belongs in " + owners;
  }
  return {entry.line, format("{} is no key of {}. {}", prototxt::excerpt(entry.name),
                             group.name.empty() ? "a strategy" : group.name, hint)};
}

class SettingsReader {
 public:
  void read_group(const SettingKey& group, const std::vector<Entry>& entries,
                  const std::string& prefix, Setting& settings) {
    for (const Entry& entry : entries) {
      const SettingKey* key = find_named(group.keys, entry.name);
      if (key == nullptr) {
        throw unknown_key(group, entry);
      }
      if (key->type == Type::kUnread) {
        if (entry.kind != Entry::Kind::kGroup && entry.kind != Entry::Kind::kList) {
          throw wrong_type(*key, entry, prefix + entry.name);
        }
        continue;
      }
      Setting* setting = find_named(settings.parts, entry.name);
      read_key(
          *key, entry, prefix + entry.name,
          setting != nullptr ? *setting : settings.parts.emplace_back(Setting{.name = entry.name}));
    }
  }

  /// The line that set `path`. If the file did not set it, the line of its group's switch.
  [[nodiscard]] int line_of(const std::string& path) const {
    auto found = lines_.find(path);
    found = found == lines_.end() ? lines_.find(path.substr(0, path.find("_configs"))) : found;
    return found == lines_.end() ? 1 : found->second;
  }

 private:
  void read_key(const SettingKey& key, const Entry& entry, const std::string& path,
                Setting& setting) {
    const bool is_first = lines_.insert_or_assign(path, entry.line).second;
    if (!key.is_list) {
      read_item(key, entry, path, setting);
      return;
    }
    if (is_first) {
      setting.parts.clear();
    }
    const bool has_brackets = entry.kind == Entry::Kind::kList;
    for (const Entry& item : has_brackets ? std::span(entry.parts) : std::span(&entry, 1)) {
      read_item(key, item, path, setting.parts.emplace_back());
    }
  }

  void read_item(const SettingKey& key, const Entry& entry, const std::string& path,
                 Setting& setting) {
    if (key.type == Type::kGroup && entry.kind == Entry::Kind::kGroup) {
      read_group(key, entry.parts, path + ".", setting);
    } else if (auto value = value_in(entry, key.type)) {
      setting.value = std::move(*value);
    } else {
      throw wrong_type(key, entry, path);
    }
  }

  /// By path: the line on which the key last appeared.
  std::map<std::string, int> lines_;
};

struct TableRow {
  std::string name;
  std::string value;
};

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

/// Each item of a list has a row of its own, so that long lists stay narrow.
void add_rows(const SettingKey& key, const Setting& setting, std::string name,
              std::string_view note, std::vector<TableRow>& rows) {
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

/// Shows each setting that takes effect. Shows any other only if it was changed, with a note.
void add_setting(const SettingKey& key, const Setting& setting, const std::string& name,
                 bool is_off, std::vector<TableRow>& rows) {
  const bool is_used = key.support == SettingKey::Support::kUsed;
  if (is_used && !is_off) {
    add_rows(key, setting, name, "", rows);
  } else if (!is_default(key, setting)) {
    add_rows(key, setting, name, is_off ? "  (switched off)" : "  (ignored)", rows);
  }
}

std::vector<TableRow> rows_of(const Setting& settings) {
  std::vector<TableRow> rows;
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

std::string literal_of(const SettingValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) {
    return prototxt::string_literal(*text);
  }
  // For a double, these are the fewest digits that read back as the same number.
  return std::visit([](const auto& held) { return format("{}", held); }, value);
}

std::string to_prototxt(const Setting& settings) {
  std::string text = format("{}{}\n", kFormatLine, kStrategyFileFormat);
  write_group(strategy_key(), settings, "", text);
  return text;
}

std::string to_prototxt(const DistributedStrategy& strategy) {
  return to_prototxt(settings_of(strategy));
}

void save_settings(const Setting& settings, const std::filesystem::path& path) {
  // Paddle's default is true, which asks for asynchronous training.
  const std::string text = to_prototxt(settings) + "a_sync: false\n";
  if (text.size() > kMostFileBytes) {
    throw std::invalid_argument(
        format("cannot write '{}': it would be larger than the limit of {} MiB. Shorten the "
               "strategy's lists",
               path.string(), kMostFileBytes >> 20U));
  }
  replace_whole_file(path, text);
}

Setting load_settings(Setting settings, const std::filesystem::path& path) {
  const std::string text = plain_text(read_whole_file(path, kMostFileBytes));
  try {
    require_known_format(text);
    SettingsReader reader;
    reader.read_group(strategy_key(), prototxt::parse(text), "", settings);
    if (const auto refused = find_refused(settings)) {
      throw Error(reader.line_of(refused->path), refused->reason);
    }
  } catch (const Error& error) {
    throw std::invalid_argument(
        format("cannot use '{}': line {}: {}", path.string(), error.line, error.what()));
  }
  return settings;
}

std::string to_table(const Setting& settings) {
  const std::vector<TableRow> rows = rows_of(settings);
  std::size_t width = 0;
  for (const TableRow& row : rows) {
    width = std::max(width, row.name.size());
  }
  std::string text = format("{0:{1}}  Value\n{2:-<{1}}  -----", "DistributedStrategy", width, "");
  for (const TableRow& row : rows) {
    text += format("\n{:{}}  {}", row.name, width, row.value);
  }
  return text;
}

}  // namespace refleet::detail

namespace refleet {

void DistributedStrategy::save_to_prototxt(const std::filesystem::path& path) const {
  detail::save_settings(detail::settings_of(*this), path);
}

void DistributedStrategy::load_from_prototxt(const std::filesystem::path& path) {
  *this = detail::strategy_from(detail::load_settings(detail::settings_of(*this), path));
}

std::ostream& operator<<(std::ostream& out, const DistributedStrategy& strategy) {
  return out << detail::to_table(detail::settings_of(strategy));
}

}  // namespace refleet
