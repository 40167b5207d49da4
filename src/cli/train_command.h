#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace refleet::cli {

struct TrainOptions {
  std::optional<std::string> text;
  std::optional<std::string> device;
  std::optional<std::string> memory_budget;
  std::optional<std::string> strategy;
  std::optional<std::string> optimizer;
  std::optional<double> learning_rate;
  std::optional<std::string> save;
  std::optional<std::string> resume;
  std::int64_t steps = 200;
  std::int64_t decay_steps = 200;
  std::uint64_t seed = 0;
};

/// `refleet train`
void train(const TrainOptions& options);

}  // namespace refleet::cli
