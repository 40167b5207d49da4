// Rewrites the ops that cannot be cut at their rows, or only at a few, as ops that can.
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "compile/passes/tiling/replacement.h"
#include "compile/passes/tiling/row_layouts.h"
#include "compile/passes/tiling/rows.h"
#include "ir/editing.h"
#include "ir/pieces.h"

namespace refleet::detail {
namespace {

/// Past this, softplus returns its operand, which is then right to the last bit of a float64.
constexpr double kSoftplusThreshold = 40;

bool pads_with_zeros(const Op& op) {
  return op.name() == "aten::slice_backward" || op.name() == "aten::select_backward";
}

bool joins_operands(const Op& op) {
  return pads_with_zeros(op) || op.name() == "aten::cat" || op.name() == "aten::stack";
}

std::int64_t joined_dimension(const Op& op) {
  return c10::maybe_wrap_dim(argument_named(op, "dim").toInt(),
                             std::ssize(op.results[0].meta.sizes));
}

/// For each operand of such an op, the slice of the result that it fills.
std::vector<TensorMeta> slices_of_result(const Op& op) {
  const at::Tensor result = make_dataless_tensor(c10::kCPU, op.results[0].meta);
  const std::int64_t dim = joined_dimension(op);
  const auto number = [&](std::string_view name) { return argument_named(op, name).toInt(); };
  const KernelScope kernels;
  std::vector<TensorMeta> slices;
  for (std::int64_t start = 0; const Operand& operand : op.operands) {
    const std::int64_t length = op.name() == "aten::cat" ? operand.ref.meta.sizes[dim] : 1;
    slices.push_back(
        TensorMeta::of(op.name() == "aten::slice_backward"
                           ? result.slice(dim, number("start"), number("end"), number("step"))
                       : op.name() == "aten::select_backward" ? result.select(dim, number("index"))
                       : op.name() == "aten::stack"           ? result.select(dim, start)
                                                              : result.narrow(dim, start, length)));
    start += length;
  }
  return slices;
}

class Decomposer {
 public:
  Decomposer(Program& program, OpProfiler& profiler, std::int64_t large_bytes)
      : program_(program),
        profiler_(profiler),
        large_bytes_(large_bytes),
        uses_(program),
        layouts_(program, uses_, large_bytes) {}

  bool replace(const Op& op, std::vector<Op>& ops) {
    const auto is_large = [&](const TensorRef& ref) {
      return ref.value != kNone && program_.counted_bytes(ref.value) > large_bytes_;
    };
    const bool makes_large = std::ranges::any_of(op.results, is_large);
    const bool reads_large = !op.operands.empty() && is_large(op.operands[0].ref) &&
                             producer_of(program_, op.operands[0].ref.value) != nullptr;
    const std::optional<Axes> axes =
        is_pure(op) && (makes_large || reads_large) ? axes_of(op) : std::nullopt;
    if (!axes) {
      return false;
    }
    Replacement replacement(program_, op, ops);
    if (axes->adds_up) {
      return makes_large && (copy_into_slices(op, replacement) || add_to_slice(op, replacement));
    }
    return log_sigmoid(op, replacement, ops) || identity_matrix(op, *axes, replacement) ||
           index_by_tile(op, replacement) || reduce_in_two_steps(op, replacement);
  }

 private:
  /// Whether the op joins its operands along the rows, with too few rows further out to cut there.
  [[nodiscard]] bool joins_rows(const Op& op) const {
    if (!joins_operands(op) || !is_whole_intermediate(program_, op.results[0]) || !axes_of(op)) {
      return false;
    }
    const TensorMeta result = layouts_.of(op.results[0]);
    const std::int64_t dim = joined_dimension(op);
    return result.sizes[dim] == 1 ||
           (result.strides[dim] > 1 &&
            result.numel() / (result.sizes[dim] * result.strides[dim]) < kMaxTiles);
  }

