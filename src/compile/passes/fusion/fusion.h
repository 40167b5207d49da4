// Fusion replaces several ops with one kernel, so that the values between them are never stored:
//
//   %2 = silu(%0)
//   %3 = mul(%2, %1)    becomes    %3 = fused<silu mul>(%0, %1)
//
// Each op is first lowered to a fused expression (lowering.h). The two stages below choose which
// expressions to combine (inlining.cpp), and the device's backend turns each into a kernel.
#pragma once

#include <optional>
#include <set>

#include "compile/passes/fusion/bound_expr.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {

/// Decides which ops may be fused.
struct FusionPolicy {
  /// The op as a fused expression, or nothing if the op must stay as it is.
  [[nodiscard]] std::optional<BoundExpr> lower(const Program& program, const Uses& uses,
                                               const Op& op) const;

  /// Accept only expressions that give the same bits as ATen's kernel.
  bool exact = true;
  FusionNotes& notes;
  /// The results of kernels that failed to build. Their producers stay unfused.
  std::set<ValueId> excluded;
};

/// Inlines producers into the kernels that read their results. A result that depends on just one
/// large tensor may be computed again in each of several readers.
void fuse_producers(Program& program, const FusionPolicy& policy);

/// Merges nearby kernels that touch the same large value into one with several results, so that the
/// value is read once. Ops in between that need the first kernel's results move after it.
void fuse_multi_output(Program& program, const FusionPolicy& policy);

}  // namespace refleet::detail
