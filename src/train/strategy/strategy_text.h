// A strategy as text: Fleet's prototxt, and a table for people.
#pragma once

#include <refleet/strategy.h>

#include <filesystem>
#include <string>

#include "train/strategy/strategy_keys.h"

namespace refleet::detail {

/// The format's line, then each setting that differs from its default, one to a line. Equal
/// strategies give equal text.
std::string to_prototxt(const DistributedStrategy& strategy);
std::string to_prototxt(const Setting& settings);

void save_settings(const Setting& settings, const std::filesystem::path& path);

/// `settings`, with the file's in their place. Throws std::invalid_argument.
Setting load_settings(Setting settings, const std::filesystem::path& path);

/// As a file spells it.
std::string literal_of(const SettingValue& value);

std::string to_table(const Setting& settings);

}  // namespace refleet::detail
