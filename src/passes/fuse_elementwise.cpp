#include "passes/fuse_elementwise.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "passes/clean_up.h"
#include "passes/formula_builder.h"
#include "program/editing.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMostMembers = 24;
constexpr std::size_t kMostCopies = 3;
constexpr OpId kFarthestRoot = 40;

/// Goes backwards. Each fusable op either joins the chains of all its readers, or ends its own.
class Chains {
 public:
  Chains(const Program& program, bool exact)
      : program_(program),
        uses_(program),
        roots_(program.ops.size()),
        members_(program.ops.size()) {
    for (auto id = static_cast<OpId>(program.ops.size()); id-- > 0;) {
      if (!is_fusable(program, program.ops[id], exact)) {
        continue;
      }
      const std::set<OpId> roots = roots_of_readers(id);
      roots_[id] = !roots.empty() && may_join(id, roots) ? roots : std::set{id};
      for (const OpId root : roots_[id]) {
        members_[root].push_back(id);
      }
    }
  }

  /// The root first. Empty for an op that is no root.
  [[nodiscard]] const std::vector<OpId>& members(OpId root) const { return members_[root]; }

 private:
  /// Empty unless every reader is fusable, and takes the result element for element.
  [[nodiscard]] std::set<OpId> roots_of_readers(OpId id) const {
    const TensorRef& result = program_.ops[id].results[0];
    const auto lines_up = [&](const Operand& operand) {
      return operand.ref.value != result.value ||
             (operand.ref.geometry.offset == 0 &&
              same_layout(operand.ref.geometry, result.geometry));
    };
    std::set<OpId> roots;
    for (const OpId reader : uses_.readers[result.value]) {
      const Op& op = program_.ops[reader];
      if (uses_.lasts[result.value] || roots_[reader].empty() ||
          op.results[0].geometry.sizes != result.geometry.sizes ||
          !std::ranges::all_of(op.operands, lines_up)) {
        return {};
      }
      roots.insert(roots_[reader].begin(), roots_[reader].end());
    }
    return roots;
  }

  [[nodiscard]] bool may_join(OpId id, const std::set<OpId>& roots) const {
    const Op& op = program_.ops[id];
    const auto takes_it = [&](OpId root) {
      const Op& other = program_.ops[root];
      const bool keeps_marks = other.in_backward ? !op.excluded_from_recompute || op.in_backward
                                                 : other.recompute_id == op.recompute_id;
      return keeps_marks && members_[root].size() < kMostMembers;
    };
    return std::ranges::all_of(roots, takes_it) &&
           ((roots.size() == 1 && is_near(id, *roots.begin())) ||
            (roots.size() <= kMostCopies && is_light(op)));
  }

  /// Holding its operands until the root then meets no other large value.
  [[nodiscard]] bool is_near(OpId id, OpId root) const {
    if (root - id > kFarthestRoot) {
      return false;
    }
    std::int64_t bytes = 0;
    for (OpId between = id + 1; between < root; ++between) {
      const Op& op = program_.ops[between];
      if ((roots_[between].empty() || roots_[between].contains(between)) && !is_unpack(&op)) {
        for (const ValueId value : op.made) {
          bytes += program_.values[value].bytes;
        }
      }
    }
    return 2 * bytes < program_.values[program_.ops[id].made[0]].bytes;
  }

  /// Holding its operands takes little more memory than holding its result.
  [[nodiscard]] bool is_light(const Op& op) const {
    std::set<ValueId> values;
    for (const Operand& operand : op.operands) {
      values.insert(operand.ref.value);
    }
    std::int64_t bytes = 0;
    for (const ValueId value : values) {
      const Op* producer = producer_of(program_, value);
      if (uses_.is_overwritten[value] && (op.writes.empty() || op.writes[0].before != value)) {
        return false;
      }
      bytes += producer == nullptr || is_unpack(producer) ? 0 : program_.values[value].bytes;
    }
    return 2 * bytes < 3 * program_.values[op.made[0]].bytes;
  }

  static bool is_unpack(const Op* op) { return op->name == "refleet::unpack_mask"; }

  const Program& program_;
  Uses uses_;
  /// By op: the chains that it is in. Empty if it is not fusable.
  std::vector<std::set<OpId>> roots_;
  std::vector<std::vector<OpId>> members_;
};

}  // namespace

void fuse_safe_softmax(Program& program) {
  for (Op& op : program.ops) {
    if (op.name != "aten::_safe_softmax" || !op.arguments[2].isNone() || op.mode.autocast) {
      continue;
    }
    const Operand& input = op.operands[0];
    const c10::DimVector& sizes = input.ref.geometry.sizes;
    const std::int64_t dim = op.arguments[1].toInt();
    if (input.device.is_cpu() && !sizes.empty() && (dim == -1 || dim == std::ssize(sizes) - 1) &&
        same_layout(input.ref.geometry, contiguous_geometry(at::kFloat, sizes))) {
      Op fused = make_op(program, op, "refleet::safe_softmax", {input.ref, dim});
      fused.seconds = op.seconds;
      take_over(fused, op.results[0]);
      op = std::move(fused);
    }
  }
}

void fuse_elementwise(Program& program, Prober& prober, bool exact) {
  const Chains chains(program, exact);
  std::vector<Op> ops = program.ops;
  for (OpId root = 0; root < std::ssize(ops); ++root) {
    FormulaBuilder builder(program, program.ops[root]);
    for (const OpId member : std::views::reverse(chains.members(root))) {
      builder.add(program.ops[member]);
    }
    if (chains.members(root).size() > 1 || builder.reads_masks()) {
      ops[root] = builder.finish();
      prober.measure(ops[root]);
    }
  }
  program.set_ops(std::move(ops));
  remove_dead_ops(program);
}

}  // namespace refleet::detail
