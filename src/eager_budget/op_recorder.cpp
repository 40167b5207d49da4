#include "eager_budget/op_recorder.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <utility>

#include "interop/dispatch/dispatch_mode.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Unpacking a mask takes about this share of the time of drawing it.
constexpr double kUnpackingShare = 0.04;

bool is_trackable(const at::Tensor& tensor) {
  return !is_literal(tensor) && unusual_kind(tensor) == nullptr;
}

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

bool makes_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    const c10::TypeKind kind = result.type()->kind();
    return result.alias_info() == nullptr &&
           (kind == c10::TypeKind::TensorType || kind == c10::TypeKind::ListType);
  });
}

/// The user's code waits for such a copy outside the dispatcher, so a replay would not wait.
bool copies_in_background(const c10::FunctionSchema& schema,
                          std::span<const c10::IValue> arguments) {
  const std::optional<int> flag = schema.argumentIndexWithName("non_blocking");
  if (!flag || !arguments[*flag].toBool()) {
    return false;
  }
  bool touches_host = std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().is_cpu();
  });
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    touches_host = touches_host || (tensor.defined() && tensor.is_cpu());
  });
  return touches_host && !device_of_call(arguments).is_cpu();
}

}  // namespace

OpRecorder::OpRecorder(StorageTracker& tracker, const c10::OperatorHandle& handle,
                       const OpInfo& info, c10::DispatchKeySet keys,
                       std::span<const c10::IValue> arguments, bool is_recorded, bool may_repeat)
    : tracker_(tracker),
      handle_(handle),
      info_(info),
      is_recorded_(is_recorded),
      is_opaque_(info.is_custom || info.hides_state || keys.has_any(c10::python_ks) ||
                 find_opaque_argument(arguments) != nullptr) {
  track_operands(arguments);
  for (const Access& access : accesses_) {
    if (info.is_collective) {
      // A collective may go on in the background, and its schema does not say what it writes.
      tracker_.mark_escaped(*access.tracked, /*may_have_changed=*/false);
    } else if (!is_opaque_) {
      tracker_.disable_hook(*access.tracked);
    }
    if (access.is_written) {
      tracker_.before_write(*access.tracked);
    }
  }
  const auto is_large_and_changing = [&](const Access& access) {
    return needs_copy(access) && access.keep_alive.nbytes() > kLargestCopiedBytes;
  };
  const auto is_replayable_write = [&](const Access& access) {
    return access.is_written && !needs_copy(access);
  };
  if (is_recorded && may_repeat && !is_opaque_ &&
      !copies_in_background(handle.schema(), arguments) &&
      std::ranges::none_of(accesses_, is_large_and_changing) &&
      (makes_tensors(handle.schema()) || std::ranges::any_of(accesses_, is_replayable_write))) {
    record_call(keys, arguments);
  }
}

void OpRecorder::track_operands(std::span<const c10::IValue> arguments) {
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    if (!is_trackable(tensor)) {
      is_opaque_ = is_opaque_ || !is_literal(tensor);
      return;
    }
    for (const std::int64_t size : is_recorded_ ? tensor.sizes() : c10::IntArrayRef()) {
      shapes_ = c10::hash_combine(shapes_, size);
    }
    TrackedStorage* tracked = tracker_.find(storage_of(tensor));
    if (info_.ignores_data || (tracked == nullptr && !is_recorded_)) {
      return;
    }
    tracked = tracked != nullptr ? tracked : &tracker_.add_external(tensor);
    auto* access = std::ranges::find(accesses_, tracked, &Access::tracked);
    if (access == accesses_.end()) {
      access = &accesses_.emplace_back(Access{.tracked = tracked, .keep_alive = tensor.storage()});
    }
    access->is_written = access->is_written || writes_argument(handle_, arguments, position);
  });
}

bool OpRecorder::needs_copy(const Access& access) const {
  return access.tracked->has_escaped ||
         (access.is_written && tracker_.is_pinned(access.tracked->value));
}