  bool copy_into_slices(const Op& op, Replacement& replacement) const {
    if (!joins_rows(op)) {
      return false;
    }
    const std::vector<TensorMeta> slices = slices_of_result(op);
    const bool has_gaps = pads_with_zeros(op) && slices[0].numel() < op.results[0].meta.numel();
    ValueId value = replacement.allocate(op.results[0].meta, has_gaps).value;
    for (std::size_t index = 0; index < slices.size(); ++index) {
      value = replacement.write("aten::copy_", {.value = value, .meta = slices[index]},
                                op.operands[index].ref);
    }
    replacement.rename(op.results[0]);
    return true;
  }

  /// `x + slice_backward(g)` becomes `x[slice] += g`. A loop over n slices would otherwise fill and
  /// add n whole tensors.
  bool add_to_slice(const Op& op, Replacement& replacement) const {
    if ((op.name() != "aten::add.Tensor" && op.name() != "aten::add_.Tensor") ||
        op.operands.size() != 2 || !argument_named(op, "alpha").toScalar().equal(1) ||
        op.operands[0].ref.value == op.operands[1].ref.value) {
      return false;
    }
    const TensorRef& sum = op.results[0];
    const auto lies_like_sum = [&](const Operand& operand) {
      return is_whole_intermediate(program_, operand.ref) &&
             same_layout(operand.ref.meta, sum.meta);
    };
    if (!std::ranges::all_of(op.operands, lies_like_sum)) {
      return false;
    }
    for (const std::size_t side : {1, 0}) {
      const Op* padding = producer_of(program_, op.operands[side].ref.value);
      if (pads_with_zeros(*padding) && same_layout(padding->results[0].meta, sum.meta) &&
          joins_rows(*padding)) {
        replacement.write(
            "aten::add_.Tensor",
            {.value = op.operands[1 - side].ref.value, .meta = slices_of_result(*padding)[0]},
            padding->operands[0].ref);
        replacement.rename(sum);
        return true;
      }
    }
    return false;
  }

  /// logsigmoid(x) is softplus(x, beta=-1), which needs no buffer for its backward.
  bool log_sigmoid(const Op& op, Replacement& replacement, std::vector<Op>& ops) const {
    if (op.name() == "aten::log_sigmoid_forward") {
      if (op.results[1].value != kNone) {
        Op only_buffer = op;
        only_buffer.made.clear();
        only_buffer.results.clear();
        replacement.append(op.results[0].meta, std::move(only_buffer));
        ops.back().made.push_back(op.results[1].value);
        ops.back().results.push_back(op.results[1]);
      }
      replacement.append(profiler_, replacement.call("aten::softplus",
                                                     {op.operands[0].ref, -1, kSoftplusThreshold}));
    } else if (op.name() == "aten::log_sigmoid_backward") {
      replacement.append(profiler_, replacement.call("aten::softplus_backward",
                                                     {op.operands[0].ref, op.operands[1].ref, -1,
                                                      kSoftplusThreshold}));
    } else {
      return false;
    }
    replacement.finish(op.results[0]);
    return true;
  }

  static TensorRef positions(std::int64_t count, Replacement& replacement) {
    return replacement.append(contiguous_meta(at::kLong, {count}), "aten::arange",
                              {count, at::kLong, c10::kStrided, replacement.device()});
  }

  static bool identity_matrix(const Op& op, const Axes& axes, Replacement& replacement) {
    if (op.call().handle.schema().name() != "aten::eye") {
      return false;
    }
    TensorRef rows = positions(axes.sizes[0], replacement);
    rows.meta = contiguous_meta(at::kLong, {axes.sizes[0], 1});
    const TensorRef columns = positions(axes.sizes.back(), replacement);
    replacement.append(contiguous_meta(at::kBool, op.results[0].meta.sizes), "aten::eq.Tensor",
                       {rows, columns});
    replacement.finish(op.results[0]);
    return true;
  }

