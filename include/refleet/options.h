#pragma once

#include <refleet/budget.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace refleet {

class DistributedOptimizer;

namespace detail {

class OptimizerCore;

/// An optimizer, a pointer to one, or none.
struct OptimizerHandle {
  // NOLINTBEGIN(google-explicit-constructor)
  OptimizerHandle() = default;
  OptimizerHandle(DistributedOptimizer& optimizer) : OptimizerHandle(&optimizer) {}
  OptimizerHandle(DistributedOptimizer* optimizer);
  // NOLINTEND(google-explicit-constructor)

  std::shared_ptr<OptimizerCore> core;
};

}  // namespace detail

struct CompileOptions {
  Budget memory_budget{};
  /// False allows plans whose rounding differs from the plain step's. None does so yet.
  bool exact = true;
  /// Only for a step with no optimizer, which would bring its own.
  DistributedStrategy strategy{};
  /// With one, each call is a whole micro-batch: autocast(), the loss function and minimize().
  detail::OptimizerHandle optimizer{};
  /// A program's second step captures again and must find the same ops and constants. This repeats
  /// that check every so many steps.
  std::optional<std::int64_t> verify_every{};
  /// False asks for a CaptureError when the step cannot be captured. True gives one as well, as
  /// there is nothing to fall back to yet.
  bool fallback = true;
};

}  // namespace refleet
