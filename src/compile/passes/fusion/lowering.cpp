#include "compile/passes/fusion/lowering.h"

#include <ATen/core/Reduction.h>
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "compile/passes/fusion/op_writer.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {
namespace lowering {

using enum ScalarOp;

/// A rule lowers one op, and returns the node of its first result.
using Rule = int (*)(OpWriter&);

constexpr int kBitsPerByte = 8;

/// One scalar op on the arguments at these positions.
template <ScalarOp kOp, int... kPositions>
int direct(OpWriter& w) {
  return w.step(kOp, w.argument(kPositions)...);
}

/// first + sign * alpha * second
template <int kFirst, int kSecond, int kSign>
int add(OpWriter& w) {
  const std::optional<double> alpha = w.number(2);
  w.require(alpha.has_value());
  const int first = w.argument(kFirst);
  const int second = w.argument(kSecond);
  return alpha == 1 ? w.step(kSign > 0 ? kAdd : kSubtract, first, second)
                    : w.multiply_add(w.scalar(kSign * alpha.value_or(1)), second, first);
}

int divide(OpWriter& w) {
  using enum Rounding::Division;
  w.require(w.op().call().arguments.size() == 2);
  const std::optional<double> divisor = w.number(1);
  if (!divisor || w.rounding().division == kTrue) {
    return direct<kDivide, 0, 1>(w);
  }
  return w.step(
      kMultiply, w.argument(0),
      w.constant(w.rounding().division == kByFloatReciprocal ? 1 / static_cast<float>(*divisor)
                                                             : 1 / *divisor));
}

int power(OpWriter& w) {
  const double exponent = w.number(1).value_or(0);
  const int x = w.argument(0);
  if (exponent == 2 || exponent == 3 || exponent == -2) {
    const int square = w.step(kMultiply, x, x);
    return exponent == 2   ? square
           : exponent == 3 ? w.step(kMultiply, square, x)
                           : w.step(kDivide, w.constant(1), square);
  }
  if (exponent == 0.5 || exponent == -0.5) {
    return w.step(exponent > 0 ? kSqrt : kRsqrt, x);
  }
  w.require(exponent == 1 || exponent == -1);
  return exponent == 1 ? x : w.step(kDivide, w.constant(1), x);
}

int reciprocal(OpWriter& w) {
  return w.step(kDivide, w.constant(1), w.argument(0));
}

int addcmul(OpWriter& w) {
  const int left = w.argument(1);
  const int right = w.argument(2);
  return w.number(3) == 1
             ? w.multiply_add(left, right, w.argument(0))
             : w.multiply_add(w.argument(3), w.step(kMultiply, left, right), w.argument(0));
}

int relu(OpWriter& w) {
  const int positive = direct<kRelu, 0>(w);
  return w.rounding().clears_sign_of_zero ? w.step(kAdd, positive, w.constant(0)) : positive;
}

int threshold_backward(OpWriter& w) {
  w.require(w.number(2) == 0);
  return direct<kGate, 0, 1>(w);
}

int tanh_backward(OpWriter& w) {
  const int y = w.argument(1);
  return w.step(kMultiply, w.argument(0), w.multiply_add(w.step(kNegate, y), y, w.constant(1)));
}

int sigmoid_backward(OpWriter& w) {
  const int y = w.argument(1);
  return w.step(kMultiply, w.step(kMultiply, w.argument(0), w.step(kSubtract, w.constant(1), y)),
                y);
}

template <Rule kWithTanh, Rule kWithErf>
int gelu(OpWriter& w) {
  return argument_named(w.op(), "approximate").toStringRef() == "tanh" ? kWithTanh(w) : kWithErf(w);
}

int dropout_backward(OpWriter& w) {
  return w.step(kMultiply, direct<kMultiply, 0, 1>(w), w.argument(2));
}

int copy(OpWriter& w) {
  return w.argument(0);
}

int axis_of(const OpWriter& w) {
  return static_cast<int>(
      c10::maybe_wrap_dim(argument_named(w.op(), "dim").toInt(), std::ssize(w.sizes())));
}

int cat(OpWriter& w) {
  constexpr std::size_t kMaxPieces = 8;
  w.require(w.op().operands.size() <= kMaxPieces);
  FusedExpr::Range range{.axis = axis_of(w)};
  int whole = w.constant(0);
  for (const Operand& operand : w.op().operands) {
    if (operand.ref.meta.numel() > 0) {
      range.first = range.end;
      range.end += operand.ref.meta.sizes[range.axis];
      whole = w.piece(operand, range, whole);
    }
  }
  w.require(range.end == w.sizes()[range.axis]);
  return whole;
}

int slice_backward(OpWriter& w) {
  const int axis = axis_of(w);
  const auto position = [&](std::string_view name) {
    const std::int64_t given = argument_named(w.op(), name).toInt();
    return std::clamp<std::int64_t>(given < 0 ? given + w.sizes()[axis] : given, 0,
                                    w.sizes()[axis]);
  };
  w.require(argument_named(w.op(), "step").toInt() == 1);
  return w.piece(w.op().operands[0],
                 {.axis = axis, .first = position("start"), .end = position("end")}, w.constant(0));
}

/// The operand has one byte for each row of 8 results.
int unpack_bits(OpWriter& w) {
  w.require_rows(-1);
  return w.step(kBit, w.per_row(0), w.column());
}

int pack_bits(OpWriter& w) {
  w.require_rows(-1);
  int weight = w.constant(1);
  for (int bit = 1; bit < kBitsPerByte; ++bit) {
    weight =
        w.step(kSelect, w.step(kEqual, w.column(), w.constant(bit)), w.constant(1 << bit), weight);
  }
  return w.step(kSum, w.step(kMultiply, w.argument(0), weight));
}

int row_mean(OpWriter& w, int x) {
  return w.step(kDivide, w.step(kSum, x), w.constant(static_cast<double>(w.sizes().back())));
}

template <bool kIsMean>
int reduce(OpWriter& w) {
  const std::vector<c10::IValue>& arguments = w.op().call().arguments;
  const bool has_dim =
      arguments.size() > 2 && arguments[1].isList() && arguments[1].toListRef().size() == 1;
  w.require(has_dim);
  w.require_rows(has_dim ? arguments[1].toIntVector()[0] : -1);
  return kIsMean ? row_mean(w, w.argument(0)) : w.step(kSum, w.argument(0));
}

int minus_row_max(OpWriter& w) {
  w.require_rows(axis_of(w));
  const int x = w.argument(0);
  return w.step(kSubtract, x, w.step(kMax, x));
}

int softmax(OpWriter& w) {
  const int exponential = w.step(kExp, minus_row_max(w));
  return w.step(kMultiply, exponential, w.step(kDivide, w.constant(1), w.step(kSum, exponential)));
}

int log_softmax(OpWriter& w) {
  const int shifted = minus_row_max(w);
  return w.step(kSubtract, shifted, w.step(kLog, w.step(kSum, w.step(kExp, shifted))));
}

int softmax_backward(OpWriter& w) {
  w.require_rows(axis_of(w));
  return w.step(kMultiply, w.argument(1),
                w.step(kSubtract, w.argument(0), w.step(kSum, direct<kMultiply, 0, 1>(w))));
}

int log_softmax_backward(OpWriter& w) {
  w.require_rows(axis_of(w));
  const int gradient = w.argument(0);
  return w.multiply_add(w.step(kExp, w.argument(1)), w.step(kNegate, w.step(kSum, gradient)),
                        gradient);
}

/// `value` in the column of the row's class, and 0 in the others.
int at_target(OpWriter& w, int target_position, int value) {
  w.require(w.sizes().size() == 2 && w.operand(target_position + 1) == nullptr);
  const int target = w.per_row(target_position);
  const int ignored =
      w.constant(static_cast<double>(argument_named(w.op(), "ignore_index").toInt()));
  const int column = w.step(kSelect, w.step(kEqual, target, ignored), w.constant(-1), target);
  return w.step(kSelect, w.step(kEqual, w.column(), column), value, w.constant(0));
}

int nll_loss(OpWriter& w) {
  w.require_rows(-1);
  w.require(argument_named(w.op(), "reduction").toInt() == at::Reduction::None);
  return w.step(kSum, at_target(w, 1, direct<kNegate, 0>(w)));
}

int nll_loss_backward(OpWriter& w) {
  constexpr int kTotalWeight = 6;
  w.require_rows(-1);
  int gradient = w.per_row(0);
  if (argument_named(w.op(), "reduction").toInt() == at::Reduction::Mean) {
    gradient = w.step(kDivide, gradient, w.per_row(kTotalWeight));
  }
  return at_target(w, 2, w.step(kNegate, gradient));
}

void require_norm_of_rows(OpWriter& w) {
  w.require(argument_named(w.op(), "normalized_shape").toListRef().size() == 1);
  w.require_rows(-1);
}

int times_weight(OpWriter& w, int x, int position) {
  return w.operand(position) == nullptr ? x : w.step(kMultiply, x, w.argument(position));
}

int layer_norm(OpWriter& w) {
  require_norm_of_rows(w);
  const int mean = row_mean(w, w.argument(0));
  const int centered = w.step(kSubtract, w.argument(0), mean);
  const int variance = row_mean(w, w.step(kMultiply, centered, centered));
  const int scale = w.step(kRsqrt, w.step(kAdd, variance, w.argument(4)));
  const int scaled = times_weight(w, w.step(kMultiply, centered, scale), 2);
  w.further_results({mean, scale});
  return w.operand(3) == nullptr ? scaled : w.step(kAdd, scaled, w.argument(3));
}

/// Lowers only the input's gradient. The other two are sums down columns, which we cannot fuse.
int layer_norm_backward(OpWriter& w) {
  constexpr int kWeight = 5;
  require_norm_of_rows(w);
  const int scale = w.per_row(4);
  const int normalized = w.step(kMultiply, w.step(kSubtract, w.argument(1), w.per_row(3)), scale);
  const int gradient = times_weight(w, w.argument(0), kWeight);
  const int along = row_mean(w, w.step(kMultiply, gradient, normalized));
  return w.step(kMultiply, scale,
                w.multiply_add(normalized, w.step(kNegate, along),
                               w.step(kSubtract, gradient, row_mean(w, gradient))));
}

struct RuleEntry {
  Rule rule = nullptr;
  bool has_one_rounding = false;
  /// The kernel iterates over the first operand's shape, and not the result's.
  bool reduces = false;
};

/// The op's rule, or null if it has none. One entry serves all overloads, in place or not.
const RuleEntry* entry_for(const Op& op) {
  static const std::unordered_map<std::string_view, RuleEntry> entries{
      {"aten::add", {.rule = add<0, 1, 1>}},
      {"aten::sub", {.rule = add<0, 1, -1>}},
      {"aten::rsub", {.rule = add<1, 0, -1>}},
      {"aten::mul", {.rule = direct<kMultiply, 0, 1>}},
      {"aten::div", {.rule = divide}},
      {"aten::pow", {.rule = power}},
      {"aten::reciprocal", {.rule = reciprocal}},
      {"aten::addcmul", {.rule = addcmul}},
      {"aten::neg", {.rule = direct<kNegate, 0>}},
      {"aten::exp", {.rule = direct<kExp, 0>}},
      {"aten::log", {.rule = direct<kLog, 0>}},
      {"aten::sqrt", {.rule = direct<kSqrt, 0>}},
      {"aten::rsqrt", {.rule = direct<kRsqrt, 0>}},
      {"aten::sin", {.rule = direct<kSin, 0>}},
      {"aten::cos", {.rule = direct<kCos, 0>}},
      {"aten::erf", {.rule = direct<kErf, 0>}},
      {"aten::relu", {.rule = relu}},
      {"aten::threshold_backward", {.rule = threshold_backward}},
      {"aten::tanh", {.rule = direct<kTanh, 0>}},
      {"aten::tanh_backward", {.rule = tanh_backward}},
      {"aten::sigmoid", {.rule = direct<kSigmoid, 0>}},
      {"aten::sigmoid_backward", {.rule = sigmoid_backward}},
      {"aten::silu", {.rule = direct<kSilu, 0>}},
      {"aten::silu_backward", {.rule = direct<kSiluBackward, 0, 1>}},
      {"aten::gelu", {.rule = gelu<direct<kGeluTanh, 0>, direct<kGelu, 0>>}},
      {"aten::gelu_backward",
       {.rule = gelu<direct<kGeluTanhBackward, 0, 1>, direct<kGeluBackward, 0, 1>>}},
      {"aten::native_dropout_backward", {.rule = dropout_backward}},
      {"aten::where", {.rule = direct<kSelect, 0, 1, 2>}},
      {"aten::masked_fill", {.rule = direct<kSelect, 1, 2, 0>}},
      {"aten::clone", {.rule = copy, .has_one_rounding = true}},
      {"aten::_to_copy", {.rule = copy, .has_one_rounding = true}},
      {"aten::cat", {.rule = cat, .has_one_rounding = true}},
      {"aten::slice_backward", {.rule = slice_backward, .has_one_rounding = true}},
      {"aten::nll_loss_backward", {.rule = nll_loss_backward, .has_one_rounding = true}},
      {"refleet::unpack_bits", {.rule = unpack_bits, .has_one_rounding = true}},
      {"refleet::pack_bits", {.rule = pack_bits, .has_one_rounding = true, .reduces = true}},
      {"aten::sum", {.rule = reduce<false>, .reduces = true}},
      {"aten::mean", {.rule = reduce<true>, .reduces = true}},
      {"aten::nll_loss_forward", {.rule = nll_loss, .reduces = true}},
      {"aten::_softmax", {.rule = softmax}},
      {"aten::_softmax_backward_data", {.rule = softmax_backward}},
      {"aten::_log_softmax", {.rule = log_softmax}},
      {"aten::_log_softmax_backward_data", {.rule = log_softmax_backward}},
      {"aten::native_layer_norm", {.rule = layer_norm}},
      {"aten::native_layer_norm_backward", {.rule = layer_norm_backward}}};
  std::string_view name = op.call().handle.schema().name();
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  const auto found = entries.find(name);
  return found == entries.end() ? nullptr : &found->second;
}

}  // namespace lowering
}  // namespace

std::optional<BoundExpr> lower_op(const Op& op, bool exact, const Rounding& rounding) {
  const lowering::RuleEntry* entry = lowering::entry_for(op);
  if (entry == nullptr || op.operands.empty() || op.results.empty() ||
      std::ranges::any_of(op.call().handle.schema().arguments(), &c10::Argument::is_out)) {
    return std::nullopt;
  }
  const TensorMeta& result = op.results[0].meta;
  const TensorMeta& space = entry->reduces ? op.operands[0].ref.meta : result;
  if (op.results[0].value == kNone || space.numel() == 0 ||
      !(is_fusable_dtype(result.dtype) || op.name().ends_with("pack_bits"))) {
    return std::nullopt;
  }
  OpWriter writer(op, exact, rounding, space.sizes);
  return writer.finish(entry->rule(writer));
}

bool has_one_rounding(const Op& op) {
  return lowering::entry_for(op)->has_one_rounding;
}

}  // namespace refleet::detail
