#include "compile/schedule/variants.h"

#include <algorithm>
#include <utility>

#include "backend/backend.h"
#include "compile/cost/retime.h"
#include "compile/passes/clean_up.h"
#include "compile/passes/fusion/fuse.h"
#include "compile/passes/mark_segments.h"
#include "compile/passes/pack_masks.h"
#include "compile/passes/sink_grad_accumulation.h"
#include "compile/passes/split_attention.h"
#include "compile/passes/split_norms.h"
#include "compile/passes/split_ops.h"
#include "compile/passes/tiling/open_reductions.h"
#include "compile/passes/tiling/tile.h"
#include "ir/verifier.h"

namespace refleet::detail {
namespace {

constexpr int kLastForm = 6;
constexpr std::int64_t kWideValuesPerFloor = 12;
constexpr std::int64_t kSmallestWideBytes = 16 << 10;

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
    : passes_(passes), profiler_(profiler), plain_(std::move(captured)) {
  mark_segments(plain_, passes.recompute);
  sink_grad_accumulation(plain_);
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
    for (const auto pass :
         {cse, fold_guards, fold_constants, draw_packed_masks, drop_unread_operands}) {
      pass(cleaned_);
      verify(cleaned_);
    }
    split_batch_norms(cleaned_, profiler, passes.exact);
    if (!passes.exact) {
      split_causal_attention(cleaned_, profiler);
      if (backend_for(cleaned_.device).generates_kernels()) {
        split_layer_norms(cleaned_);
        open_likelihoods(cleaned_, 0);
      }
      cse(cleaned_);
    }
  }
}

std::int64_t Variants::large_bytes(int form) const {
  return std::max({largest_bytes_ >> form, floor_bytes_ / kWideValuesPerFloor, kSmallestWideBytes});
}

int Variants::finest() const {
  int form = kCompact + 1;
  while (form < kLastForm && large_bytes(form + 1) < large_bytes(form)) {
    ++form;
  }
  return form;
}

int Variants::suited_to(std::int64_t budget) const {
  int form = kCompact + 1;
  while (form < finest() && large_bytes(form) > budget / kLargeValuesPerBudget) {
    ++form;
  }
  return form;
}

std::optional<Program> Variants::make(int form, std::int64_t most_bytes) {
  if ((form > kFastest && !passes_.optimizes) || (form > kCompact && !may_tile())) {
    return std::nullopt;
  }
  if (form > kFastest && !compact_) {
    compact_ = cleaned_;
    split_convolutions(*compact_, profiler_);
    drop_unread_operands(*compact_);
    pack_saved_values(*compact_, profiler_);
    verify(*compact_);
  }
  Program program = form == kFastest ? cleaned_ : *compact_;
  if (form > kCompact && !tile(program, profiler_, large_bytes(form))) {
    return std::nullopt;
  }
  verify(program);
  if (passes_.optimizes) {
    fuse_safe_softmax(program);
    fuse(program, passes_.exact, fusion_notes_);
  }
  if (std::ranges::any_of(program.ops, [&](const Op& op) {
        return op.is_estimated && bytes_to_measure(program, op) > most_bytes;
      })) {
    return std::nullopt;
  }
  for (Op& op : program.ops) {
    if (op.is_estimated) {
      profiler_.measure(op);
    }
  }
  verify(program);
  return program;
}

}  // namespace refleet::detail
