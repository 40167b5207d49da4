#include "interop/dispatch/op_info.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

namespace refleet::detail {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool declares_write(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

bool has_mask_index(const c10::IValue& indices) {
  return std::ranges::any_of(indices.toListRef(), [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() &&
           (index.toTensor().scalar_type() == at::kBool ||
            index.toTensor().scalar_type() == at::kByte);
  });
}

bool works_row_by_row(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                      c10::IntArrayRef sizes, c10::Device device) {
  if (!devices_with_row_kernels().contains(device.type()) ||
      !is_one_of(op.schema().name(),
                 {"aten::_softmax", "aten::_log_softmax", "aten::_softmax_backward_data",
                  "aten::_log_softmax_backward_data"})) {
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

OpInfo::OpInfo(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool writes = std::ranges::any_of(schema.arguments(), declares_write);
  is_custom = !name.starts_with("aten::");
  is_marker = name.starts_with("profiler::") || name == "aten::record_stream";
  is_collective = name.substr(0, name.find(':')).find("c10d") != std::string::npos;
  hides_state = name == "aten::_cudnn_rnn" || name == "aten::_cudnn_init_dropout_state";
  lifts_constant = name == "aten::lift_fresh";
  only_allocates = !writes && is_one_of(name, {"aten::empty", "aten::empty_like",
                                               "aten::empty_strided", "aten::empty_permuted",
                                               "aten::new_empty", "aten::new_empty_strided"});
  ignores_data =
      only_allocates ||
      (!writes && is_one_of(name, {"aten::zeros_like", "aten::ones_like", "aten::full_like",
                                   "aten::rand_like", "aten::randn_like", "aten::new_zeros",
                                   "aten::new_ones", "aten::new_full", "aten::is_same_size",
                                   "aten::_fused_sdp_choice", "aten::_has_same_storage_numel"}));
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
  if (is_one_of(argument.name(), {"running_mean", "running_var"})) {
    const std::optional<int> training = schema.argumentIndexWithName("training");
    return !is_backward && (!training || arguments[*training].toBool());
  }
  return is_backward && is_one_of(argument.name(), {"workspace", "reserve"});
}

bool shapes_depend_on_values(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) {
  if (op.schema().name() == "aten::index") {
    return has_mask_index(arguments[1]);
  }
  return op.hasTag(at::Tag::dynamic_output_shape);
}

bool has_dropout_off(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const std::optional<int> rate = op.schema().argumentIndexWithName("dropout_p");
  return op.schema().name().starts_with("aten::") && rate && arguments[*rate].toDouble() == 0;
}

std::set<c10::DeviceType>& devices_with_row_kernels() {
  static std::set<c10::DeviceType> types{c10::kCPU, c10::kCUDA};
  return types;
}

std::optional<c10::OperatorHandle> overwriting_overload(const c10::OperatorHandle& op,
                                                        std::span<const c10::IValue> arguments,
                                                        c10::IntArrayRef result_sizes,
                                                        c10::Device device) {
  // This kernel marks a structured op: one whose overloads all share one loop.
  const bool is_structured =
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
  const c10::FunctionSchema& schema = op.schema();
  if (!is_structured || schema.is_mutable() || schema.returns().size() != 1 ||
      !(op.hasTag(at::Tag::pointwise) || works_row_by_row(op, arguments, result_sizes, device))) {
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

}  // namespace refleet::detail
