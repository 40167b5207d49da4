#include "interop/nearest_name.h"

#include <torch/csrc/jit/frontend/edit_distance.h>

#include <algorithm>

namespace refleet::detail {

std::string nearest_name(std::string_view name, const std::vector<std::string>& known) {
  // The rest of a longer name is ignored, so that reporting the error stays quick.
  constexpr std::size_t kMaxComparedLetters = 256;
  const std::string typed(name.substr(0, kMaxComparedLetters));
  const auto nearest = std::ranges::min_element(known, {}, [&](const std::string& other) {
    // A limit of 0 means no limit.
    return torch::jit::ComputeEditDistance(typed.c_str(), other.c_str(), /*maxEditDistance=*/0);
  });
  return nearest == known.end() ? std::string() : *nearest;
}

}  // namespace refleet::detail
