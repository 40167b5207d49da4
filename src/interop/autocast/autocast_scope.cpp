#include "interop/autocast/autocast_scope.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>

#include <stdexcept>
#include <utility>

#include "base/format.h"

namespace refleet::detail {

std::shared_ptr<const CastLists> make_cast_lists(const std::vector<std::string>& in_half,
                                                 const std::vector<std::string>& in_float) {
  if (in_half.empty() && in_float.empty()) {
    return nullptr;
  }
  auto lists = std::make_shared<const CastLists>(in_half, in_float);
  claim_cast_key();
  return lists;
}

std::shared_ptr<void> enter_autocast(c10::DeviceType device, c10::ScalarType dtype,
                                     std::shared_ptr<const CastLists> lists) {
  if (!at::autocast::is_autocast_available(device)) {
    throw std::invalid_argument(
        format("torch has no autocast for the device '{}'; move the model, or turn amp off",
               c10::DeviceTypeName(device, /*lower_case=*/true)));
  }
  if (dtype != at::kHalf && dtype != at::kBFloat16) {
    throw std::invalid_argument(
        format("autocast needs float16 or bfloat16, not {}", c10::toString(dtype)));
  }
  auto restore = [device, was_enabled = at::autocast::is_autocast_enabled(device),
                  outer_dtype = at::autocast::get_autocast_dtype(device),
                  outer_lists = ActiveCastLists::current()](void* /*nothing*/) {
    outer_lists.install();
    if (at::autocast::decrement_nesting() == 0) {
      at::autocast::clear_cache();
    }
    at::autocast::set_autocast_enabled(device, was_enabled);
    at::autocast::set_autocast_dtype(device, outer_dtype);
  };
  at::autocast::set_autocast_enabled(device, true);
  at::autocast::set_autocast_dtype(device, dtype);
  at::autocast::increment_nesting();
  ActiveCastLists{.lists = std::move(lists)}.install();
  return {nullptr, std::move(restore)};
}

std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device) {
  if (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  return std::nullopt;
}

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
