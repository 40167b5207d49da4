// The first stage of fusion: inlines ops into the ops that read their results.
#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/fusion/fusion.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMaxOpsPerKernel = 32;
/// How many kernels may repeat one op. The interpreter is compute-bound much sooner than a GPU.
constexpr std::size_t kMaxInterpretedCopies = 3;
constexpr std::size_t kMaxGeneratedCopies = 8;
constexpr OpId kMaxDistanceToRoot = 40;
/// A smaller op takes no longer than its launch, whichever kernel runs it.
constexpr std::int64_t kMinElementsAlone = 1 << 16;

bool is_unpack(const Op* op) {
  return op != nullptr && op->name() == "refleet::unpack_mask";
}

/// Decides which ops are inlined. A root is an op whose result is stored, and so ends a kernel.
/// Every other fusable op is inlined into all the roots that its result leads to.
class InliningPlan {
 public:
  InliningPlan(const Program& program, const FusionPolicy& policy)
      : program_(program),
        generates_(supports(program.device, Feature::kGeneratedKernels)),
        uses_(program),
        leaves_(program.values.size()),
        roots_(program.ops.size()),
        members_(program.ops.size()) {
    for (const Op& op : program.ops) {
      lowered_.push_back(policy.lower(program, uses_, op));
    }
    for (OpId id = 0; id < std::ssize(program.ops); ++id) {
      find_leaves(id);
    }
    for (auto id = static_cast<OpId>(program.ops.size()); id-- > 0;) {
      find_roots(id);
    }
  }

  [[nodiscard]] const std::optional<BoundExpr>& lowered(OpId id) const { return lowered_[id]; }
  [[nodiscard]] bool is_inlined(OpId id) const { return lowered_[id] && !roots_[id].contains(id); }

 private:
  /// Whether inlining into this load wastes no work. A broadcast would compute an element many
  /// times, except along a row of a generated kernel. A transposed load would read all of the
  /// producer's inputs transposed.
  [[nodiscard]] bool suits_inlining(const FusedExpr& reader, const FusedExpr::Load& load,
                                    std::int64_t numel) const {
    const auto repeats = std::ranges::count(load.strides, 0);
    const std::int64_t inner = load.strides.back();
    return inner <= 1 &&
           (generates_ ? repeats == (inner == 0 ? 1 : 0) : repeats == 0 && reader.numel() == numel);
  }

  [[nodiscard]] bool readers_can_compute(OpId id) const {
    if (!lowered_[id] || lowered_[id]->outputs.size() != 1) {
      return false;
    }
    const TensorRef& result = program_.ops[id].results[0];
    if (uses_.lasts[result.value]) {
      return false;
    }
    for (const OpId other : uses_.readers[result.value]) {
      const std::optional<BoundExpr>& reader = lowered_[other];
      if (!reader) {
        return false;
      }
      for (std::size_t index = 0; index < reader->inputs.size(); ++index) {
        if (reader->inputs[index].value == result.value &&
            !suits_inlining(reader->expr, reader->expr.loads[index], result.meta.numel())) {
          return false;
        }
      }
    }
    return true;
  }

  /// Records the leaves of the op's result, which are the stored values that it is computed from,
  /// if keeping those alive in its place takes little more memory.
  void find_leaves(OpId id) {
    if (!readers_can_compute(id)) {
      return;
    }
    const Op& op = program_.ops[id];
    std::set<ValueId> leaves;
    for (const auto [value, offset] : lowered_[id]->inputs) {
      if (uses_.is_overwritten[value] && (op.writes.empty() || op.writes[0].before != value)) {
        return;
      }
      const std::set<ValueId> own = leaves_[value].empty() ? std::set{value} : leaves_[value];
      leaves.insert(own.begin(), own.end());
    }
    std::int64_t bytes = 0;
    for (const ValueId value : leaves) {
      const Op* producer = producer_of(program_, value);
      bytes += producer == nullptr || is_unpack(producer) ? 0 : program_.values[value].bytes;
    }
    if (2 * bytes < 3 * program_.values[op.made[0]].bytes) {
      leaves_[op.made[0]] = std::move(leaves);
    }
  }

  void find_roots(OpId id) {
    if (!lowered_[id]) {
      return;
    }
    std::set<OpId> roots;
    if (const ValueId value = lowered_[id]->outputs[0]; readers_can_compute(id)) {
      for (const OpId reader : uses_.readers[value]) {
        if (lowered_[reader]->reads(value)) {
          roots.insert(roots_[reader].begin(), roots_[reader].end());
        }
      }
    }
    roots_[id] = !roots.empty() && may_inline(id, roots) ? roots : std::set{id};
    for (const OpId root : roots_[id]) {
      ++members_[root];
    }
  }

