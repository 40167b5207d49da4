#include "eager_budget/op_entry.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <utility>

#include "interop/dispatch/unseen_ops.h"
#include "interop/tensor/generators.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Unpacking a mask takes about this share of the time of drawing it.
constexpr double kUnpackingShare = 0.04;

bool is_followed(const at::Tensor& tensor) {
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

/// The user's code waits for such a copy with no op, so a repeat would not.
bool copies_in_background(const c10::FunctionSchema& schema,
                          std::span<const c10::IValue> arguments) {
  const std::optional<int> flag = schema.argumentIndexWithName("non_blocking");
  if (!flag || !arguments[*flag].toBool()) {
    return false;
  }
  bool meets_host = std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().is_cpu();
  });
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    meets_host = meets_host || (tensor.defined() && tensor.is_cpu());
  });
  return meets_host && !device_of_call(arguments).is_cpu();
}

}  // namespace

OpEntry::OpEntry(StorageTracker& ledger, const c10::OperatorHandle& handle, const OpInfo& traits,
                 c10::DispatchKeySet keys, std::span<const c10::IValue> arguments, bool is_recorded,
                 bool may_repeat)
    : ledger_(ledger),
      handle_(handle),
      traits_(traits),
      is_recorded_(is_recorded),
      is_opaque_(traits.is_custom || traits.hides_state || keys.has_any(c10::python_ks) ||
                 find_opaque_argument(arguments) != nullptr) {
  meet_operands(arguments);
  for (const Met& met : met_) {
    if (traits.is_collective) {
      // It may go on in the background, and its schema does not say what it writes.
      ledger_.expose(*met.slot, /*is_late=*/false);
    } else if (!is_opaque_) {
      ledger_.disarm(*met.slot);
    }
    if (met.is_written) {
      ledger_.before_write(*met.slot);
    }
  }
  const auto is_large_and_changing = [&](const Met& met) {
    return needs_copy(met) && met.pinned.nbytes() > kLargestCopiedBytes;
  };
  const auto is_remakable_write = [&](const Met& met) {
    return met.is_written && !needs_copy(met);
  };
  if (is_recorded && may_repeat && !is_opaque_ &&
      !copies_in_background(handle.schema(), arguments) &&
      std::ranges::none_of(met_, is_large_and_changing) &&
      (makes_tensors(handle.schema()) || std::ranges::any_of(met_, is_remakable_write))) {
    describe(keys, arguments);
  }
}

void OpEntry::meet_operands(std::span<const c10::IValue> arguments) {
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int /*element*/) {
    if (!is_followed(tensor)) {
      is_opaque_ = is_opaque_ || !is_literal(tensor);
      return;
    }
    for (const std::int64_t size : is_recorded_ ? tensor.sizes() : c10::IntArrayRef()) {
      shapes_ = c10::hash_combine(shapes_, size);
    }
    TrackedStorage* slot = ledger_.find(storage_of(tensor));
    if (traits_.ignores_data || (slot == nullptr && !is_recorded_)) {
      return;
    }
    slot = slot != nullptr ? slot : &ledger_.add_found(tensor);
    auto* met = std::ranges::find(met_, slot, &Met::slot);
    if (met == met_.end()) {
      met = &met_.emplace_back(Met{.slot = slot, .pinned = tensor.storage()});
    }
    met->is_written = met->is_written || writes_argument(handle_, arguments, position);
  });
}

bool OpEntry::needs_copy(const Met& met) const {
  return met.slot->is_exposed || (met.is_written && ledger_.is_kept(met.slot->value));
}

void OpEntry::describe(c10::DispatchKeySet keys, std::span<const c10::IValue> arguments) {
  c10::SmallVector<ValueId, 6> values;
  Op& op = recipe_.emplace().op;
  for (const Met& met : met_) {
    values.push_back(needs_copy(met) ? ledger_.copy_of(*met.slot) : met.slot->value);
    if (met.is_written) {
      op.writes.push_back({.before = values.back()});
    }
  }
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (!is_literal(tensor)) {
      const auto* met = std::ranges::find(met_, ledger_.find(storage_of(tensor)), &Met::slot);
      add_operand(op, tensor, position, element,
                  met == met_.end() ? kNone : values[met - met_.begin()]);
    }
  });
  keep_literals(op, arguments);
  const c10::Device device = device_of_call(arguments);
  op.kind = Call(handle_);
  op.call().mode = OpMode::current(device.type(), keys);
  if (traits_.may_use_rng && !device.is_meta() && !has_dropout_off(handle_, arguments)) {
    const int position = traits_.generator_argument;
    const bool is_named = position != kNone && arguments[position].isGenerator();
    recipe_->generator = is_named ? arguments[position].toGenerator() : default_generator(device);
    recipe_->state = copy_of(recipe_->generator);
    op.call().rng = RngUse{.argument = position};
  }
}

