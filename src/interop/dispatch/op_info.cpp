#include "interop/dispatch/op_info.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

namespace refleet::detail {
namespace {

/// Names without "aten::". One that ends in '*' stands for all that start with the rest.
const std::map<OpFact, std::vector<std::string_view>>& op_facts() {
  using enum OpFact;
  // Never destroyed, since another thread may still run ops while the process exits.
  static const auto& facts = *new std::map<OpFact, std::vector<std::string_view>>{
      {kHidesRngState, {"_cudnn_rnn", "_cudnn_init_dropout_state"}},
      {kLiftsConstant, {"lift_fresh"}},
      {kOnlyAllocates,
       {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty",
        "new_empty_strided"}},
      {kIgnoresData,
       {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones",
        "new_full", "is_same_size", "_fused_sdp_choice", "_has_same_storage_numel"}},
      {kRecordsStream, {"record_stream"}},
      {kResizes, {"resize*"}},
      {kUndeclaredView, {"_unsafe_view", "unsafe_split*"}},
      {kFusedAttention, {"_scaled_dot_product_*"}},
      {kAssertsOnValues,
       {"_assert*", "bernoulli*", "binary_cross_entropy", "binary_cross_entropy_backward",
        "binomial*", "multinomial*", "normal*", "poisson*"}},
      {kTakesAnyIntegers, {"_scaled_dot_product_*", "max_pool*"}},
      {kSoftmax,
       {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}},
      {kConvolution, {"convolution*"}},
      {kBatchNorm, {"native_batch_norm*"}}};
  return facts;
}

bool declares_write(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

bool is_softmax_along_last_axis(const c10::OperatorHandle& op,
                                std::span<const c10::IValue> arguments, c10::IntArrayRef sizes) {
  if (!has_fact(op.schema().name(), OpFact::kSoftmax)) {
    return false;
  }
  const std::int64_t axis = arguments[op.schema().argumentIndexWithName("dim").value_or(0)].toInt();
  return !sizes.empty() && (axis == -1 || axis == std::ssize(sizes) - 1);
}

bool is_out_overload_of(const c10::FunctionSchema& candidate, const c10::FunctionSchema& schema) {
  const auto& longer = candidate.arguments();
  const auto& shorter = schema.arguments();
  return longer.size() == shorter.size() + 1 && longer.back().is_out() &&
         std::equal(shorter.begin(), shorter.end(), longer.begin(),
                    [](const c10::Argument& left, const c10::Argument& right) {
                      return left.name() == right.name() && *left.type() == *right.type();
                    });
}

}  // namespace

bool has_fact(std::string_view name, OpFact fact) {
  constexpr std::string_view kAten = "aten::";
  if (!name.starts_with(kAten)) {
    return false;
  }
  name = name.substr(0, name.find('.')).substr(kAten.size());
  return std::ranges::any_of(op_facts().at(fact), [&](std::string_view known) {
    return known.ends_with('*') ? name.starts_with(known.substr(0, known.size() - 1))
                                : name == known;
  });
}

OpInfo::OpInfo(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool writes = std::ranges::any_of(schema.arguments(), declares_write);
  is_custom = !name.starts_with("aten::") && !name.starts_with("refleet::");
  is_marker = name.starts_with("profiler::") || has_fact(name, OpFact::kRecordsStream);
  is_collective = name.substr(0, name.find(':')).find("c10d") != std::string::npos;
  hides_state = has_fact(name, OpFact::kHidesRngState);
  lifts_constant = has_fact(name, OpFact::kLiftsConstant);
  only_allocates = !writes && has_fact(name, OpFact::kOnlyAllocates);
  ignores_data = only_allocates || (!writes && has_fact(name, OpFact::kIgnoresData));
  only_views = !is_custom &&
               (op.hasTag(at::Tag::inplace_view) || (!writes && !schema.returns().empty() &&
                                                     schema.returns()[0].alias_info() != nullptr));
  for (int position = 0; position < std::ssize(schema.arguments()); ++position) {
    if (schema.arguments()[position].type()->isSubtypeOf(
            *c10::OptionalType::create(c10::GeneratorType::get()))) {
      generator_argument = position;
    }
  }
  may_use_rng = is_custom || generator_argument >= 0 || op.hasTag(at::Tag::nondeterministic_seeded);
}

bool writes_argument(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                     std::size_t position) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::Argument& argument = schema.arguments()[position];
  if (declares_write(argument)) {
    return true;
  }
  if (!schema.name().starts_with("aten::")) {
    return false;
  }
  const bool is_backward = schema.name().ends_with("backward");
  if (argument.name() == "running_mean" || argument.name() == "running_var") {
    const std::optional<int> training = schema.argumentIndexWithName("training");
    return !is_backward && (!training || arguments[*training].toBool());
  }
  return is_backward && (argument.name() == "workspace" || argument.name() == "reserve");
}

bool shapes_depend_on_values(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) {
  if (op.schema().name() == "aten::index") {
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() &&
             (index.toTensor().scalar_type() == at::kBool ||
              index.toTensor().scalar_type() == at::kByte);
    });
  }
  return op.hasTag(at::Tag::dynamic_output_shape);
}

bool has_dropout_off(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const std::optional<int> rate = op.schema().argumentIndexWithName("dropout_p");
  return op.schema().name().starts_with("aten::") && rate && arguments[*rate].toDouble() == 0;
}

std::optional<c10::OperatorHandle> overwriting_overload(const c10::OperatorHandle& op,
                                                        std::span<const c10::IValue> arguments,
                                                        c10::IntArrayRef result_sizes,
                                                        c10::Device device,
                                                        bool has_in_place_softmax) {
  if (op.schema().name() == "refleet::cross_entropy_backward") {
    return c10::Dispatcher::singleton().findSchema({op.schema().name(), "out"});
  }
  // This kernel marks a structured op: one whose overloads all share one loop.
  const bool is_structured =
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
  const c10::FunctionSchema& schema = op.schema();
  if (!is_structured || schema.is_mutable() || schema.returns().size() != 1 ||
      !(op.hasTag(at::Tag::pointwise) ||
        (has_in_place_softmax && is_softmax_along_last_axis(op, arguments, result_sizes)))) {
    return std::nullopt;
  }
  const c10::DispatchKey backend = c10::computeDispatchKey(std::nullopt, c10::kStrided, device);
  for (const std::string& overload :
       {schema.overload_name() + "_out", std::string("out"), std::string("grad_input")}) {
    auto candidate = c10::Dispatcher::singleton().findSchema({schema.name(), overload});
    if (candidate && is_out_overload_of(candidate->schema(), schema) &&
        candidate->hasKernelForDispatchKey(backend)) {
      return candidate;
    }
  }
  return std::nullopt;
}

bool is_only_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet backends(c10::DispatchKeySet::FULL_AFTER,
                                     c10::DispatchKey::BackendSelect);
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey((keys & backends).highestPriorityTypeId()) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

}  // namespace refleet::detail
