// The passes: rewrites that turn one valid program into another that computes the same. Those that
// may change rounding run only with `exact=False`. pass_runner.h runs them by name.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "compile/cost/op_profiler.h"
#include "compile/passes/tiling/rows.h"
#include "ir/program.h"

namespace refleet::detail {

/// The loop of most passes. `replace(op, ops)` either appends the op's replacement to `ops` and
/// returns true, or returns false to keep the op.
template <typename Replace>
void replace_ops(Program& program, const Replace& replace) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (!replace(op, ops)) {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

/// Moves each accumulation into `.grad` after the last guard. A failed guard must leave nothing
/// applied, and this is the only effect that the executor cannot hold back until the end.
void sink_grad_accumulation(Program& program);

/// Removes ops whose results nothing uses. Guards, random ops and checks stay.
void dce(Program& program);

/// Merges equal ops. An op of forward never merges with one of backward, since the second is the
/// user's own recomputation.
void cse(Program& program);

/// Replaces a guard's operand with a constant on the host, if the operand depends on no input.
/// Reading it from a GPU would make the host wait.
void fold_guards(Program& program);

/// Precomputes small results that depend on no input. Larger ones would hold memory between steps.
void fold_constants(Program& program);

/// Draws float32 dropout masks on the CPU straight into one bit each, which is also faster.
void draw_packed_masks(Program& program);

/// Lets the planner keep values in fewer bits, with no loss: other dropout masks, the signs that
/// ReLU's backward needs, pooling indices, and on a GPU boolean masks.
void pack_saved_values(Program& program, OpProfiler& profiler);

/// Stops an op that needs only an operand's shape from keeping that operand's data alive.
void drop_unread_operands(Program& program);

/// Splits a convolution's gradients for input and weight into two ops, so the second can wait.
void split_convolutions(Program& program, OpProfiler& profiler);

/// Splits training-mode batch norm into its statistics and elementwise ops, which can be fused and
/// are cheap to repeat. If `exact`, it does so only where a trial shows that they keep ATen's bits.
void split_batch_norms(Program& program, OpProfiler& profiler, bool exact);

/// Makes layer norm's gradient for its input an op of its own, which can be fused.
void split_layer_norms(Program& program);

/// Cuts causal attention over short sequences into blocks that skip the masked keys. The CPU's
/// kernel takes 512 keys at a time, and so computes much that it discards. Rounding may differ.
void split_causal_attention(Program& program, OpProfiler& profiler);

/// Rewrites a loss such as mse_loss as the losses of the elements and their sum, and moves the
/// division of its backward to the scalar gradient. Rounding may differ.
void split_elementwise_losses(Program& program, OpProfiler& profiler);

/// Rewrites ops on values of more than `large_bytes` as simpler ones that can be cut at any row:
/// `stack` as copies into slices, for example. Rounding may differ.
void decompose(Program& program, OpProfiler& profiler, std::int64_t large_bytes);

/// These two rewrite a loss that averages over a value of more than `large_bytes` as a sum and a
/// division, in at least float32. The divisor then needs no row's result, so a row's backward can
/// follow its forward at once. Rounding may differ.
void split_means(Program& program, std::int64_t large_bytes);
void split_nll_losses(Program& program, std::int64_t large_bytes);

/// Runs chains of ops a few rows (one tile) at a time, so that their large values never exist
/// whole. Each tile of an op becomes an op, which the planner can move and repeat like any other.
/// Sums over rows change their order. Returns false, and changes nothing, if nothing can be tiled
/// or if the program would grow too much.
bool tile(Program& program, OpProfiler& profiler, TileSizes sizes);

/// Replaces attention's softmax on the CPU with one that needs no extra passes over memory to find
/// rows with every key masked.
void fuse_safe_softmax(Program& program);

/// Computes a cross-entropy by rows, and its gradient, straight from the logits, on the CPU. It
/// follows split_nll_losses(). Rounding may differ.
void fuse_cross_entropy(Program& program);

/// What fusion had to leave to ATen, for the report.
struct FusionNotes {
  /// Why kernels could not be built, or failed their comparison with ATen.
  std::set<std::string> failures;
  /// Ops for which we have no expression with the bits of this device's kernel.
  std::set<std::string> inexact_ops;
};

/// Joins elementwise ops, and without `exact` the reductions along their rows, into kernels that
/// pass over memory once. The kernels are ready to run, and have estimated times.
void fuse(Program& program, bool exact, FusionNotes& notes);

}  // namespace refleet::detail
