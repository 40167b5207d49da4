#include "compile/schedule/variants.h"

#include <algorithm>
#include <utility>

#include "backend/backend.h"
#include "compile/cost/retime.h"

namespace refleet::detail {
namespace {

constexpr int kLastVariant = 6;
constexpr std::int64_t kLargeValuesPerFloor = 12;
constexpr std::int64_t kSmallestLargeBytes = 16 << 10;

/// The memory that profiling the op would take.
std::int64_t bytes_to_measure(const Program& program, const Op& op) {
  std::int64_t bytes = 0;
  for (const Operand& operand : op.operands) {
    const ValueId value = operand.ref.value;
    if (value != kNone && program.values[value].origin == Value::Origin::kOp) {
      bytes += program.values[value].bytes;
    }
  }
  for (const ValueId value : op.made) {
    bytes += op.writes.empty() ? program.values[value].bytes : 0;
  }
  return bytes;
}

}  // namespace

Variants::Variants(Program captured, const PassOptions& passes, OpProfiler& profiler)
    : passes_(passes),
      context_{.profiler = profiler, .recompute = passes.recompute, .exact = passes.exact},
      plain_(std::move(captured)) {
  run_passes({"mark_segments", "sink_grad_accumulation"}, plain_, context_);
  // On a device, the capture has timed each op's second run.
  if (passes.timing == Timing::kCareful && plain_.device.is_cpu()) {
    retime(plain_, profiler);
  } else if (passes.timing == Timing::kQuick) {
    retime_convolutions(plain_, profiler);
  }
  for (const Value& value : plain_.values) {
    largest_bytes_ = std::max(largest_bytes_, value.origin == Value::Origin::kOp ? value.bytes : 0);
  }
  cleaned_ = plain_;
  if (passes.optimizes) {
    run_passes({"cse", "fold_guards", "fold_constants", "draw_packed_masks", "drop_unread_operands",
                "split_batch_norms"},
               cleaned_, context_);
  }
  if (may_tile()) {
    run_passes({"split_causal_attention"}, cleaned_, context_);
    // With `large_bytes` still 0 this splits every loss, so that its parts can be fused.
    if (supports(cleaned_.device, Feature::kGeneratedKernels)) {
      run_passes({"split_layer_norms", "split_nll_losses"}, cleaned_, context_);
    }
    run_passes({"cse"}, cleaned_, context_);
  }
}

std::int64_t Variants::large_bytes(int variant) const {
  return std::max(
      {largest_bytes_ >> variant, floor_bytes_ / kLargeValuesPerFloor, kSmallestLargeBytes});
}

int Variants::finest() const {
  int variant = kCompact + 1;
  while (variant < kLastVariant && large_bytes(variant + 1) < large_bytes(variant)) {
    ++variant;
  }
  return variant;
}

int Variants::suited_to(std::int64_t budget) const {
  int variant = kCompact + 1;
  while (variant < finest() && large_bytes(variant) > budget / kLargeValuesPerBudget) {
    ++variant;
  }
  return variant;
}

std::optional<Program> Variants::make(int variant, std::int64_t most_bytes) {
  if ((variant > kFastest && !passes_.optimizes) || (variant > kCompact && !may_tile())) {
    return std::nullopt;
  }
  if (variant > kFastest && !compact_) {
    compact_ = cleaned_;
    run_passes({"split_convolutions", "drop_unread_operands", "pack_saved_values"}, *compact_,
               context_);
  }
  Program program = variant == kFastest ? cleaned_ : *compact_;
  if (variant > kCompact) {
    context_.large_bytes = large_bytes(variant);
    run_passes({"split_means", "split_nll_losses", "tile"}, program, context_);
    if (!context_.has_tiled) {
      return std::nullopt;
    }
  }
  if (passes_.optimizes) {
    run_passes({"fuse_safe_softmax", "fuse"}, program, context_);
  }
  if (std::ranges::any_of(program.ops, [&](const Op& op) {
        return op.cost.is_estimated && bytes_to_measure(program, op) > most_bytes;
      })) {
    return std::nullopt;
  }
  for (Op& op : program.ops) {
    if (op.cost.is_estimated) {
      context_.profiler.measure(op);
    }
  }
  return program;
}

}  // namespace refleet::detail
