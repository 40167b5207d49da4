#include "simulated/layouts.h"

#include <algorithm>
#include <bit>
#include <string>
#include <unordered_map>

#include "interop/dispatch/op_info.h"
#include "simulated/launch.h"
#include "simulated/memory.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

using detail::TensorMeta;

void describe(const c10::IValue& value, const Call& call, std::string& text) {
  const auto add = [&](std::int64_t number) {
    text.append(reinterpret_cast<const char*>(&number), sizeof(number));
  };
  text += value.isDouble() ? 'd' : 'o';
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add(std::ranges::find_if(call.operands,
                             [&](const auto& operand) { return operand.tensor.is_same(tensor); }) -
        call.operands.begin());
    add(static_cast<int>(tensor.scalar_type()));
    add(tensor.unsafeGetTensorImpl()->is_wrapped_number() ? -1 : tensor.dim());
    add(is_only_counted(tensor.storage().nbytes()) ? 1 : 0);
    std::ranges::for_each(tensor.sizes(), add);
    std::ranges::for_each(tensor.strides(), add);
  } else if (value.isList()) {
    add(std::ssize(value.toListRef()));
    for (const c10::IValue& element : value.toListRef()) {
      describe(element, call, text);
    }
  } else if (value.isInt() || value.isDouble()) {
    add(value.isInt() ? value.toInt() : std::bit_cast<std::int64_t>(value.toDouble()));
  } else if (!value.isNone() && !value.isTensor() && !value.isGenerator()) {
    text += c10::str(value);
  }
}

std::string signature_of(const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  std::string text = schema.name() + schema.overload_name() + (is_counting() ? '+' : '-') +
                     c10::toString(c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& argument : call.arguments) {
    describe(argument, call, text);
  }
  return text;
}

TensorMeta from_start(const at::Tensor& tensor) {
  TensorMeta meta = TensorMeta::of(tensor);
  meta.offset = 0;
  return meta;
}

at::Tensor blank_like(const at::Tensor& tensor, c10::DeviceType device) {
  const TensorMeta meta = from_start(tensor);
  return detail::make_tensor(detail::allocate_storage(device, meta.extent_bytes()), meta);
}

at::Tensor meta_for(const Call::Operand& operand) {
  return blank_like(operand.tensor, c10::kMeta);
}

at::Tensor zeros_for(const Call::Operand& operand) {
  at::Tensor zeros = blank_like(operand.tensor, c10::kCPU);
  detail::as_bytes(zeros.storage()).zero_();
  return zeros;
}

at::Tensor values_of(const Call::Operand& operand) {
  const at::Tensor values = on_host(operand.tensor);
  return operand.is_written ? blank_like(values, c10::kCPU).copy_(values) : values;
}

std::shared_ptr<const Layout> try_out(const Call& call, c10::Device device,
                                      at::Tensor (*substitute_for)(const Call::Operand&)) {
  auto layout = std::make_shared<Layout>();
  run_unobserved([&] {
    std::vector<at::Tensor> substitutes(call.operands.size());
    std::ranges::transform(call.operands, substitutes.begin(), substitute_for);
    torch::jit::Stack stack = call.arguments_for(device, substitutes);
    call.op.callBoxed(stack);
    for (std::size_t position = 0; position < stack.size(); ++position) {
      const bool is_new = call.op.schema().returns()[position].alias_info() == nullptr;
      layout->results.push_back(map_tensors(stack[position], [&](const at::Tensor& result) {
        TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                                    "the simulated device has only dense tensors");
        const auto origin = std::ranges::find_if(
            substitutes, [&](const at::Tensor& substitute) { return substitute.is_same(result); });
        layout->origins.push_back(is_new ? -1 : static_cast<int>(origin - substitutes.begin()));
        return detail::make_dataless_tensor(c10::kCPU, from_start(result));
      }));
    }
    for (const at::Tensor& substitute : substitutes) {
      layout->operands.push_back(from_start(substitute));
    }
  });
  return layout;
}

bool has_large_tensor(const Layout& layout) {
  const auto is_large = [](const TensorMeta& meta) { return is_only_counted(meta.extent_bytes()); };
  return std::ranges::any_of(layout.operands, is_large) ||
         std::ranges::any_of(tensors_in(layout.results), is_large, TensorMeta::of);
}

std::shared_ptr<const Layout> find_layout(const Call& call) {
  const auto is_large = [](const Call::Operand& operand) {
    return !are_computed({&operand.tensor, 1});
  };
  if (std::ranges::any_of(call.operands, is_large)) {
    return try_out(call, c10::kMeta, meta_for);
  }
  if (is_counting() && call.op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    if (auto layout = try_out(call, c10::kMeta, meta_for); has_large_tensor(*layout)) {
      return layout;
    }
  }
  try {
    return try_out(call, c10::kCPU, zeros_for);
  } catch (const c10::Error&) {
    // Zeros are invalid as divisors or probabilities. If the call itself is wrong, it throws again.
    advance_to(end_of(current_stream()));
    return try_out(call, c10::kCPU, values_of);
  }
}

bool depends_on_values(const Call& call) {
  return call.op.hasTag(at::Tag::data_dependent_output) ||
         detail::shapes_depend_on_values(call.op, call.arguments) ||
         std::ranges::any_of(call.op.schema().returns(), [](const c10::Argument& result) {
           return result.type()->isSubtypeOf(*c10::NumberType::get()) ||
                  result.type() == c10::BoolType::get();
         });
}

}  // namespace

std::shared_ptr<const Layout> layout_of(const Call& call) {
  if (depends_on_values(call)) {
    wait_for(end_of(current_stream()));
    return try_out(call, c10::kCPU, values_of);
  }
  using Layouts = std::unordered_map<std::string, std::shared_ptr<const Layout>>;
  static auto& known = *std::make_unique<Layouts>().release();
  const std::string signature = signature_of(call);
  std::unique_lock lock = lock_device();
  if (const auto found = known.find(signature); found != known.end()) {
    return found->second;
  }
  // A Meta kernel may be Python's, and wait for a thread that wants this lock.
  lock.unlock();
  const std::shared_ptr<const Layout> layout = find_layout(call);
  lock.lock();
  return known[signature] = layout;
}

}  // namespace refleet::simulated
