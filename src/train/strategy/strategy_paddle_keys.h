// The keys of Paddle's strategy that have no member in ours. Each is ignored or refused.
#pragma once

#include <optional>
#include <string>

#include "train/strategy/strategy_keys.h"

namespace refleet::detail {

SettingKey with_paddle_keys(SettingKey ours);

struct RefusedSetting {
  /// As in "hybrid_configs.mp_degree".
  std::string path;
  std::string reason;
};

/// The first setting that asks for something that we do not implement.
std::optional<RefusedSetting> find_refused(const Setting& settings);

}  // namespace refleet::detail
