#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace refleet::cli {

struct TrainOptions {
  std::optional<std::string> text;
  std::string memory_budget = "50%";
  std::int64_t steps = 200;
  std::uint64_t seed = 0;
};

/// `refleet train`
void train(const TrainOptions& options);

}  // namespace refleet::cli