void OpRecorder::record_call(c10::DispatchKeySet keys, std::span<const c10::IValue> arguments) {
  c10::SmallVector<ValueId, 6> values;
  Op& op = recorded_.emplace().op;
  op.kind = Call(handle_);
  for (const Access& access : accesses_) {
    values.push_back(needs_copy(access) ? tracker_.add_private_copy(*access.tracked)
                                        : access.tracked->value);
    if (access.is_written) {
      op.writes.push_back({.before = values.back()});
    }
  }
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (!is_literal(tensor)) {
      const auto* access =
          std::ranges::find(accesses_, tracker_.find(storage_of(tensor)), &Access::tracked);
      add_operand(op, tensor, position, element,
                  access == accesses_.end() ? kNone : values[access - accesses_.begin()]);
    }
  });
  keep_literals(op, arguments);
  op.call().mode = OpMode::current(device_of_call(arguments).type(), keys);
}

void OpRecorder::add_results(std::span<const c10::IValue> results, plan::NodeId call) {
  for_each_tensor(results, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    TensorRef ref;
    if (is_trackable(tensor) && tracker_.find(storage_of(tensor)) == nullptr) {
      TrackedStorage& tracked = tracker_.add_result(tensor);
      tracked.made_by = call;
      shapes_ = c10::hash_combine(shapes_, tensor.storage().nbytes());
      made_.push_back(tracked.value);
      if (recorded_ && !tracked.has_escaped) {
        ref = {.value = tracked.value, .meta = TensorMeta::of(tensor)};
        recorded_->op.made.push_back(tracked.value);
      }
    }
    if (recorded_) {
      recorded_->op.results.push_back(std::move(ref));
    }
  });
}

void OpRecorder::log_call(StepLog& log, double seconds) const {
  const std::size_t op = std::hash<c10::OperatorHandle>()(handle_);
  LoggedCall call{
      .name = handle_.schema().name(),
      .sequence = c10::get_hash(log.sequence(), op, made_.front()),
      .sizes = c10::hash_combine(log.calls.empty() ? 0 : log.calls.back().sizes, shapes_),
      .signature = c10::hash_combine(op, shapes_)};
  log.calls.push_back(std::move(call));
  log.trace.calls.push_back({.cost = seconds, .outputs = made_});
}

bool OpRecorder::finish(std::span<const c10::IValue> results, StepLog& log, double seconds,
                        bool packs) {
  const auto call = static_cast<plan::NodeId>(log.calls.size());
  c10::SmallVector<ValueId, 6> to_release;
  for (std::size_t write = 0; const Access& access : accesses_) {
    if (!access.is_written) {
      continue;
    }
    const bool is_replayable = recorded_ && !needs_copy(access);
    to_release.push_back(tracker_.start_value(*access.tracked));
    if (is_replayable) {
      recorded_->op.writes[write].after = access.tracked->value;
      recorded_->op.made.push_back(access.tracked->value);
      made_.push_back(access.tracked->value);
    }
    ++write;
  }
  if (is_recorded_) {
    add_results(results, call);
  }
  if (!made_.empty()) {
    log_call(log, seconds);
  }
  if (recorded_) {
    for (const Operand& operand : recorded_->op.operands) {
      to_release.push_back(operand.ref.value);
    }
  }
  if (recorded_ && !recorded_->op.made.empty()) {
    if (packs && !recorded_->draws.empty() && made_.size() == 1 && results[0].isTensor()) {
      const UnobservedScope unobserved;
      const at::Tensor& mask = results[0].toTensor();
      if (const auto bits = pack_drawn_mask(recorded_->op, mask)) {
        recorded_ = RecordedOp::unpacking(
            {.value = tracker_.add_private(bits->storage()), .meta = TensorMeta::of(*bits)},
            {.value = made_[0], .meta = TensorMeta::of(mask)});
        log.calls.back().packed_bytes = static_cast<std::int64_t>(mask.storage().nbytes());
        log.trace.calls.back().cost *= kUnpackingShare;
      }
    }
    tracker_.add_producer(call, std::move(*recorded_));
  }
  for (const ValueId value : to_release) {
    if (value != kNone) {
      tracker_.release(value);
    }
  }
  for (const Access& access : accesses_) {
    tracker_.enable_hook(*access.tracked);
  }
  return !made_.empty();
}

void OpRecorder::fail() {
  for (const Access& access : accesses_) {
    if (access.is_written) {
      tracker_.release(tracker_.start_value(*access.tracked));
    }
    tracker_.enable_hook(*access.tracked);
  }
}

}  // namespace refleet::detail
