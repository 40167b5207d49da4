// The dispatcher fallback that casts the arguments of the ops in a thread's CastLists.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <torch/csrc/autograd/graph_task.h>

#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "interop/autocast/autocast_scope.h"
#include "interop/dispatch/op_info.h"
#include "interop/tensor/arguments.h"

namespace refleet::detail {
namespace {

struct InstalledCastLists {
  std::shared_ptr<const CastLists> lists;
  /// Ops under another graph task are those of a backward, which mirror their forward's dtypes.
  int task = -1;

  [[nodiscard]] bool in_backward() const {
    return task != torch::autograd::get_current_graph_task_id();
  }
};

InstalledCastLists& installed_cast_lists() {
  thread_local InstalledCastLists state;
  return state;
}

/// The device of the first argument that autocast would cast.
std::optional<c10::DeviceType> autocast_device(std::span<const c10::IValue> arguments) {
  std::optional<c10::DeviceType> device;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (!device && tensor.defined()) {
      const c10::DeviceType type = tensor.device().type();
      if (autocast_dtype(type) && at::autocast::is_eligible(tensor, type)) {
        device = type;
      }
    }
  });
  return device;
}

void cast_arguments(std::span<c10::IValue> arguments, c10::ScalarType dtype,
                    c10::DeviceType device) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(dtype, argument.toTensor(), device);
    } else if (argument.isTensorList()) {
      const std::vector<at::Tensor> tensors = argument.toTensorVector();
      argument = at::autocast::cached_cast(dtype, at::TensorList(tensors), device);
    }
  }
}

/// Batch norm and its kin update running statistics, although their schemas do not say so.
void call_with_statistics(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                          c10::ScalarType dtype, c10::DeviceType device) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  const std::vector<c10::IValue> originals(arguments.begin(), arguments.end());
  // The kernels take a half input with float32 weights and statistics, but not the reverse.
  cast_arguments(dtype == at::kFloat ? arguments : arguments.first(1), dtype, device);
  const std::vector<c10::IValue> casts(arguments.begin(), arguments.end());
  op.callBoxed(stack);
  for (const char* name : {"running_mean", "running_var"}) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    if (position && originals[*position].isTensor() &&
        !originals[*position].toTensor().is_same(casts[*position].toTensor())) {
      originals[*position].toTensor().variable_data().copy_(casts[*position].toTensor());
    }
  }
}

void call_listed(const c10::OperatorHandle& op, torch::jit::Stack& stack, Precision precision,
                 c10::DeviceType device) {
  const c10::impl::ExcludeDispatchKeyGuard excluded(c10::autocast_dispatch_keyset.add(kCastKey));
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  const std::optional<int> asked_dtype = schema.argumentIndexWithName("dtype");
  const c10::ScalarType dtype =
      precision == Precision::kHalf ? at::autocast::get_autocast_dtype(device) : at::kFloat;
  if (installed_cast_lists().in_backward() || (asked_dtype && !arguments[*asked_dtype].isNone())) {
    op.callBoxed(stack);
  } else if (schema.argumentIndexWithName("running_mean")) {
    call_with_statistics(op, stack, dtype, device);
  } else {
    cast_arguments(arguments, dtype, device);
    op.callBoxed(stack);
  }
}

void cast_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const CastLists* lists = installed_cast_lists().lists.get();
  if (const auto precision = lists == nullptr ? std::nullopt : lists->precision_of(op)) {
    if (const auto device =
            autocast_device(std::span(*stack).last(op.schema().arguments().size()))) {
      call_listed(op, *stack, *precision, *device);
      return;
    }
  }
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kCastKey);
  // A kernel relies on the dtypes of the ops that it calls, and a program replays it without lists.
  const c10::impl::ExcludeDispatchKeyGuard excluded(
      is_only_composite(op, keys) ? c10::DispatchKeySet() : c10::DispatchKeySet(kCastKey));
  op.redispatchBoxed(keys, stack);
}

}  // namespace

void claim_cast_key() {
  [[maybe_unused]] static const c10::RegistrationHandleRAII fallback = [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kCastKey)) {
      throw std::runtime_error(
          "custom_white_list and custom_black_list need the dispatch key DeferredInit, which "
          "another library (such as torchdistx) has taken. Empty the lists, or do not load it.");
    }
    return dispatcher.registerFallback(
        kCastKey, c10::KernelFunction::makeFromBoxedFunction<&cast_kernel>(), "refleet");
  }();
}

ActiveCastLists ActiveCastLists::current() {
  const InstalledCastLists& state = installed_cast_lists();
  ActiveCastLists active{.lists = state.lists};
  if (state.lists && state.in_backward()) {
    active.waiting_for_task = state.task;
  }
  return active;
}

void ActiveCastLists::install() const {
  InstalledCastLists& state = installed_cast_lists();
  // Without lists before or after, the key is not ours to touch.
  if (lists || state.lists) {
    c10::impl::tls_set_dispatch_key_included(kCastKey, lists != nullptr);
  }
  state = {.lists = lists,
           .task = waiting_for_task.value_or(torch::autograd::get_current_graph_task_id())};
}

}  // namespace refleet::detail
