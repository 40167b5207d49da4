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

  static OptimizerCore& core_of(const DistributedOptimizer& optimizer);

  std::shared_ptr<OptimizerCore> core;
};

}  // namespace detail

struct CompileOptions {
  Budget memory_budget{};
  /// False allows tiling, whose rounding differs from the plain step's.
  bool exact = true;
  /// Only for a step with no optimizer, which would bring its own.
  DistributedStrategy strategy{};
  /// With one, each call is a whole micro-batch: autocast(), the loss function and minimize().
  detail::OptimizerHandle optimizer{};
  /// A program's second step captures again and must find the same ops and constants. This repeats
  /// that check every so many steps.
  std::optional<std::int64_t> verify_every{};
  /// A step that cannot be captured runs under memory_budget() instead, with one warning. False
  /// asks for a CaptureError.
  bool fallback = true;
};

}  // namespace refleet
