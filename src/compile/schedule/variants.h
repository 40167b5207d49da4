// The variants of a captured program: the results of different lists of passes, which trade time
// for memory. The planner chooses among them.
#pragma once

#include <refleet/strategy.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compile/cost/op_profiler.h"
#include "compile/passes/pass_runner.h"
#include "compile/schedule/job_layout.h"
#include "ir/program.h"

namespace refleet::detail {

/// A budget should hold about this many of the values that tiling leaves whole.
inline constexpr std::int64_t kLargeValuesPerBudget = 16;

/// How much effort goes into timing ops. A step's first plan can afford more than later ones.
enum class Timing : std::uint8_t {
  /// Goes with OpProfiler::estimating(), and also gives a time to ops that have none.
  kEstimated,
  /// From earlier plans' measurements.
  kRecalled,
  kAsCaptured,
  kQuick,
  kCareful,
};

struct PassOptions {
  RecomputeConfigs recompute;
  /// False leaves out every rewrite that neither checkpoints nor the budget ask for.
  bool optimizes = true;
  bool exact = true;
  Timing timing = Timing::kCareful;
  /// False gives up on a budget that the usual variants do not fit. The plan's peak then promises
  /// nothing.
  bool is_thorough = true;
  /// These four are as in ProblemOptions.
  std::vector<int> weight_of_input;
  std::vector<int> turn_of_weight;
  JobLayout job;
  Offloading offloading;
};

/// Variants are numbered. Each saves more memory than the one before, and tends to be slower.
class Variants {
 public:
  static constexpr int kFastest = 0;
  /// Values are packed, and ops split. Later variants are tiled, ever more finely.
  static constexpr int kCompact = 1;
  static constexpr int kLast = 6;

  /// Keeps references to `passes` and `profiler`. `budget` is as for plan_program().
  Variants(Program captured, const PassOptions& passes, OpProfiler& profiler,
           std::optional<std::int64_t> budget);

  /// The program as captured, with its checkpointed segments marked.
  [[nodiscard]] const Program& plain() const { return plain_; }
  /// What the program's constants take, folded ones and numbers held as tensors included.
  [[nodiscard]] std::int64_t constant_bytes() const;
  [[nodiscard]] bool may_tile() const { return passes_.optimizes && !passes_.exact; }
  /// Tiles far below a size that every plan needs anyway would gain nothing.
  void set_floor(std::int64_t bytes) { floor_bytes_ = bytes; }
  /// The last variant that differs from the one before it.
  [[nodiscard]] int finest() const;
  /// The coarsest tiled variant whose whole values are small beside this budget.
  [[nodiscard]] int suited_to(std::int64_t budget) const;
  /// Nothing if the options rule the variant out, if it has nothing to tile, or if one of its ops
  /// needs more than `most_bytes`. `tile_bytes` is as in TileSizes.
  std::optional<Program> make(int variant, std::int64_t most_bytes, std::int64_t tile_bytes = 0);
  /// Sentences on the largest values, of at least `bytes`, that the finest variant leaves whole.
  /// Call it once that has been made.
  std::string describe_whole_values(std::int64_t bytes);
  /// Of all variants made so far.
  [[nodiscard]] const FusionNotes& fusion_notes() const { return context_.fusion_notes; }

 private:
  [[nodiscard]] std::int64_t large_bytes(int variant) const;
  void measure(const Program& program, Op& op) const;

  const PassOptions& passes_;
  PassContext context_;
  std::int64_t floor_bytes_ = 0;
  std::int64_t largest_bytes_ = 0;
  /// The memory that measuring an op should stay within.
  std::int64_t measuring_bytes_ = 0;
  Program plain_;
  Program cleaned_;
  std::optional<Program> compact_;
};

}  // namespace refleet::detail
