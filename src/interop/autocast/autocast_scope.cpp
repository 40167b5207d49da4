#include "interop/autocast/autocast_scope.h"

#include <ATen/autocast_mode.h>

#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/autocast/cast_interception.h"
#include "interop/autocast/cast_lists.h"

namespace refleet::detail {
namespace {

class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, c10::ScalarType dtype,
                std::shared_ptr<const CastLists> lists)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        outer_dtype_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, dtype);
    at::autocast::increment_nesting();
    ActiveCastLists{.lists = std::move(lists)}.install();
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;

  ~AutocastScope() {
    outer_lists_.install();
    if (at::autocast::decrement_nesting() == 0) {
      at::autocast::clear_cache();
    }
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, outer_dtype_);
  }

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType outer_dtype_;
  ActiveCastLists outer_lists_ = ActiveCastLists::current();
};

}  // namespace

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
  return std::make_shared<AutocastScope>(device, dtype, std::move(lists));
}

}  // namespace refleet::detail
