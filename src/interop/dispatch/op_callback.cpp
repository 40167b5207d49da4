#include "interop/dispatch/op_callback.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "interop/dispatch/op_info.h"
#include "interop/tensor/arguments.h"

namespace refleet::detail {
namespace {

thread_local OpCallback* innermost_callback = nullptr;

struct KnownOp {
  c10::OperatorHandle handle;
  OpInfo info;
  bool may_write;
};

/// Returns null for a record that is no op, such as a custom autograd function's.
const KnownOp* identify(const at::RecordFunction& record) {
  // Each overload's name lives in its schema, so the address tells them apart.
  thread_local std::unordered_map<const char*, KnownOp> aten_ops;
  thread_local std::optional<KnownOp> custom_op;
  if (const auto known = aten_ops.find(record.name()); known != aten_ops.end()) {
    return &known->second;
  }
  const auto name = record.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) {
    return nullptr;
  }
  const c10::FunctionSchema& schema = handle->schema();
  const OpInfo info(*handle);
  const bool may_write =
      !info.only_views && (schema.is_mutable() || schema.argumentIndexWithName("running_mean"));
  const KnownOp op{.handle = *handle, .info = info, .may_write = may_write};
  // Custom ops can be unregistered, and their addresses used again.
  return op.info.is_custom ? &custom_op.emplace(op)
                           : &aten_ops.emplace(record.name(), op).first->second;
}

/// cuDNN's recurrent layers have dropout only between layers.
bool uses_hidden_rng(const KnownOp& op, c10::ArrayRef<const c10::IValue> arguments) {
  const auto argument = [&](std::string_view name) -> const c10::IValue& {
    return arguments[op.handle.schema().argumentIndexWithName(name).value_or(0)];
  };
  return op.info.hides_state && op.handle.schema().name() == "aten::_cudnn_rnn" &&
         argument("train").toBool() && argument("dropout").toDouble() > 0 &&
         argument("num_layers").toInt() > 1;
}

bool is_compiled_code(std::string_view record) {
  return record == "CompiledFunction" || record.starts_with("Torch-Compiled Region");
}

struct RunningOp final : at::ObserverContext {
  bool is_compiled_code = false;
  bool is_outermost = false;
  std::vector<const c10::StorageImpl*> written;
};

}  // namespace

struct RecordFunctionHooks {
  template <typename Action>
  static void for_each_listener(const Action& action) {
    for (OpCallback* current = innermost_callback; current != nullptr;
         current = current->isolated_ ? nullptr : current->outer_) {
      if (current->listener_ != nullptr) {
        action(*current->listener_);
      }
    }
  }

  static std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& record) {
    OpCallback* current = innermost_callback;
    const KnownOp* op = current == nullptr ? nullptr : identify(record);
    if (current != nullptr && op == nullptr && is_compiled_code(record.name())) {
      for_each_listener([](OpListener& listener) { listener.before_compiled_code(); });
      ++current->compiled_depth_;
      auto running = std::make_unique<RunningOp>();
      running->is_compiled_code = true;
      return running;
    }
    if (op != nullptr && uses_hidden_rng(*op, record.inputs())) {
      for_each_listener([](OpListener& listener) { listener.before_hidden_rng_use(); });
    }
    if (op == nullptr || (current->in_op_ && !op->may_write)) {
      return nullptr;
    }
    const c10::ArrayRef<const c10::IValue> inputs = record.inputs();
    ObservedCall call{
        .op = op->handle, .info = op->info, .arguments = {inputs.data(), inputs.size()}};
    auto running = std::make_unique<RunningOp>();
    if (op->may_write) {
      for_each_tensor(call.arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
        if (tensor.has_storage() && writes_argument(op->handle, call.arguments, position)) {
          call.written.push_back(position);
          running->written.push_back(tensor.storage().unsafeGetStorageImpl());
        }
      });
    }
    running->is_outermost = !std::exchange(current->in_op_, true);
    if (running->is_outermost) {
      if (current->compiled_depth_ > 0 && !call.written.empty() &&
          op->handle.schema().arguments().back().is_out()) {
        for_each_listener([&](OpListener& listener) { listener.after_op(call.arguments.last(1)); });
      }
      for_each_listener([&](OpListener& listener) { listener.before_op(call); });
    }
    return running;
  }

  static void end(const at::RecordFunction& record, at::ObserverContext* context) {
    const auto* running = static_cast<const RunningOp*>(context);
    if (running == nullptr) {
      return;
    }
    if (running->is_compiled_code) {
      --innermost_callback->compiled_depth_;
    }
    for (const c10::StorageImpl* storage : running->written) {
      for_each_listener([&](OpListener& listener) { listener.after_write(storage); });
    }
    if (running->is_outermost) {
      for_each_listener([&](OpListener& listener) { listener.after_op(record.outputs()); });
      innermost_callback->in_op_ = false;
    }
  }
};

OpCallback::OpCallback(OpListener* listener, bool isolated)
    : listener_(listener),
      isolated_(isolated),
      outer_(std::exchange(innermost_callback, this)),
      was_recording_(at::isRecordFunctionEnabled()) {
  at::enableRecordFunction(true);
  if (outer_ == nullptr) {
    static const at::RecordFunctionCallback callback =
        at::RecordFunctionCallback(&RecordFunctionHooks::start, &RecordFunctionHooks::end)
            .needsInputs(true)
            .needsOutputs(true)
            .scopes({at::RecordScope::FUNCTION});
    callback_ = at::addThreadLocalCallback(callback);
  }
}

OpCallback::~OpCallback() {
  if (outer_ == nullptr) {
    at::removeCallback(callback_);
  }
  at::enableRecordFunction(was_recording_);
  innermost_callback = outer_;
}

}  // namespace refleet::detail
