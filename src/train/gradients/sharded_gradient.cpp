#include "train/gradients/sharded_gradient.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/format.h"
#include "interop/dispatch/wrapper_key.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/data_access_hook.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

void free_gradient_part(void* context) {
  const std::unique_ptr<GradientPart> part(static_cast<GradientPart*>(context));
}

std::string refusal_for_part(std::string_view use) {
  return format(
      "{} needs a whole gradient, but under sharding's stage 2 each rank has only its shard of "
      "`.grad`. That can be scaled, clamped or zeroed in place, and all ranks together can take "
      "its norm, as with grad.norm(dtype=torch.float32). For anything else, such as "
      "DistributedDataParallel or a trainer that applies it, use stage 1",
      use);
}

[[noreturn]] void refuse_for_part(const c10::FunctionSchema& schema) {
  throw std::runtime_error(refusal_for_part(schema.name()));
}

bool changes_each_element_alone(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"mul_", "div_", "add_", "sub_", "neg_", "zero_", "fill_", "clamp_", "clip_", "clamp_min_",
       "clamp_max_", "nan_to_num_", "non_finite_check_and_unscale_"});
  for (const std::string_view prefix : {"aten::", "_amp", "_foreach_"}) {
    name.remove_prefix(name.starts_with(prefix) ? prefix.size() : 0);
  }
  return std::ranges::count(kNames, name) > 0;
}

void run_on_gradient_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the arguments are replaced below.
  const c10::IValue self = arguments[0];
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (position == 0 && is_sharded_gradient(tensor)) {
      gradient_part(tensor).is_changed = true;
    }
    if (position == 0 || !tensor.defined()) {
      return;
    }
    const bool pairs_up = is_sharded_gradient(tensor) && self.isTensor() && element <= 0 &&
                          is_sharded_gradient(self.toTensor());
    if (!pairs_up && (is_sharded_gradient(tensor) || tensor.numel() != 1)) {
      refuse_for_part(op.schema());
    }
  });
  const auto own = [](const at::Tensor& tensor) {
    return is_sharded_gradient(tensor) ? gradient_part(tensor).own : tensor;
  };
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = own(argument.toTensor());
    } else if (argument.isTensorList()) {
      argument = c10::fmap(argument.toTensorVector(), own);
    }
  }
  op.callBoxed(stack);
  if (!op.schema().returns().empty()) {
    stack.back() = self;
  }
}

void take_norm_over_shards(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(schema.arguments().size());
  const auto named = [&](std::string_view name) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    return position ? arguments[*position] : c10::IValue();
  };
  const double order = arguments[1].isNone() ? 2 : arguments[1].toScalar().toDouble();
  if (order <= 0 || schema.is_mutable() || !named("dim").isNone() || named("keepdim") == true) {
    refuse_for_part(schema);
  }
  const bool is_list = !arguments[0].isTensor();
  const std::vector<at::Tensor> norms = norms_over_shards(
      is_list ? arguments[0].toTensorVector() : std::vector{arguments[0].toTensor()}, order,
      named("dtype").toOptional<c10::ScalarType>(), Reducer::Purpose::kNorm);
  torch::jit::drop(stack, arguments.size());
  stack.push_back(is_list ? c10::IValue(norms) : c10::IValue(norms[0]));
}

bool sharded_gradient_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet below,
                             torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  bool is_ours = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    is_ours = is_ours || is_sharded_gradient(tensor);
  });
  if (!is_ours) {
    return false;
  }
  if (name == "aten::to" || name == "aten::linalg_norm") {
    // These only choose another op, or return their argument.
    op.redispatchBoxed(below, &stack);
  } else if (name == "aten::detach" || name == "aten::detach_" || name == "aten::requires_grad_") {
    torch::jit::drop(stack, arguments.size() - 1);
  } else if (name == "aten::_has_compatible_shallow_copy_type" &&
             is_sharded_gradient(arguments[0].toTensor()) &&
             is_sharded_gradient(arguments[1].toTensor())) {
    // `grad.data *= 2` assigns the result to `.data`.
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(true);
  } else if (name == "aten::_foreach_norm" || name == "aten::linalg_vector_norm" ||
             name == "aten::norm") {
    take_norm_over_shards(schema, stack);
  } else if (changes_each_element_alone(name)) {
    run_on_gradient_parts(op, stack);
  } else {
    refuse_for_part(schema);
  }
  return true;
}

}  // namespace

