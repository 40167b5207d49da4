#include "deferred/deferrer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/format.h"
#include "base/sizes.h"
#include "compile/cost/op_profiler.h"
#include "deferred/deferral_rules.h"
#include "deferred/deferred_key.h"
#include "deferred/deferred_program.h"
#include "deferred/embedding_gradient.h"
#include "interop/autograd/saved_tensors.h"
#include "interop/dispatch/dispatch_mode.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// For the samples from which results' layouts are learnt, which the step's meter does not see.
constexpr std::int64_t kRoomForSamples = 256 << 10;
/// A result stays large if it has this part of its large operand's elements, and of the root's
/// size.
constexpr std::int64_t kOperandPerLargeResult = 4;
constexpr std::int64_t kRootPerLargeResult = 1024;

void run_as_ours(DeferringStep* step, std::int64_t bytes, c10::function_ref<void()> work) {
  const UnobservedScope unobserved;
  if (step == nullptr) {
    work();
  } else {
    step->run_unrecorded(bytes, work);
  }
}

/// What it stores in `.grad` is read by code that does not go through the dispatcher, such as DDP.
bool is_accumulating_gradient() {
  const auto node = torch::autograd::get_current_node();
  return dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()) != nullptr;
}

bool only_makes_view(const c10::OperatorHandle& handle, const OpInfo& info) {
  const std::string& name = handle.schema().name();
  return (info.only_views && !has_fact(name, OpFact::kResizes)) ||
         has_fact(name, OpFact::kUndeclaredView);
}

void run_view_of_deferred(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                          torch::jit::Stack& stack, std::span<const c10::Storage> storages) {
  const auto allow = [&](bool allows) {
    for (const c10::Storage& storage : storages) {
      allow_view_of_deferred(storage, allows);
    }
  };
  allow(true);
  const auto forbid = c10::make_scope_exit([&] { allow(false); });
  handle.redispatchBoxed(keys, &stack);
  update_deferred_keys(std::span(stack).last(handle.schema().returns().size()));
}

/// Whether running the call later gives the same results, and has no other effect.
bool is_deferrable(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
                   std::span<const c10::IValue> arguments) {
  const c10::FunctionSchema& schema = handle.schema();
  bool is_plain = true;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    const bool is_written = tensor.defined() && writes_argument(handle, arguments, position);
    is_plain = is_plain && (is_literal(tensor) || unusual_kind(tensor) == nullptr) &&
               (!is_written || (position == 0 && is_deferred(tensor)));
  });
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const auto is_elsewhere = [&](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().type() != device_of_call(arguments).type();
  };
  return is_plain && !info.is_custom && !info.may_use_rng && !info.only_views &&
         !keys.has_any(c10::python_ks) && find_opaque_argument(arguments) == nullptr &&
         !schema.returns().empty() && std::ranges::all_of(schema.returns(), is_tensor) &&
         std::ranges::none_of(arguments, is_elsewhere);
}

/// Fills in the op, and those of its sources that are deferred. Returns each source's tensor.
std::vector<at::Tensor> record_deferred(DeferredOp& deferred, const OpInfo& info,
                                        c10::DispatchKeySet keys,
                                        std::span<const c10::IValue> arguments) {
  static std::atomic<std::uint64_t> numbers = 0;
  std::vector<at::Tensor> tensors;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (is_literal(tensor)) {
      return;
    }
    add_operand(deferred.op, tensor, position, element,
                info.ignores_data ? kNone : static_cast<ValueId>(tensors.size()));
    tensors.push_back(tensor);
    DeferredOp::Source& source = deferred.sources.emplace_back(std::shared_ptr<HeldOperand>());
    if (const auto value = info.ignores_data ? std::nullopt : deferred_value_of(tensor.storage())) {
      source = *value;
      deferred.depth = std::max(deferred.depth, value->op->depth + 1);
      deferred.root = deferred.root ? deferred.root : value->op->root;
    }
  });
  keep_literals(deferred.op, arguments);
  deferred.op.call().mode = OpMode::current(device_of_call(arguments).type(), keys);
  deferred.op.source.in_backward = is_backward_running();
  deferred.op.cost.is_estimated = true;
  deferred.is_in_place = deferred.op.call().handle.schema().is_mutable();
  deferred.number = numbers++;
  return info.ignores_data ? std::vector<at::Tensor>() : tensors;
}