  [[nodiscard]] bool may_inline(OpId id, const std::set<OpId>& roots) const {
    const Op& op = program_.ops[id];
    const auto takes_it = [&](OpId root) {
      const Op& other = program_.ops[root];
      const bool keeps_marks = other.source.in_backward
                                   ? !op.source.excluded_from_recompute || op.source.in_backward
                                   : other.source.recompute_id == op.source.recompute_id;
      return keeps_marks && members_[root] < kMaxOpsPerKernel;
    };
    return std::ranges::all_of(roots, takes_it) &&
           ((roots.size() == 1 && is_near(id, *roots.begin())) ||
            (roots.size() <= (generates_ ? kMaxGeneratedCopies : kMaxInterpretedCopies) &&
             !leaves_[op.made[0]].empty()));
  }

  /// Whether no other large value is made before the root, while the op's operands must stay alive.
  [[nodiscard]] bool is_near(OpId id, OpId root) const {
    if (root - id > kMaxDistanceToRoot) {
      return false;
    }
    std::int64_t bytes = 0;
    for (OpId between = id + 1; between < root; ++between) {
      if (const Op& op = program_.ops[between]; !is_inlined(between) && !is_unpack(&op)) {
        for (const ValueId value : op.made) {
          bytes += program_.values[value].bytes;
        }
      }
    }
    const FusedExpr& expr = lowered_[id]->expr;
    const auto element_bytes = c10::elementSize(expr.results[0].meta.dtype);
    return 2 * bytes < expr.numel() * static_cast<std::int64_t>(element_bytes);
  }

  const Program& program_;
  bool generates_;
  Uses uses_;
  /// For each value, its leaves. Empty unless the value is cheap to recompute.
  std::vector<std::set<ValueId>> leaves_;
  /// For each op: its expression, the roots that compute it, and for a root how many ops it holds.
  std::vector<std::optional<BoundExpr>> lowered_;
  std::vector<std::set<OpId>> roots_;
  std::vector<std::size_t> members_;
};

/// Makes the interpreter read masks in their packed form. Returns whether it reads any.
bool read_packed_masks(const Program& program, BoundExpr& bound) {
  bool reads_any = false;
  for (FusedExpr::Node& node : bound.expr.nodes) {
    if (node.op != ScalarOp::kLoad || node.dtype != c10::kFloat) {
      continue;
    }
    FusedExpr::Load& load = bound.expr.loads[node.index];
    BoundExpr::Input& input = bound.inputs[node.index];
    if (const Op* unpack = producer_of(program, input.value);
        is_unpack(unpack) && bound.expr.reads_in_order(load)) {
      node.op = ScalarOp::kMask;
      load = {.mask_first = unpack->call().arguments[1].toInt() + input.offset};
      input = {.value = unpack->operands[0].ref.value};
      reads_any = true;
    }
  }
  return reads_any;
}

/// Whether a kernel for a single op beats ATen's. On a GPU, ATen stops using vector loads as soon
/// as an op casts, broadcasts or has gaps.
bool gains_alone(const BoundExpr& bound) {
  const FusedExpr& expr = bound.expr;
  const auto is_plain = [&](const FusedExpr::Load& load) {
    return expr.reads_in_order(load) && load.dtype == expr.results[0].meta.dtype;
  };
  const auto runs_across = [](const FusedExpr::Load& load) { return load.strides.back() > 1; };
  return expr.numel() >= kMinElementsAlone && std::ranges::none_of(expr.loads, runs_across) &&
         (bound.needs_rows() || !std::ranges::all_of(expr.loads, is_plain));
}

}  // namespace

void fuse_producers(Program& program, const FusionPolicy& policy) {
  const bool generates = supports(program.device, Feature::kGeneratedKernels);
  const InliningPlan plan(program, policy);
  std::vector<std::optional<BoundExpr>> composed(program.ops.size());
  std::vector<Op> ops = program.ops;
  for (OpId id = 0; id < std::ssize(ops); ++id) {
    const std::optional<BoundExpr>& own = plan.lowered(id);
    if (!own) {
      continue;
    }
    BoundExpr bound = *own;
    // A kernel also gains if it needs fewer operands than the op, since those can be freed sooner.
    bool gains = std::ranges::any_of(
        ops[id].operands, [&](const Operand& operand) { return !own->reads(operand.ref.value); });
    for (const auto [value, offset] : own->inputs) {
      const OpId producer = program.values[value].producer;
      if (producer == kNone || !plan.is_inlined(producer) || !bound.reads(value)) {
        continue;
      }
      if (std::optional<BoundExpr> both = inlined(bound, composed[producer].value())) {
        bound = std::move(*both);
        gains = true;
      }
    }
    composed[id] = bound;
    if ((generates ? gains_alone(bound) : read_packed_masks(program, bound)) || gains) {
      ops[id] = bound.to_kernel(program, ops[id]);
    }
  }
  program.set_ops(std::move(ops));
  dce(program);
}

}  // namespace refleet::detail