std::vector<at::Tensor> norms_over_shards(const std::vector<at::Tensor>& tensors, double order,
                                          std::optional<c10::ScalarType> dtype,
                                          Reducer::Purpose purpose) {
  std::vector<at::Tensor> parts;
  std::shared_ptr<const ShardRanks> ranks;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor& own = is_sharded_gradient(tensor) ? gradient_part(tensor).own : tensor;
    parts.push_back(own.numel() > 0 ? own : own.new_zeros({1}));
  }
  std::vector<at::Tensor> norms = at::_foreach_norm(parts, order, dtype);
  for (std::size_t first = 0, end = 0; first < tensors.size(); first = std::max(end, first + 1)) {
    if (!is_sharded_gradient(tensors[first])) {
      continue;
    }
    ranks = gradient_part(tensors[first]).ranks.lock();
    if (!ranks) {
      throw std::runtime_error("the optimizer that has sharded this gradient is gone");
    }
    std::vector<at::Tensor> own;
    for (end = first; end < tensors.size() && is_sharded_gradient(tensors[end]) &&
                      gradient_part(tensors[end]).ranks.lock() == ranks;
         ++end) {
      own.push_back(norms[end]);
    }
    const auto count = static_cast<double>(own.size());
    const Reducer::Numbers sums = ranks->reducer.handshake(purpose, {count, count * count});
    if (!ranks->reducer.were_equal(sums[0], sums[1])) {
      throw std::runtime_error(
          "under sharding's stage 2, the ranks take the norm of different gradients; clear and "
          "clip the same ones on all");
    }
    const at::Tensor all = ranks->reducer.gather(at::stack(own).to(at::kDouble));
    const at::Tensor whole = at::linalg_vector_norm(all.narrow(0, 0, ranks->degree), order, 0);
    for (std::size_t index = first; index < end; ++index) {
      norms[index].copy_(whole[static_cast<std::int64_t>(index - first)]);
    }
  }
  return norms;
}

void enable_sharded_gradients() {
  set_wrapper_kernel(Wrapper::kShardedGradient, &sharded_gradient_kernel);
}

at::Tensor make_sharded_gradient(c10::IntArrayRef sizes, at::Tensor own_part,
                                 std::weak_ptr<const ShardRanks> ranks) {
  const c10::Device device = own_part.device();
  const TensorMeta meta{.dtype = own_part.scalar_type(),
                        .sizes = c10::DimVector(sizes),
                        .strides = c10::contiguous_strides(sizes)};
  auto part = std::make_unique<GradientPart>(std::move(own_part), std::move(ranks));
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0,
                       c10::DataPtr(nullptr, part.release(), &free_gradient_part, device));
  static const std::string kRefusal = refusal_for_part("a data pointer");
  forbid_data_access(*storage.unsafeGetStorageImpl(), kRefusal);
  at::Tensor gradient = make_tensor(std::move(storage), meta);
  set_wrapper_key(gradient, /*has_key=*/true);
  return gradient;
}

bool is_sharded_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(kWrapperKey) && tensor.has_storage() &&
         pointer_of(tensor.storage()).get_deleter() == &free_gradient_part;
}

GradientPart& gradient_part(const at::Tensor& gradient) {
  return *static_cast<GradientPart*>(pointer_of(gradient.storage()).get_context());
}

}  // namespace refleet::detail
