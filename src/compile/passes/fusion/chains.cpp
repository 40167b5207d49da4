#include "compile/passes/fusion/chains.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/fusion/composition.h"
#include "compile/passes/passes.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMostMembers = 32;
/// The interpreter is bound by arithmetic much sooner than a GPU.
constexpr std::size_t kMostInterpretedCopies = 3;
constexpr std::size_t kMostGeneratedCopies = 8;
constexpr OpId kFarthestRoot = 40;
/// A smaller op takes no longer than its launch, whichever kernel runs it.
constexpr std::int64_t kFewestElementsAlone = 1 << 16;

bool is_unpack(const Op* op) {
  return op != nullptr && op->name() == "refleet::unpack_mask";
}

/// Each fusable op either joins the chains of all its readers, or is the root of its own.
class Chains {
 public:
  Chains(const Program& program, const Fusable& fusable)
      : program_(program),
        generates_(supports(program.device, Feature::kGeneratedKernels)),
        uses_(program),
        leaves_(program.values.size()),
        roots_(program.ops.size()),
        members_(program.ops.size()) {
    for (const Op& op : program.ops) {
      formulas_.push_back(fusable.formula_of(program, uses_, op));
    }
    for (OpId id = 0; id < std::ssize(program.ops); ++id) {
      find_leaves(id);
    }
    for (auto id = static_cast<OpId>(program.ops.size()); id-- > 0;) {
      find_roots(id);
    }
  }

  [[nodiscard]] const std::optional<BoundExpr>& formula(OpId id) const { return formulas_[id]; }
  [[nodiscard]] bool joins(OpId id) const { return formulas_[id] && !roots_[id].contains(id); }

 private:
  /// A reader that met an element many times would compute it each time, unless it does so along
  /// a row. One that ran across the rows would do so in every input.
  [[nodiscard]] bool suits(const FusedExpr& reader, const FusedExpr::Load& load,
                           std::int64_t numel) const {
    const auto repeats = std::ranges::count(load.strides, 0);
    const std::int64_t inner = load.strides.back();
    return inner <= 1 &&
           (generates_ ? repeats == (inner == 0 ? 1 : 0) : repeats == 0 && reader.numel() == numel);
  }

  [[nodiscard]] bool readers_can_compute(OpId id) const {
    if (!formulas_[id] || formulas_[id]->outputs.size() != 1) {
      return false;
    }
    const TensorRef& result = program_.ops[id].results[0];
    if (uses_.lasts[result.value]) {
      return false;
    }
    for (const OpId other : uses_.readers[result.value]) {
      const std::optional<BoundExpr>& reader = formulas_[other];
      if (!reader) {
        return false;
      }
      for (std::size_t index = 0; index < reader->inputs.size(); ++index) {
        if (reader->inputs[index].value == result.value &&
            !suits(reader->expr, reader->expr.loads[index], result.meta.numel())) {
          return false;
        }
      }
    }
    return true;
  }