/// Returns false if a result would be empty, or on another device.
bool infer_deferred_results(DeferredOp& deferred, c10::Device device, DeferringStep* step) {
  OpProfile profile;
  // This also raises the errors that the call itself would, such as for operands' dtypes.
  run_as_ours(step, kRoomForSamples,
              [&] { profile = OpProfiler::estimating(device).profile(deferred.op); });
  deferred.op.cost.seconds = profile.seconds;
  for (const OpProfile::Result& result : profile.results) {
    if (result.bytes > 0 ? result.device != device : result.meta.numel() == 0) {
      return false;
    }
    deferred.op.results.push_back({.meta = result.meta});
    deferred.result_bytes.push_back(result.bytes);
  }
  return true;
}

/// Returns whether any of the storages is large.
bool note_whole_values(std::span<const c10::Storage> storages, std::string_view reader,
                       DeferringStep& step) {
  bool has_large = false;
  for (const c10::Storage& storage : storages) {
    if (const auto value = deferred_value_of(storage); value && value->is_large) {
      has_large = true;
      const std::string location = step.location();
      step.note_tiling(format("A tensor of {} that comes from {} is made whole for {}{}.",
                              format_bytes(static_cast<std::int64_t>(storage.nbytes())),
                              value->op->root->label, reader,
                              location.empty() ? "" : format(" ({})", location)));
    }
  }
  return has_large;
}

}  // namespace

Deferrer::Deferrer(bool starts) : starts_(starts) {
  if (starts) {
    claim_deferred_key();
  }
}

bool Deferrer::take(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack, DeferringStep* step) {
  if (!starts_ && !any_deferred_tensors()) {
    return false;
  }
  forget_dead(step);
  const auto arguments = std::span(stack).last(handle.schema().arguments().size());
  std::vector<c10::Storage> operands = deferred_storages_in(arguments);
  const bool is_view = only_makes_view(handle, info);
  if (operands.empty() || info.ignores_data) {
    const auto root = is_view ? nullptr : root_for(handle, info, arguments, {}, step);
    if (root && try_defer(handle, info, keys, stack, root, step)) {
      return true;
    }
  } else if (const bool must_compute = is_accumulating_gradient(); is_view && !must_compute) {
    run_view_of_deferred(handle, keys, stack, operands);
    return true;
  } else if (adds_embedding_gradient(handle, arguments)) {
    at::Tensor sum;
    run_as_ours(step, 0, [&] { sum = add_embedding_gradient(arguments); });
    sum = handle.schema().is_mutable() ? arguments[0].toTensor() : sum;
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(std::move(sum));
    return true;
  } else if (!must_compute && try_defer(handle, info, keys, stack,
                                        root_for(handle, info, arguments, operands, step), step)) {
    return true;
  } else {
    for (const c10::Storage& storage : operands) {
      if (const auto value = deferred_value_of(storage);
          value && value->is_large && info.may_use_rng && !info.is_custom) {
        roots_.give_up(*value->op->root);
      }
    }
    compute(std::move(operands), handle.schema().name(), step);
    update_deferred_keys(arguments);
  }
  before_writes(handle, arguments, step);
  return false;
}

DeferredRoots::Root Deferrer::root_for(const c10::OperatorHandle& handle, const OpInfo& info,
                                       std::span<const c10::IValue> arguments,
                                       std::span<const c10::Storage> deferred_operands,
                                       DeferringStep* step) const {
  if (step == nullptr || !starts_) {
    return nullptr;
  }
  DeferredRoots::Root root = roots_.of_product(handle, arguments, *step);
  if (!root && deferred_operands.empty()) {
    root = roots_.of_embedding_gradient(handle, arguments);
  }
  const auto is_large = [](const c10::Storage& storage) {
    const auto value = deferred_value_of(storage);
    return value && value->is_large;
  };
  return root || std::ranges::any_of(deferred_operands, is_large)
             ? root
             : roots_.of_expansion(handle, info, arguments, *step);
}

