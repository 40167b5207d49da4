#include "passes/formula_builder.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tanh_backward.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "program/editing.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kFewestFusedElements = 4096;

/// As in "add", for "aten::add_.Tensor".
std::string_view stem_of(const Op& op) {
  constexpr std::string_view kPrefix = "aten::";
  const std::string_view name = op.handle->schema().name();
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size(), name.size() - kPrefix.size() -
                                                                     (name.ends_with('_') ? 1 : 0))
                                   : std::string_view();
}

std::optional<Term> simple_term(std::string_view stem) {
  static const std::unordered_map<std::string_view, Term> terms{
      {"add", Term::kAdd},      {"sub", Term::kSubtract},
      {"mul", Term::kMultiply}, {"div", Term::kDivide},
      {"neg", Term::kNegate},   {"relu", Term::kRelu},
      {"clone", Term::kCopy},   {"threshold_backward", Term::kGate}};
  const auto found = terms.find(stem);
  return found == terms.end() ? std::nullopt : std::optional(found->second);
}

/// A real number among the literals, if float32 holds it as ATen would take it.
std::optional<double> number_of(const c10::IValue& item) {
  const bool is_wrapped = item.isTensor() && item.toTensor().defined() &&
                          item.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  if (!is_wrapped && !item.isDouble() && !item.isInt()) {
    return std::nullopt;
  }
  const c10::Scalar scalar = is_wrapped ? item.toTensor().item() : item.toScalar();
  // A larger integer would be rounded twice on its way through a double.
  if (!scalar.isFloatingPoint() && (scalar.isComplex() || std::abs(scalar.toDouble()) > 0x1p52)) {
    return std::nullopt;
  }
  return scalar.toDouble();
}

/// Whether ATen's kernel fuses the product in 1 - y * y, which is up to the compiler that built it.
/// Nothing if its vector and scalar loops differ in that.
std::optional<bool> tanh_backward_contracts() {
  static const std::optional<bool> answer = []() -> std::optional<bool> {
    const KernelScope kernels;
    const at::Tensor all = at::arange(2062, at::dtype(at::kFloat).device(c10::kCPU)).sin();
    std::array matches{true, true};
    for (const at::Tensor& y : {all.slice(0, 0, 1031), all.slice(0, 0, all.numel(), 2)}) {
      const at::Tensor result = at::tanh_backward(y, y);
      const auto ys = y.accessor<const float, 1>();
      for (std::int64_t index = 0; index < y.numel(); ++index) {
        const float theirs = result.const_data_ptr<float>()[index];
        const volatile float square = ys[index] * ys[index];
        matches[0] = matches[0] && theirs == ys[index] * (1 - square);
        matches[1] = matches[1] && theirs == ys[index] * std::fma(-ys[index], ys[index], 1.F);
      }
    }
    return matches[0] == matches[1] ? std::nullopt : std::optional(matches[1]);
  }();
  return answer;
}

bool has_fusable_tensors(const Program& program, const Op& op) {
  const auto is_plain_float = [](const Operand& operand) {
    const Geometry& geometry = operand.ref.geometry;
    return operand.device.is_cpu() && geometry.dtype == at::kFloat && !geometry.negated;
  };
  return op.results.size() == 1 && op.made.size() == 1 && !op.operands.empty() &&
         op.results[0].geometry.dtype == at::kFloat &&
         op.results[0].geometry.numel() >= kFewestFusedElements &&
         is_whole_intermediate(program, op.results[0]) &&
         std::ranges::all_of(op.operands, is_plain_float) &&
         std::ranges::none_of(op.handle->schema().arguments(), &c10::Argument::is_out);
}

}  // namespace

bool is_fusable(const Program& program, const Op& op, bool exact) {
  if (!is_pure(op) || !has_fusable_tensors(program, op)) {
    return false;
  }
  const auto is_known = [&](int position) {
    return std::ranges::count(op.operands, position, &Operand::argument) > 0 ||
           number_of(op.arguments[position]).has_value();
  };
  const std::string_view stem = stem_of(op);
  if (stem == "neg" || stem == "relu" || stem == "clone") {
    return true;
  }
  if (op.arguments.size() < 2 || !is_known(0) || !is_known(1)) {
    return false;
  }
  if (stem == "addcmul") {
    return !exact && is_known(2) && number_of(op.arguments[3]) == 1;
  }
  if (stem == "pow") {
    const std::optional<double> exponent = number_of(op.arguments[1]);
    return exponent == 1 || exponent == 2 || exponent == 3;
  }
  if (stem == "tanh_backward") {
    return !exact || tanh_backward_contracts().has_value();
  }
  if (stem == "threshold_backward") {
    return number_of(op.arguments[2]) == 0;
  }
  if (stem == "add" || stem == "sub") {
    return number_of(op.arguments[2]) == 1;
  }
  return (stem == "mul" || stem == "div") && op.arguments.size() == 2;
}