  /// Notes what the op's result follows from, if holding that takes little more memory.
  void find_leaves(OpId id) {
    if (!readers_can_compute(id)) {
      return;
    }
    const Op& op = program_.ops[id];
    std::set<ValueId> leaves;
    for (const auto [value, offset] : formulas_[id]->inputs) {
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
    if (!formulas_[id]) {
      return;
    }
    std::set<OpId> roots;
    if (const ValueId value = formulas_[id]->outputs[0]; readers_can_compute(id)) {
      for (const OpId reader : uses_.readers[value]) {
        if (formulas_[reader]->reads(value)) {
          roots.insert(roots_[reader].begin(), roots_[reader].end());
        }
      }
    }
    roots_[id] = !roots.empty() && may_join(id, roots) ? roots : std::set{id};
    for (const OpId root : roots_[id]) {
      ++members_[root];
    }
  }

  [[nodiscard]] bool may_join(OpId id, const std::set<OpId>& roots) const {
    const Op& op = program_.ops[id];
    const auto takes_it = [&](OpId root) {
      const Op& other = program_.ops[root];
      const bool keeps_marks = other.source.in_backward
                                   ? !op.source.excluded_from_recompute || op.source.in_backward
                                   : other.source.recompute_id == op.source.recompute_id;
      return keeps_marks && members_[root] < kMostMembers;
    };
    return std::ranges::all_of(roots, takes_it) &&
           ((roots.size() == 1 && is_near(id, *roots.begin())) ||
            (roots.size() <= (generates_ ? kMostGeneratedCopies : kMostInterpretedCopies) &&
             !leaves_[op.made[0]].empty()));
  }

  /// Holding its operands until the root then meets no other large value.
  [[nodiscard]] bool is_near(OpId id, OpId root) const {
    if (root - id > kFarthestRoot) {
      return false;
    }
    std::int64_t bytes = 0;
    for (OpId between = id + 1; between < root; ++between) {
      if (const Op& op = program_.ops[between]; !joins(between) && !is_unpack(&op)) {
        for (const ValueId value : op.made) {
          bytes += program_.values[value].bytes;
        }
      }
    }
    const FusedExpr& expr = formulas_[id]->expr;
    const auto element_bytes = c10::elementSize(expr.results[0].meta.dtype);
    return 2 * bytes < expr.numel() * static_cast<std::int64_t>(element_bytes);
  }

  const Program& program_;
  bool generates_;
  Uses uses_;
  /// By value. Empty unless it is cheap to compute again.
  std::vector<std::set<ValueId>> leaves_;
  /// These three are by op.
  std::vector<std::optional<BoundExpr>> formulas_;
  std::vector<std::set<OpId>> roots_;
  std::vector<std::size_t> members_;
};

/// Makes the interpreter read masks in their packed form. Returns whether it reads any.
bool read_packed_masks(const Program& program, BoundExpr& formula) {
  bool reads_any = false;
  for (FusedExpr::Node& node : formula.expr.nodes) {
    if (node.op != ScalarOp::kLoad || node.dtype != c10::kFloat) {
      continue;
    }
    FusedExpr::Load& load = formula.expr.loads[node.index];
    BoundExpr::Input& input = formula.inputs[node.index];
    if (const Op* unpack = producer_of(program, input.value);
        is_unpack(unpack) && formula.expr.reads_in_order(load)) {
      node.op = ScalarOp::kMask;
      load = {.mask_first = unpack->call().arguments[1].toInt() + input.offset};
      input = {.value = unpack->operands[0].ref.value};
      reads_any = true;
    }
  }
  return reads_any;
}

/// On a GPU, ATen moves single elements as soon as an op casts, broadcasts or has gaps.
bool gains_alone(const BoundExpr& formula) {
  const FusedExpr& expr = formula.expr;
  const auto is_plain = [&](const FusedExpr::Load& load) {
    return expr.reads_in_order(load) && load.dtype == expr.results[0].meta.dtype;
  };
  const auto runs_across = [](const FusedExpr::Load& load) { return load.strides.back() > 1; };
  return expr.numel() >= kFewestElementsAlone && std::ranges::none_of(expr.loads, runs_across) &&
         (formula.needs_rows() || !std::ranges::all_of(expr.loads, is_plain));
}

}  // namespace

void fuse_chains(Program& program, const Fusable& fusable) {
  const bool generates = supports(program.device, Feature::kGeneratedKernels);
  const Chains chains(program, fusable);
  std::vector<std::optional<BoundExpr>> composed(program.ops.size());
  std::vector<Op> ops = program.ops;
  for (OpId id = 0; id < std::ssize(ops); ++id) {
    const std::optional<BoundExpr>& own = chains.formula(id);
    if (!own) {
      continue;
    }
    BoundExpr formula = *own;
    // An op reads its operands even where its formula does not.
    bool gains = std::ranges::any_of(
        ops[id].operands, [&](const Operand& operand) { return !own->reads(operand.ref.value); });
    for (const auto [value, offset] : own->inputs) {
      const OpId producer = program.values[value].producer;
      if (producer == kNone || !chains.joins(producer) || !formula.reads(value)) {
        continue;
      }
      if (std::optional<BoundExpr> both = inlined(formula, composed[producer].value())) {
        formula = std::move(*both);
        gains = true;
      }
    }
    composed[id] = formula;
    if ((generates ? gains_alone(formula) : read_packed_masks(program, formula)) || gains) {
      ops[id] = formula.to_kernel(program, ops[id]);
    }
  }
  program.set_ops(std::move(ops));
  dce(program);
}

}  // namespace refleet::detail
