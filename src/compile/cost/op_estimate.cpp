#include "compile/cost/op_estimate.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace refleet::detail {
namespace {

/// In seconds.
struct WorkRates {
  double per_op;
  double per_byte;
  double per_multiply_add;
  double per_byte_of_random_op;
};

constexpr WorkRates kHostRates{
    .per_op = 5e-6, .per_byte = 1e-10, .per_multiply_add = 4e-11, .per_byte_of_random_op = 8e-10};
constexpr WorkRates kDeviceRates{
    .per_op = 5e-6, .per_byte = 5e-13, .per_multiply_add = 5e-15, .per_byte_of_random_op = 5e-13};

constexpr auto kMatrixProducts = std::to_array<std::string_view>(
    {"aten::mm", "aten::mm.dtype", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm",
     "aten::baddbmm_", "refleet::add_product_"});

/// Zero for an op whose time goes into moving its bytes.
double multiply_adds_of(const Op& op) {
  if (op.operands.size() < 2 || op.results.empty()) {
    return 0;
  }
  const auto numel = [](const TensorRef& ref) { return static_cast<double>(ref.meta.numel()); };
  if (is_matrix_product(op)) {
    return numel(op.operands[op.operands.size() - 2].ref) *
           static_cast<double>(op.operands.back().ref.meta.sizes.back());
  }
  // A backward op takes its result's gradient first, and then forward's operands.
  const bool is_backward = op.name().find("backward") != std::string::npos;
  const TensorRef& second = op.operands[is_backward && op.operands.size() > 2 ? 2 : 1].ref;
  const c10::DimVector& sizes = second.meta.sizes;
  if (sizes.size() < 2 || second.meta.numel() == 0) {
    return 0;
  }
  if (op.has(OpFact::kConvolution)) {
    const double gradients =
        is_backward && op.results[0].value != kNone && op.results[1].value != kNone ? 2 : 1;
    return gradients * numel(is_backward ? op.operands[0].ref : op.results[0]) * numel(second) /
           static_cast<double>(sizes[0]);
  }
  const double products = is_backward ? 5 : 2;
  return op.has(OpFact::kFusedAttention)
             ? products * numel(op.operands[0].ref) * static_cast<double>(sizes[sizes.size() - 2])
             : 0;
}

/// A broadcast tensor has more elements than it reads.
std::int64_t bytes_moved_by(const TensorRef& ref) {
  const auto element = static_cast<std::int64_t>(c10::elementSize(ref.meta.dtype));
  return ref.value == kNone ? 0
                            : std::min(ref.meta.numel() * element,
                                       ref.meta.extent_bytes() - (ref.meta.offset * element));
}

const WorkRates& rates_of(c10::Device device) {
  return device.is_cpu() ? kHostRates : kDeviceRates;
}

}  // namespace

bool is_matrix_product(const Op& op) {
  return std::ranges::count(kMatrixProducts, op.name()) > 0;
}

double estimated_seconds(const Op& op, c10::Device device) {
  const WorkRates& rates = rates_of(device);
  std::int64_t bytes = 0;
  for (const Operand& operand : op.operands) {
    bytes += bytes_moved_by(operand.ref);
  }
  for (const TensorRef& result : op.results) {
    bytes += bytes_moved_by(result);
  }
  return rates.per_op + (rates.per_multiply_add * multiply_adds_of(op)) +
         ((op.rng() != nullptr ? rates.per_byte_of_random_op : rates.per_byte) *
          static_cast<double>(bytes));
}

double estimated_copy_seconds(std::int64_t bytes, c10::Device device) {
  return 2 * rates_of(device).per_byte * static_cast<double>(bytes);
}

}  // namespace refleet::detail
