#include "backend/reference.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <random>

namespace refleet::detail {
namespace {

/// Shrinking keeps sizes and strides modulo this, since that decides a kernel's vector width.
constexpr std::int64_t kMaxWidth = 8;
constexpr std::int64_t kSampleColumns = 512;
constexpr std::int64_t kSampleRows = 3;

at::Tensor apply_with_aten(ScalarOp op, const at::Tensor& a, const at::Tensor& b,
                           const at::Tensor& c) {
  using enum ScalarOp;
  static const std::map<ScalarOp, at::Tensor (at::Tensor::*)() const> methods{
      {kNegate, &at::Tensor::neg},     {kExp, &at::Tensor::exp},     {kLog, &at::Tensor::log},
      {kSqrt, &at::Tensor::sqrt},      {kRsqrt, &at::Tensor::rsqrt}, {kSin, &at::Tensor::sin},
      {kCos, &at::Tensor::cos},        {kTanh, &at::Tensor::tanh},   {kErf, &at::Tensor::erf},
      {kSigmoid, &at::Tensor::sigmoid}};
  if (const auto method = methods.find(op); method != methods.end()) {
    return (a.*method->second)();
  }
  switch (op) {
    case kRelu:
      return at::where(a.lt(0), 0, a);
    case kAdd:
      return a.add(b);
    case kSubtract:
      return a.sub(b);
    case kMultiply:
      return a.mul(b);
    case kDivide:
      return a.div(b);
    case kGate:
      return at::where(b.le(0), 0, a);
    case kMultiplyAdd:
      return a.to(at::kDouble).mul(b.to(at::kDouble)).add(c.to(at::kDouble)).to(at::kFloat);
    case kEqual:
      return a.eq(b);
    case kSelect:
      return at::where(a.ne(0), b, c);
    case kBit:
      return a.to(at::kInt).__rshift__(b.to(at::kInt).bitwise_and(7)).bitwise_and(1);
    case kSilu:
      return at::silu(a);
    case kGelu:
      return at::gelu(a);
    case kGeluTanh:
      return at::gelu(a, "tanh");
    case kSiluBackward:
      return at::silu_backward(a, b);
    case kGeluBackward:
      return at::gelu_backward(a, b);
    case kGeluTanhBackward:
      return at::gelu_backward(a, b, "tanh");
    case kSum:
      return a.sum(-1, /*keepdim=*/true);
    case kMax:
      return a.amax(-1, /*keepdim=*/true);
    default:
      return a;
  }
}

/// `value` within the ranges, and 0 outside them.
at::Tensor placed(const FusedExpr& expr, std::span<const int> ranges, const at::Tensor& value) {
  const at::Tensor whole = at::zeros(expr.sizes, value.options());
  at::Tensor part = whole;
  for (const int index : ranges) {
    const auto& [axis, first, end] = expr.ranges[index];
    part = part.slice(axis, first, end);
  }
  part.copy_(value);
  return whole;
}

/// Shortens each section of the axis that lies between two ends of ranges.
void shrink_axis(FusedExpr& expr, int axis) {
  std::map<std::int64_t, std::int64_t> ends{{0, 0}, {expr.sizes[axis], 0}};
  for (const FusedExpr::Range& range : expr.ranges) {
    if (range.axis == axis) {
      ends.insert({{range.first, 0}, {range.end, 0}});
    }
  }
  const bool is_last = axis + 1 == std::ssize(expr.sizes);
  for (auto end = std::next(ends.begin()); end != ends.end(); ++end) {
    const std::int64_t length = end->first - std::prev(end)->first;
    end->second = std::prev(end)->second +
                  std::min(length, is_last ? kSampleColumns + (length % kMaxWidth) : kSampleRows);
  }
  for (FusedExpr::Range& range : expr.ranges) {
    if (range.axis == axis) {
      range = {.axis = axis, .first = ends[range.first], .end = ends[range.end]};
    }
  }
  expr.sizes[axis] = ends.rbegin()->second;
}

}  // namespace

std::vector<at::Tensor> evaluate_with_aten(const FusedExpr& expr,
                                           std::span<const at::Tensor> inputs, c10::Device device) {
  const auto floats = at::dtype(at::kFloat).device(device);
  std::vector<at::Tensor> values;
  for (const auto& [op, dtype, operands, index] : expr.nodes) {
    const auto operand = [&](std::size_t place) {
      return place < operands.size() ? values[operands[place]] : at::Tensor();
    };
    at::Tensor value;
    if (op == ScalarOp::kLoad) {
      value = placed(expr, expr.loads[index].ranges, inputs[index]);
    } else if (op == ScalarOp::kConstant) {
      value = at::full({}, expr.constants[index], floats);
    } else if (op == ScalarOp::kColumn) {
      value = at::arange(expr.sizes.back(), floats);
    } else if (op == ScalarOp::kInside) {
      value = placed(expr, {&index, 1}, at::full({}, 1, floats));
    } else {
      value = apply_with_aten(op, operand(0), operand(1), operand(2));
    }
    values.push_back(value.to(dtype).to(at::kFloat).expand(expr.sizes));
  }
  std::vector<at::Tensor> results;
  results.reserve(expr.results.size());
  for (const auto& [node, meta, is_per_row] : expr.results) {
    results.push_back(
        (is_per_row ? values[node].select(-1, 0) : values[node]).to(meta.dtype).flatten());
  }
  return results;
}

FusedExpr shrunk(const FusedExpr& expr) {
  FusedExpr small = expr;
  for (int axis = 0; axis < std::ssize(expr.sizes); ++axis) {
    shrink_axis(small, axis);
  }
  for (FusedExpr::Load& load : small.loads) {
    std::int64_t extent = 1;
    for (std::size_t axis = load.strides.size(); axis-- > 0;) {
      std::int64_t& stride = load.strides[axis];
      if (stride > 1) {
        stride = at::round_up(extent, kMaxWidth) + (stride % kMaxWidth);
      }
      extent += stride * (small.sizes[axis] - 1);
    }
  }
  for (auto& [node, meta, is_per_row] : small.results) {
    meta.sizes = {small.numel() / (is_per_row ? small.sizes.back() : 1)};
    meta.strides = {1};
  }
  return small;
}

at::Tensor sample_tensor(c10::Device device, const TensorMeta& meta, int seed,
                         bool with_edge_cases) {
  using Limits = std::numeric_limits<float>;
  static constexpr std::array kSpecial{
      0.F, -0.F, 1.F, Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(), 1e-40F, 3e38F};
  const auto numel = static_cast<std::int64_t>(meta.extent_bytes() / c10::elementSize(meta.dtype));
  const at::Tensor numbers = at::empty({numel}, at::dtype(at::kFloat).device(c10::kCPU));
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> unit(-1, 1);
  for (float& number : std::span(numbers.mutable_data_ptr<float>(), numel)) {
    if (!c10::isFloatingType(meta.dtype)) {
      number = static_cast<float>(random() % (meta.dtype == at::kBool ? 2 : 32));
    } else if (!with_edge_cases) {
      number = 1 + (unit(random) / 2);
    } else if (random() % 32 == 0) {
      number = kSpecial.at(random() % kSpecial.size());
    } else {
      number = std::ldexp(unit(random), static_cast<int>(random() % 8) - 3);
    }
  }
  return make_tensor(numbers.to(meta.dtype).to(device).storage(), meta);
}

bool same_bits(const at::Tensor& left, const at::Tensor& right) {
  const auto floats = [](const at::Tensor& tensor) {
    return tensor.cpu().to(at::kFloat).contiguous();
  };
  const auto elements = [](const at::Tensor& tensor) {
    return std::span(tensor.const_data_ptr<float>(), tensor.numel());
  };
  return std::ranges::equal(elements(floats(left)), elements(floats(right)), [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  });
}

}  // namespace refleet::detail