FormulaBuilder::Slot FormulaBuilder::constant(double number) {
  constants_.push_back(number);
  return {.bank = Bank::kConstant, .index = std::ssize(constants_) - 1};
}

FormulaBuilder::Slot FormulaBuilder::tensor(const TensorRef& ref) {
  if (const auto result = results_.find(ref.value); result != results_.end()) {
    return result->second;
  }
  if (const Op* unpack = producer_of(program_, ref.value);
      unpack != nullptr && unpack->name == "refleet::unpack_mask" &&
      same_layout(ref.geometry, root_.results[0].geometry)) {
    masks_.push_back(unpack->operands[0].ref);
    mask_firsts_.push_back(unpack->arguments[1].toInt() + ref.geometry.offset);
    return {.bank = Bank::kMask, .index = std::ssize(masks_) - 1};
  }
  const std::int64_t index = std::ranges::find(inputs_, ref) - inputs_.begin();
  if (index == std::ssize(inputs_)) {
    inputs_.push_back(ref);
  }
  return {.bank = Bank::kInput, .index = index};
}

FormulaBuilder::Slot FormulaBuilder::argument(const Op& op, int position) {
  const NewArgument item = argument_of(op, position);
  const auto* ref = std::get_if<TensorRef>(&item);
  return ref != nullptr ? tensor(*ref) : constant(*number_of(op.arguments[position]));
}

FormulaBuilder::Slot FormulaBuilder::term(Term kind, Slot first, std::optional<Slot> second,
                                          std::optional<Slot> third) {
  terms_.push_back({kind, {first, second.value_or(first), third.value_or(first)}});
  return {.bank = Bank::kTerm, .index = std::ssize(terms_) - 1};
}

FormulaBuilder::Slot FormulaBuilder::terms_of(const Op& op) {
  const std::string_view stem = stem_of(op);
  const Slot x = argument(op, 0);
  if (const std::optional<Term> kind = simple_term(stem)) {
    return *kind < Term::kAdd ? term(*kind, x) : term(*kind, x, argument(op, 1));
  }
  if (stem == "pow") {
    const double exponent = *number_of(op.arguments[1]);
    const Slot power = term(exponent == 1 ? Term::kCopy : Term::kMultiply, x);
    return exponent == 3 ? term(Term::kMultiply, power, x) : power;
  }
  const Slot y = argument(op, 1);
  if (stem == "addcmul") {
    return term(Term::kMultiplyAdd, y, argument(op, 2), x);
  }
  const Slot one = constant(1);
  return term(Term::kMultiply, x,
              tanh_backward_contracts().value_or(true)
                  ? term(Term::kMultiplyAdd, term(Term::kNegate, y), y, one)
                  : term(Term::kSubtract, one, term(Term::kMultiply, y)));
}

void FormulaBuilder::add(const Op& op) {
  const Slot result = terms_of(op);
  results_[op.made[0]] = result;
}

Op FormulaBuilder::finish() const {
  const auto inputs = std::ssize(inputs_);
  const auto masks = std::ssize(masks_);
  const std::array<std::int64_t, 4> bank_starts{0, inputs, inputs + masks,
                                                inputs + masks + std::ssize(constants_)};
  std::vector<std::int64_t> terms;
  for (const auto& [kind, slots] : terms_) {
    terms.push_back(static_cast<std::int64_t>(kind));
    for (const Slot slot : slots) {
      terms.push_back(bank_starts.at(static_cast<std::size_t>(slot.bank)) + slot.index);
    }
  }
  const Geometry& result = root_.results[0].geometry;
  Op op = make_op(program_, root_, "refleet::fused",
                  {inputs_, masks_, mask_firsts_, constants_, terms, c10::IntArrayRef(result.sizes),
                   c10::IntArrayRef(result.strides)});
  op.seconds = root_.seconds;
  take_over(op, root_.results[0]);
  return op;
}

}  // namespace refleet::detail
