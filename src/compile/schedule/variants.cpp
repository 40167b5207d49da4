#include "compile/schedule/variants.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "backend/backend.h"
#include "base/sizes.h"
#include "compile/cost/retime.h"
#include "compile/passes/tiling/tile_groups.h"
#include "ir/editing.h"
#include "ir/reuse.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kLargeValuesPerFloor = 12;
constexpr std::int64_t kSmallestLargeBytes = 16 << 10;
constexpr std::int64_t kSmallestSampledBytes = 64 << 10;
/// Larger samples leave holes in the heap, which count under a limit such as `ulimit -d`.
constexpr std::int64_t kLargestHostSampledBytes = 1 << 20;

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

/// What a plan can save on the op, by writing its result over an operand.
std::int64_t reusable_bytes(const Program& program, const Op& op) {
  return op.is_call() && find_reuse(program, op, {}) ? program.values[op.made[0]].bytes : 0;
}

}  // namespace

Variants::Variants(Program captured, const PassOptions& passes, OpProfiler& profiler,
                   std::optional<std::int64_t> budget)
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
  measuring_bytes_ = budget.value_or(2 * largest_bytes_);
  for (Op& op : plain_.ops) {
    profiler.exchange_cost(op);
    // Without tiling, the estimated ops will run at full size anyway.
    if (passes.timing == Timing::kEstimated
            ? op.cost.seconds == 0
            : op.cost.is_estimated && !may_tile() && can_run_on_dummies(op) &&
                  bytes_to_measure(plain_, op) <= measuring_bytes_) {
      profiler.measure(op);
    }
  }
  cleaned_ = plain_;
  if (passes.optimizes) {
    run_passes({"dce", "cse", "fold_guards", "fold_constants", "draw_packed_masks",
                "drop_unread_operands", "split_batch_norms"},
               cleaned_, context_);
  }
  if (may_tile()) {
    run_passes({"split_causal_attention", "split_elementwise_losses"}, cleaned_, context_);
    // With `large_bytes` still 0 this splits every loss, so that its parts can be fused.
    if (supports(cleaned_.device, Feature::kGeneratedKernels)) {
      run_passes({"split_layer_norms", "split_nll_losses"}, cleaned_, context_);
    }
    run_passes({"cse"}, cleaned_, context_);
  }
}

std::int64_t Variants::constant_bytes() const {
  std::int64_t bytes = 0;
  for (ValueId value = 0; value < std::ssize(cleaned_.values); ++value) {
    bytes += cleaned_.values[value].constant ? cleaned_.counted_bytes(value) : 0;
  }
  for (const Op& op : plain_.ops) {
    if (op.is_call() && plain_.device.is_cpu()) {
      for_each_tensor(op.call().arguments,
                      [&](const at::Tensor& literal, int /*position*/, int /*element*/) {
                        const bool is_number =
                            literal.defined() && literal.unsafeGetTensorImpl()->is_wrapped_number();
                        bytes += is_number ? literal.element_size() : 0;
                      });
    }
  }
  return bytes;
}

std::int64_t Variants::large_bytes(int variant) const {
  return std::max(
      {largest_bytes_ >> variant, floor_bytes_ / kLargeValuesPerFloor, kSmallestLargeBytes});
}

int Variants::finest() const {
  int variant = kCompact + 1;
  while (variant < kLast && large_bytes(variant + 1) < large_bytes(variant)) {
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

std::optional<Program> Variants::make(int variant, std::int64_t most_bytes,
                                      std::int64_t tile_bytes) {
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
    context_.tile_bytes = tile_bytes;
    run_passes({"decompose", "split_means", "split_nll_losses", "fuse_cross_entropy", "tile"},
               program, context_);
    if (!context_.has_tiled) {
      return std::nullopt;
    }
  }
  if (passes_.optimizes) {
    run_passes({"fuse_safe_softmax", "fuse"}, program, context_);
  }
  if (std::ranges::any_of(program.ops, [&](const Op& op) {
        return op.cost.is_estimated &&
               bytes_to_measure(program, op) - reusable_bytes(program, op) > most_bytes;
      })) {
    return std::nullopt;
  }
  for (Op& op : program.ops) {
    if (op.cost.is_estimated && can_run_on_dummies(op)) {
      measure(program, op);
    }
  }
  return program;
}

/// The profiler gives a result memory of its own. An op that fits the budget only without that is
/// timed on a sample, unless it has temporaries, whose size a plan must know.
void Variants::measure(const Program& program, Op& op) const {
  if (const std::int64_t bytes = bytes_to_measure(program, op);
      passes_.timing != Timing::kEstimated && bytes > measuring_bytes_ &&
      reusable_bytes(program, op) > 0) {
    if (fused_kernel_of(op) != nullptr) {
      return;
    }
    const std::int64_t sample_bytes =
        std::clamp(bytes / kLargeValuesPerBudget, kSmallestSampledBytes,
                   program.device.is_cpu() ? kLargestHostSampledBytes : kUnlimitedBytes);
    if (const std::optional<OpSample> sample = OpSample::of(op, sample_bytes)) {
      if (const OpProfile scaled = context_.profiler.profile(*sample);
          scaled.temporary_bytes == 0) {
        op.cost.seconds = scaled.seconds;
        return;
      }
    }
  }
  context_.profiler.measure(op);
}

std::string Variants::describe_whole_values(std::int64_t bytes) {
  constexpr std::size_t kMostReasons = 2;
  if (!may_tile() || !compact_) {
    return "";
  }
  Program program = *compact_;
  context_.large_bytes = large_bytes(finest());
  run_passes({"decompose", "split_means", "split_nll_losses"}, program, context_);
  std::vector<WholeValue> values = find_whole_values(program, context_.large_bytes);
  // Forward's ops come first, since they are lines of the user's code.
  std::ranges::stable_sort(values, std::greater(), [&](const WholeValue& whole) {
    const Op* producer = producer_of(program, whole.value);
    const std::int64_t size = program.values[whole.value].bytes;
    return producer != nullptr && producer->source.in_backward ? size / 2 : size;
  });
  std::string text;
  std::set<std::string> reasons;
  for (const auto& [id, reason] : values) {
    if (const Value& value = program.values[id];
        value.bytes >= bytes && reasons.size() < kMostReasons && reasons.insert(reason).second) {
      text += format(" A tensor of {} ({}) stays whole, because {}.", format_bytes(value.bytes),
                     value.type_name, reason);
    }
  }
  return text;
}

}  // namespace refleet::detail
