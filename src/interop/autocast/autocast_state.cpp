#include "interop/autocast/autocast_state.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>

namespace refleet::detail {

AutocastState AutocastState::current() {
  static const c10::DeviceType accelerator = at::getAccelerator().value_or(c10::kCPU);
  AutocastState state{.caches_casts = at::autocast::is_autocast_cache_enabled(),
                      .lists = ActiveCastLists::current()};
  for (const c10::DeviceType device : {c10::kCPU, accelerator}) {
    if (at::autocast::is_autocast_available(device)) {
      state.settings.push_back({.device = device,
                                .enabled = at::autocast::is_autocast_enabled(device),
                                .dtype = at::autocast::get_autocast_dtype(device)});
    }
  }
  return state;
}

void AutocastState::install() const {
  for (const Setting& setting : settings) {
    at::autocast::set_autocast_enabled(setting.device, setting.enabled);
    at::autocast::set_autocast_dtype(setting.device, setting.dtype);
  }
  at::autocast::set_autocast_cache_enabled(caches_casts);
  lists.install();
}

}  // namespace refleet::detail
