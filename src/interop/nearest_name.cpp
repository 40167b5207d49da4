#include "interop/nearest_name.h"

#include <algorithm>
#include <numeric>

namespace refleet::detail {
namespace {

/// The rest of a longer name is ignored, so that a refusal stays quick.
constexpr std::size_t kMostComparedLetters = 256;

std::size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<std::size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : left) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t swapped = diagonal + (letter == right[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({swapped, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string nearest_name(std::string_view name, const std::vector<std::string>& known) {
  name = name.substr(0, kMostComparedLetters);
  const auto nearest = std::ranges::min_element(
      known, {}, [&](const std::string& other) { return edit_distance(name, other); });
  return nearest == known.end() ? std::string() : *nearest;
}

}  // namespace refleet::detail
