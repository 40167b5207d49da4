// Enters, saves and restores a thread's autocast settings, with the user's own lists of ops.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "interop/autocast/cast_lists.h"

namespace refleet::detail {

/// Null if both lists are empty. Throws std::invalid_argument for an unknown or twice-listed op.
std::shared_ptr<const CastLists> make_cast_lists(const std::vector<std::string>& in_half,
                                                 const std::vector<std::string>& in_float);

/// Turns autocast on for this thread while the result lives, as torch.autocast does.
[[nodiscard]] std::shared_ptr<void> enter_autocast(c10::DeviceType device, c10::ScalarType dtype,
                                                   std::shared_ptr<const CastLists> lists);

/// The dtype that autocast uses on the device. Empty if autocast is off.
std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device);

/// This thread's autocast settings, for the CPU and the accelerator.
struct AutocastState {
  struct Setting {
    c10::DeviceType device;
    bool enabled;
    c10::ScalarType dtype;
  };

  static AutocastState current();
  void install() const;

  std::vector<Setting> settings;
  bool caches_casts = false;
  ActiveCastLists lists;
};

}  // namespace refleet::detail
