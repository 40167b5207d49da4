// The forms of one program among which a budget chooses.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "compile/cost/op_profiler.h"
#include "compile/passes/pass_runner.h"
#include "ir/program.h"

namespace refleet::detail {

/// A budget should hold about this many of the values that tiling leaves whole.
inline constexpr std::int64_t kLargeValuesPerBudget = 16;

/// What ops' times are worth. A step's first plan can afford more than that for each new shape.
enum class Timing : std::uint8_t { kAsCaptured, kQuick, kCareful };

struct PassOptions {
  RecomputeConfigs recompute;
  /// False leaves out every rewrite that neither the marks nor the budget ask for.
  bool optimizes = true;
  bool exact = true;
  Timing timing = Timing::kCareful;
  /// As in ProblemOptions.
  std::vector<int> weight_of_input;
};

/// Each form saves more memory than the one before, and tends to be slower.
class Variants {
 public:
  static constexpr int kFastest = 0;
  /// Values are packed, and ops split. Those after it are tiled, ever more finely.
  static constexpr int kCompact = 1;

  /// Keeps references to `passes` and `prober`.
  Variants(Program captured, const PassOptions& passes, OpProfiler& profiler);

  /// As captured, with the marks.
  [[nodiscard]] const Program& plain() const { return plain_; }
  [[nodiscard]] bool may_tile() const { return passes_.optimizes && !passes_.exact; }
  /// Tiles far below a size that every plan needs anyway would gain nothing.
  void set_floor(std::int64_t bytes) { floor_bytes_ = bytes; }
  /// The last form that differs from the one before it.
  [[nodiscard]] int finest() const;
  /// The coarsest tiled form that leaves the planner room in this budget.
  [[nodiscard]] int suited_to(std::int64_t budget) const;
  /// Nothing if the options rule the form out, if it has nothing to tile, or if merely measuring
  /// one of its ops would take more than `most_bytes`.
  std::optional<Program> make(int variant, std::int64_t most_bytes);
  /// Of all forms made so far.
  [[nodiscard]] const FusionNotes& fusion_notes() const { return context_.fusion_notes; }

 private:
  [[nodiscard]] std::int64_t large_bytes(int variant) const;

  const PassOptions& passes_;
  PassContext context_;
  std::int64_t floor_bytes_ = 0;
  std::int64_t largest_bytes_ = 0;
  Program plain_;
  Program cleaned_;
  std::optional<Program> compact_;
};

}  // namespace refleet::detail