bool Deferrer::try_defer(const c10::OperatorHandle& handle, const OpInfo& info,
                         c10::DispatchKeySet keys, torch::jit::Stack& stack,
                         std::shared_ptr<const DeferredRoot> root, DeferringStep* step) {
  const auto arguments = std::span(stack).last(handle.schema().arguments().size());
  if (!is_deferrable(handle, info, keys, arguments)) {
    return false;
  }
  const bool is_embedding = root != nullptr && embedding_gradient_rows(handle, arguments) > 0;
  const bool is_source = root != nullptr && !is_embedding;
  const c10::Device device = device_of_call(arguments);
  const auto deferred = std::make_shared<DeferredOp>(
      DeferredOp{.op = {.kind = Call(handle)}, .root = std::move(root)});
  const std::vector<at::Tensor> tensors = record_deferred(*deferred, info, keys, arguments);
  const std::int64_t large_elements = large_operand_elements(*deferred);
  if (is_embedding) {
    describe_embedding_gradient(*deferred);
  } else if (!can_wait(*deferred, is_source || large_elements > 0) ||
             !infer_deferred_results(*deferred, device, step)) {
    return false;
  }
  deferred->op.source.location = step == nullptr ? "" : step->location();
  if (large_elements > 0) {
    reselect_operands(*deferred, tensors);
  }
  deferred->has_selected = large_elements > 0
                               ? selects_elements(deferred->op)
                               : std::ranges::any_of(deferred->sources, [](const auto& source) {
                                   const auto* value = std::get_if<DeferredValue>(&source);
                                   return value != nullptr && value->op->has_selected;
                                 });
  hold_operands(*deferred, tensors);
  if (large_elements > 0) {
    roots_.note_large_value(large_elements, deferred->root);
  }
  const bool keeps_width = large_elements > 0 && !MatrixProduct::of(handle, arguments);
  if (deferred->is_in_place) {
    // The written tensor is also the result, and so stays on the stack.
    const c10::Storage& storage = tensors[0].storage();
    deferred->op.results[0].meta = TensorMeta::of(tensors[0]);
    deferred->result_bytes[0] = static_cast<std::int64_t>(storage.nbytes());
    const bool is_large = std::get<DeferredValue>(deferred->sources[0]).is_large;
    set_deferred_value(storage, {.op = deferred, .is_large = is_large});
    torch::jit::drop(stack, arguments.size() - 1);
    return true;
  }
  torch::jit::drop(stack, arguments.size());
  for (int result = 0; result < std::ssize(deferred->result_bytes); ++result) {
    const std::int64_t bytes = deferred->result_bytes[result];
    if (bytes == 0) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const std::int64_t elements = deferred->op.results[result].meta.numel();
    const bool is_large =
        (is_source || (keeps_width && elements * kOperandPerLargeResult >= large_elements)) &&
        bytes * kRootPerLargeResult > deferred->root->bytes;
    at::Tensor tensor =
        make_deferred_tensor({.op = deferred, .result = result, .is_large = is_large}, device);
    if (is_large) {
      roots_.note_large_value(elements, deferred->root);
    }
    storages_.push_back(tensor.storage().getWeakStorageImpl());
    stack.emplace_back(std::move(tensor));
  }
  forget_dead(step);
  return true;
}

void Deferrer::reselect_operands(DeferredOp& deferred, std::span<const at::Tensor> tensors) const {
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    for (const auto& [weak, value] : selections_) {
      if (weak._unsafe_get_target() == tensors[index].storage().unsafeGetStorageImpl() &&
          value.op->root == deferred.root) {
        deferred.sources[index] = value;
        deferred.depth = std::max(deferred.depth, value.op->depth + 1);
      }
    }
  }
}

void Deferrer::hold_operands(DeferredOp& deferred, std::span<const at::Tensor> tensors) {
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (auto* held = std::get_if<std::shared_ptr<HeldOperand>>(&deferred.sources[index])) {
      *held = std::make_shared<HeldOperand>(tensors[index]);
      if ((*held)->lies_in(tensors[index].storage())) {
        held_.push_back(*held);
      }
    }
  }
}

