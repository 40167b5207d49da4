#include "train/update/decay_exclusions.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <string_view>

#include "base/format.h"

namespace refleet::detail {
namespace {

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// "BatchNorm2d" gives "batch_norm2d", and "RMSNorm" gives "rms_norm".
std::string snake_case(std::string_view name) {
  const auto is_lower = [&](std::size_t at) {
    return at < name.size() && std::islower(static_cast<unsigned char>(name[at])) != 0;
  };
  std::string result;
  for (std::size_t at = 0; at < name.size(); ++at) {
    const auto letter = static_cast<unsigned char>(name[at]);
    if (at > 0 && std::isupper(letter) != 0 && (is_lower(at - 1) || is_lower(at + 1))) {
      result += '_';
    }
    result += static_cast<char>(std::tolower(letter));
  }
  return result;
}

/// Paddle numbers the layers of each class, and within a layer its weights and its biases.
std::vector<std::string> paddle_names(const std::vector<NamedTensor>& parameters) {
  std::map<std::string, int> counts;
  std::map<std::string, std::string> layers_by_path;
  std::vector<std::string> names;
  for (const NamedTensor& parameter : parameters) {
    const std::size_t start = parameter.name.rfind('.') + 1;
    const auto [layer, is_new] = layers_by_path.try_emplace(parameter.name.substr(0, start));
    if (is_new) {
      const std::string kind = snake_case(parameter.module_class);
      layer->second = format("{}_{}", kind, counts[kind]++);
    }
    const std::string own = parameter.name.substr(start);
    const std::string stem = layer->second + (own == "b" || has_part(own, "bias") ? ".b" : ".w");
    names.push_back(format("{}_{}", stem, counts[stem]++));
  }
  return names;
}

/// Whether the entry ends as Paddle's names do: in ".b" or ".w", and perhaps "_" and a number.
bool has_paddle_ending(std::string_view entry) {
  const std::string_view stem = entry.substr(0, entry.find_last_not_of("0123456789") + 1);
  return entry.ends_with(".b") || entry.ends_with(".w") || stem.ends_with(".b_") ||
         stem.ends_with(".w_");
}

}  // namespace

std::vector<bool> excluded_by(const std::string& entry,
                              const std::vector<NamedTensor>& parameters) {
  // As a part of a path, ".b" would also match "encoder.blocks.weight".
  const bool is_ending = has_paddle_ending(entry);
  std::vector<bool> excluded;
  excluded.reserve(parameters.size());
  for (const NamedTensor& parameter : parameters) {
    excluded.push_back(is_ending ? parameter.name.ends_with(entry)
                                 : has_part(parameter.name, entry));
  }
  // An entry such as "1." that is meant for paths must not also match "linear_1.w_0".
  if (is_ending || has_part(entry, "_norm") || std::ranges::count(excluded, true) == 0) {
    for (std::size_t index = 0; const std::string& name : paddle_names(parameters)) {
      excluded[index] = excluded[index] || has_part(name, entry);
      ++index;
    }
  }
  return excluded;
}

}  // namespace refleet::detail
