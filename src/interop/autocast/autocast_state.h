#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <vector>

#include "interop/autocast/cast_interception.h"

namespace refleet::detail {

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