void Deferrer::before_writes(const c10::OperatorHandle& handle,
                             std::span<const c10::IValue> arguments, DeferringStep* step) {
  if (held_.empty() && selections_.empty()) {
    return;
  }
  std::vector<std::shared_ptr<HeldOperand>> written;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    std::erase_if(selections_, [&](const auto& entry) {
      return tensor.has_storage() &&
             entry.first._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl() &&
             writes_argument(handle, arguments, position);
    });
    for (const std::weak_ptr<HeldOperand>& weak : held_) {
      if (const auto held = weak.lock(); held && tensor.has_storage() &&
                                         held->lies_in(tensor.storage()) &&
                                         writes_argument(handle, arguments, position)) {
        written.push_back(held);
      }
    }
  });
  for (const std::shared_ptr<HeldOperand>& held : written) {
    // A copy of the head at each update would be too high a price for logits that nobody may read.
    if (held->is_weight() && step != nullptr && !step->awaits_backward()) {
      compute({}, "", step);
      held->discard();
    } else {
      held->keep_copy();
    }
  }
}

void Deferrer::compute(std::vector<c10::Storage> storages, std::string_view reader,
                       DeferringStep* step) {
  const bool needs_large = step != nullptr && note_whole_values(storages, reader, *step);
  for (const WeakStorage& weak : storages_) {
    const c10::Storage storage(weak.lock());
    if (const auto value = deferred_value_of(storage);
        value && !value->is_large &&
        (storages.empty() || storage.device() == storages[0].device())) {
      storages.push_back(storage);
    }
  }
  const DeferredProgram program(storages);
  if (program.is_empty()) {
    return;
  }
  const std::int64_t tile_bytes = step == nullptr
                                      ? program.root().tile_bytes
                                      : std::min(step->memory().limit / kLimitPerTileByte,
                                                 step->spare_bytes() - program.result_bytes());
  TilePlan plan;
  run_as_ours(step, kRoomForSamples, [&] { plan = program.plan(tile_bytes); });
  if (step != nullptr && !needs_large && (plan.is_tiled || !plan.whole_values.empty())) {
    step->note_tiling(format("The result of {}, {}, is {}computed in tiles.{}",
                             program.root().label, format_bytes(program.root().bytes),
                             !plan.is_tiled              ? "not "
                             : plan.whole_values.empty() ? ""
                                                         : "partly ",
                             plan.whole_values));
  }
  std::vector<std::pair<WeakStorage, DeferredValue>> selected;
  for (const c10::Storage& storage : storages) {
    if (const auto value = deferred_value_of(storage);
        value && !value->is_large && value->op->has_selected &&
        c10::isFloatingType(value->op->op.results[value->result].meta.dtype)) {
      selected.emplace_back(storage.getWeakStorageImpl(), *value);
    }
  }
  run_as_ours(step, plan.peak_bytes,
              [&] { program.run(plan, step == nullptr ? nullptr : step->memory().meter); });
  std::ranges::move(selected, std::back_inserter(selections_));
  forget_dead(step);
}

void Deferrer::forget_dead(DeferringStep* step) {
  std::erase_if(selections_, [](const auto& entry) { return entry.first.expired(); });
  std::erase_if(held_, [](const std::weak_ptr<HeldOperand>& held) { return held.expired(); });
  if (storages_.empty()) {
    return;
  }
  std::int64_t bytes = 0;
  std::erase_if(storages_, [&](const WeakStorage& weak) {
    const c10::Storage storage(weak.lock());
    bytes += is_deferred(storage) ? static_cast<std::int64_t>(storage.nbytes()) : 0;
    return !is_deferred(storage);
  });
  if (step != nullptr) {
    step->note_deferred_bytes(bytes);
  }
}

void Deferrer::before_weights_are_freed() {
  for (const std::weak_ptr<HeldOperand>& weak : held_) {
    if (const auto held = weak.lock()) {
      held->share_memory();
    }
  }
}

void Deferrer::end_step() {
  storages_.clear();
  roots_.end_step();
  selections_.clear();
  for (const std::weak_ptr<HeldOperand>& weak : held_) {
    if (const auto held = weak.lock()) {
      held->renew_watch();
    }
  }
}

}  // namespace refleet::detail
