// Autocast, with the user's own lists of ops.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <memory>
#include <string>
#include <vector>

namespace refleet::detail {

class CastLists;

/// Null if both are empty. Throws std::invalid_argument for a name that is no op, or is in both.
std::shared_ptr<const CastLists> make_cast_lists(const std::vector<std::string>& in_half,
                                                 const std::vector<std::string>& in_float);

/// Turns autocast on for this thread until the result is dropped, as torch.autocast does.
[[nodiscard]] std::shared_ptr<void> enter_autocast(c10::DeviceType device, c10::ScalarType dtype,
                                                   std::shared_ptr<const CastLists> lists);

}  // namespace refleet::detail
