// A strategy as text: files in Paddle Fleet's prototxt format, and a table for people to read.
#pragma once

#include <refleet/strategy.h>

#include <filesystem>
#include <string>

#include "train/strategy/strategy_keys.h"

namespace refleet::detail {

/// A line with the format's version, then each setting that differs from its default. Equal
/// strategies give equal text.
std::string to_prototxt(const DistributedStrategy& strategy);
std::string to_prototxt(const Setting& settings);

void save_settings(const Setting& settings, const std::filesystem::path& path);

/// Returns `settings`, overridden by those in the file. Throws std::invalid_argument.
Setting load_settings(Setting settings, const std::filesystem::path& path);

/// The value as it is written in a file.
std::string literal_of(const SettingValue& value);

std::string to_table(const Setting& settings);

}  // namespace refleet::detail