  /// In `x[rows, columns]` and its backward any index may point into any tile, so each tile takes
  /// those that are its own.
  bool index_by_tile(const Op& op, Replacement& replacement) const {
    const bool reads = op.name() == "aten::index.Tensor";
    const bool adds = (op.name() == "aten::index_put" || op.name() == "aten::index_put_" ||
                       op.name() == "aten::_index_put_impl_") &&
                      argument_named(op, "accumulate").toBool();
    const TensorRef& whole = op.operands.empty() ? op.results[0] : op.operands[0].ref;
    const auto is_beside_it = [&](const Operand& operand) {
      return operand.device == replacement.device();
    };
    if ((!reads && !adds) || !std::ranges::all_of(op.operands, is_beside_it) ||
        (reads && op.results[0].meta.numel() * kMaxTiles > whole.meta.numel()) ||
        (adds && (op.operands.back().argument != 2 || !is_contiguous(whole.meta) ||
                  !is_whole_intermediate(program_, whole)))) {
      return false;
    }
    std::vector<TensorRef> all_positions;
    std::vector<TensorRef> indices;
    for (const Operand& index : std::span(op.operands).subspan(1, whole.meta.sizes.size())) {
      all_positions.push_back(positions(whole.meta.sizes[index.element], replacement));
      indices.push_back(replacement.append(contiguous_meta(at::kLong, index.ref.meta.sizes),
                                           "refleet::checked_index",
                                           {all_positions.back(), index.ref}));
    }
    if (reads) {
      replacement.append(contiguous_meta(whole.meta.dtype, op.results[0].meta.sizes),
                         "refleet::index_tile", {whole, all_positions, indices});
    } else {
      replacement.append(whole.meta, "refleet::index_add_tile",
                         {whole, all_positions, indices, op.operands.back().ref});
    }
    replacement.finish(op.results[0]);
    return true;
  }

  /// `x.max()` is the maximum of the rows' maxima.
  bool reduce_in_two_steps(const Op& op, Replacement& replacement) const {
    static const std::map<std::string_view, std::string_view> by_row{
        {"aten::max", "aten::amax"},           {"aten::amax", "aten::amax"},
        {"aten::min", "aten::amin"},           {"aten::amin", "aten::amin"},
        {"aten::any", "aten::any.dims"},       {"aten::_is_any_true", "aten::any.dims"},
        {"aten::all", "aten::all.dims"},       {"aten::_is_all_true", "aten::all.dims"},
        {"aten::logsumexp", "aten::logsumexp"}};
    const auto first = by_row.find(op.call().handle.schema().name());
    if (first == by_row.end()) {
      return false;
    }
    const TensorRef& operand = op.operands[0].ref;
    const AxisMap order = storage_order(layouts_.of(operand));
    if (order.size() < 2) {
      return false;
    }
    c10::DimVector sizes = operand.meta.sizes;
    sizes[order.back()] = 1;
    const TensorRef rows =
        replacement.append(contiguous_meta(op.results[0].meta.dtype, sizes), first->second,
                           {operand, std::vector<std::int64_t>{order.back()}, true});
    Op second = op;
    second.operands[0].ref = rows;
    second.cost = {.is_estimated = true};
    second.made.clear();
    second.results.clear();
    replacement.append(op.results[0].meta, std::move(second));
    replacement.rename(op.results[0]);
    return true;
  }

  Program& program_;
  OpProfiler& profiler_;
  std::int64_t large_bytes_;
  Uses uses_;
  RowLayouts layouts_;
};

}  // namespace

void decompose(Program& program, OpProfiler& profiler, std::int64_t large_bytes) {
  Decomposer decomposer(program, profiler, large_bytes);
  replace_ops(program,
              [&](const Op& op, std::vector<Op>& ops) { return decomposer.replace(op, ops); });
  dce(program);
}

}  // namespace refleet::detail