void OpEntry::add_results(std::span<const c10::IValue> results, plan::NodeId call) {
  for_each_tensor(results, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    TensorRef ref;
    if (is_followed(tensor) && ledger_.find(storage_of(tensor)) == nullptr) {
      TrackedStorage& slot = ledger_.add_made(tensor);
      slot.made_by = call;
      shapes_ = c10::hash_combine(shapes_, tensor.storage().nbytes());
      made_.push_back(slot.value);
      if (recipe_ && !slot.is_exposed) {
        ref = {.value = slot.value, .meta = TensorMeta::of(tensor)};
        recipe_->op.made.push_back(slot.value);
      }
    }
    if (recipe_) {
      recipe_->op.results.push_back(std::move(ref));
    }
  });
}

void OpEntry::log_call(StepLog& log, double seconds) const {
  const std::size_t op = std::hash<c10::OperatorHandle>()(handle_);
  LoggedCall call{
      .name = handle_.schema().name(),
      .sequence = c10::get_hash(log.sequence(), op, made_.front()),
      .sizes = c10::hash_combine(log.calls.empty() ? 0 : log.calls.back().sizes, shapes_),
      .likeness = c10::hash_combine(op, shapes_)};
  log.calls.push_back(std::move(call));
  log.trace.calls.push_back({.cost = seconds, .outputs = made_});
}

bool OpEntry::finish(std::span<const c10::IValue> results, StepLog& log, double seconds,
                     bool packs) {
  const auto call = static_cast<plan::NodeId>(log.calls.size());
  c10::SmallVector<ValueId, 6> done_with;
  for (std::size_t write = 0; const Met& met : met_) {
    if (!met.is_written) {
      continue;
    }
    const bool is_remakable = recipe_ && !needs_copy(met);
    done_with.push_back(ledger_.start_value(*met.slot));
    if (is_remakable) {
      recipe_->op.writes[write].after = met.slot->value;
      recipe_->op.made.push_back(met.slot->value);
      made_.push_back(met.slot->value);
    }
    ++write;
  }
  if (is_recorded_) {
    add_results(results, call);
  }
  if (!made_.empty()) {
    log_call(log, seconds);
  }
  if (recipe_) {
    for (const Operand& operand : recipe_->op.operands) {
      done_with.push_back(operand.ref.value);
    }
  }
  if (recipe_ && !recipe_->op.made.empty()) {
    if (packs && recipe_->op.rng() && made_.size() == 1 && results[0].isTensor()) {
      const UnseenOps unseen;
      const at::Tensor& mask = results[0].toTensor();
      if (const auto bits = pack_drawn_mask(recipe_->op, mask)) {
        recipe_ = RecordedOp::unpacking(
            {.value = ledger_.add_private(bits->storage()), .meta = TensorMeta::of(*bits)},
            {.value = made_[0], .meta = TensorMeta::of(mask)});
        log.calls.back().packed_bytes = static_cast<std::int64_t>(mask.storage().nbytes());
        log.trace.calls.back().cost *= kUnpackingShare;
      }
    }
    ledger_.add_recipe(call, std::move(*recipe_));
  }
  for (const ValueId value : done_with) {
    if (value != kNone) {
      ledger_.release(value);
    }
  }
  for (const Met& met : met_) {
    ledger_.arm(*met.slot);
  }
  return !made_.empty();
}

void OpEntry::fail() {
  for (const Met& met : met_) {
    if (met.is_written) {
      ledger_.release(ledger_.start_value(*met.slot));
    }
    ledger_.arm(*met.slot);
  }
}

}  // namespace refleet::detail
