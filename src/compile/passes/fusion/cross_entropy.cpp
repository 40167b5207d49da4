// Replaces log_softmax, nll_loss, their gradients and the casts around them by two ops that work on
// the logits. A tile of a language model's loss then needs one large value, and not two to four.
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

class CrossEntropyFuser {
 public:
  explicit CrossEntropyFuser(Program& program) : program_(program), uses_(program) {}

  void run() {
    for (const Op& op : program_.ops) {
      if (op.name() == "aten::_log_softmax" &&
          supports(op.operands[0].device, Feature::kHandWrittenOps)) {
        fuse_readers_of(op);
      }
    }
    if (replacements_.empty()) {
      return;
    }
    std::vector<Op> ops = program_.ops;
    for (auto& [id, op] : replacements_) {
      ops[id] = std::move(op);
    }
    program_.set_ops(std::move(ops));
    dce(program_);
  }

 private:
  /// nll_loss_backward, the softmax's backward, and the cast that is all that reads that, if any.
  struct Gradient {
    OpId of_loss = kNone;
    OpId of_softmax = kNone;
    OpId cast = kNone;
  };

  /// Whether the tensor is the whole of a value that does not outlast the step, in rows.
  [[nodiscard]] bool is_in_rows(const TensorRef& ref, std::int64_t classes) const {
    return ref.value != kNone && is_whole_intermediate(program_, ref) && is_contiguous(ref.meta) &&
           !ref.meta.sizes.empty() && ref.meta.sizes.back() == classes && !uses_.lasts[ref.value] &&
           !uses_.is_overwritten[ref.value];
  }

  static bool is_along_rows(const Op& softmax) {
    const std::int64_t dim = argument_named(softmax, "dim").toInt();
    return dim == -1 || dim == std::ssize(softmax.results[0].meta.sizes) - 1;
  }

  [[nodiscard]] bool is_cast_of_rows(const Op& op, std::int64_t classes) const {
    return op.name() == "aten::_to_copy" && is_pure(op) &&
           is_in_rows(op.operands[0].ref, classes) && is_contiguous(op.results[0].meta) &&
           op.operands[0].device == program_.values[op.made[0]].device;
  }

  [[nodiscard]] OpId only_reader(ValueId value) const {
    return uses_.readers[value].size() == 1 ? uses_.readers[value][0] : kNone;
  }

  [[nodiscard]] std::optional<Gradient> gradient_at(OpId id, ValueId log_probabilities,
                                                    std::int64_t classes) const {
    const Op& op = program_.ops[id];
    if (op.name() != "aten::_log_softmax_backward_data" || !is_along_rows(op) ||
        op.operands[1].ref.value != log_probabilities || !is_in_rows(op.operands[1].ref, classes) ||
        !is_in_rows(op.operands[0].ref, classes) || !is_contiguous(op.results[0].meta) ||
        op.results[0].meta.dtype != op.operands[1].ref.meta.dtype ||
        only_reader(op.operands[0].ref.value) != id) {
      return std::nullopt;
    }
    const OpId of_loss = program_.values[op.operands[0].ref.value].producer;
    const Op& loss = program_.ops[of_loss];
    if (loss.name() != "aten::nll_loss_backward" || loss.results[0].meta.sizes.size() != 2 ||
        !is_in_rows(loss.results[0], classes)) {
      return std::nullopt;
    }
    const OpId cast = only_reader(op.made[0]);
    return Gradient{
        .of_loss = of_loss,
        .of_softmax = id,
        .cast = cast != kNone && is_cast_of_rows(program_.ops[cast], classes) ? cast : kNone};
  }

  [[nodiscard]] bool is_loss_by_row(const Op& op, ValueId log_probabilities,
                                    std::int64_t classes) const {
    return op.name() == "aten::nll_loss_forward" && op.operands[0].ref.value == log_probabilities &&
           op.operands[0].ref.meta.sizes.size() == 2 && is_in_rows(op.operands[0].ref, classes) &&
           argument_named(op, "reduction").toInt() == at::Reduction::None &&
           uses_.readers[op.made[1]].empty() && !uses_.lasts[op.made[1]];
  }

  /// All or none of them, since the logits and the log-probabilities would else both stay alive.
  void fuse_readers_of(const Op& softmax) {
    const TensorRef& result = softmax.results[0];
    TensorRef logits = softmax.operands[0].ref;
    const std::int64_t classes = logits.meta.numel() > 1 ? logits.meta.sizes.back() : 1;
    if (classes == 1 || !is_along_rows(softmax) || !is_in_rows(result, classes) ||
        !is_contiguous(logits.meta) || logits.meta.dtype != result.meta.dtype ||
        (logits.meta.dtype != at::kFloat && logits.meta.dtype != at::kBFloat16)) {
      return;
    }
    std::vector<OpId> losses;
    std::vector<Gradient> gradients;
    std::vector<OpId> others;
    for (const OpId id : uses_.readers[result.value]) {
      if (is_loss_by_row(program_.ops[id], result.value, classes)) {
        losses.push_back(id);
      } else if (const auto gradient = gradient_at(id, result.value, classes)) {
        gradients.push_back(*gradient);
      } else {
        others.push_back(id);
      }
    }
    // nll_loss_backward takes the log-probabilities for their shape.
    if (!std::ranges::all_of(others, [&](OpId id) {
          return std::ranges::count(gradients, id, &Gradient::of_loss) > 0;
        })) {
      return;
    }
    const Op* widening = producer_of(program_, logits.value);
    const bool reads_through_cast =
        widening != nullptr && is_cast_of_rows(*widening, classes) &&
        widening->operands[0].ref.meta.dtype == at::kBFloat16 && is_in_rows(logits, classes) &&
        only_reader(logits.value) != kNone &&
        std::ranges::all_of(gradients, [&](const Gradient& gradient) {
          return gradient.cast != kNone &&
                 program_.ops[gradient.cast].results[0].meta.dtype == at::kBFloat16;
        });
    logits = reads_through_cast ? widening->operands[0].ref : logits;
    const TensorMeta rows =
        contiguous_meta(logits.meta.dtype, {logits.meta.numel() / classes, classes});
    logits.meta.sizes = rows.sizes;
    logits.meta.strides = rows.strides;

    for (const OpId id : losses) {
      const Op& loss = program_.ops[id];
      replace(id, "refleet::cross_entropy",
              {logits, argument_of(loss, 1), argument_of(loss, 2), argument_of(loss, 4),
               result.meta.dtype},
              loss.results[0].meta, softmax);
    }
    for (const Gradient& gradient : gradients) {
      const Op& loss = program_.ops[gradient.of_loss];
      replace(reads_through_cast ? gradient.cast : gradient.of_softmax,
              "refleet::cross_entropy_backward",
              {argument_of(loss, 0), logits, argument_of(loss, 2), argument_of(loss, 3),
               argument_of(loss, 4), argument_of(loss, 5), argument_of(loss, 6)},
              rows, softmax);
    }
  }

  void replace(OpId id, std::string_view name, const std::vector<NewArgument>& arguments,
               const TensorMeta& result, const Op& softmax) {
    Op fused = make_op(program_, program_.ops[id], name, arguments);
    fused.cost = {.seconds = softmax.cost.seconds, .is_estimated = true};
    take_over(fused, {.value = program_.ops[id].made[0], .meta = result});
    replacements_.emplace(id, std::move(fused));
  }

  Program& program_;
  Uses uses_;
  std::map<OpId, Op> replacements_;
};

}  // namespace

void fuse_cross_entropy(Program& program) {
  CrossEntropyFuser(program).run();
}

}  // namespace refleet::detail
