#include "eager_budget/storage_tracker.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "interop/dispatch/unseen_ops.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {
namespace {

using State = TrackedStorage::State;
using Kind = StorageTracker::Event::Kind;

/// Code may hold thousands of tensors, and a sweep at every op would then be quadratic.
constexpr std::size_t kSweptPerOp = 256;

c10::Storage lock(const TrackedStorage& slot) {
  return {slot.storage.lock()};
}

c10::Storage snapshot(const c10::Storage& storage) {
  const UnseenOps unseen;
  return clone_storage(storage);
}

std::size_t fingerprint_of(const c10::Storage& storage) {
  const UnseenOps unseen;
  const at::Tensor bytes = as_bytes(storage).cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

/// Memory that cannot be resized is shared, as with NumPy.
bool may_change_unannounced(const c10::Storage& storage) {
  return !storage.resizable() || !supports_data_access_hooks();
}

/// A device's own memory would have to travel to the host at every step.
bool is_worth_a_fingerprint(const c10::Storage& storage) {
  return !storage.resizable() || (!supports_data_access_hooks() && storage.device().is_cpu());
}

std::uint32_t version_of(const TrackedStorage& slot) {
  return slot.counter.enabled() ? slot.counter.current_version() : 0;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): an armed storage has its data
StorageTracker::~StorageTracker() {
  for (const TrackedStorage& slot : slots_) {
    if (const c10::Storage storage = slot.is_armed ? lock(slot) : c10::Storage()) {
      disable_data_access_hook(*storage.unsafeGetStorageImpl());
    }
  }
}

TrackedStorage* StorageTracker::find(const c10::StorageImpl* storage) {
  const auto entry = by_storage_.find(storage);
  return entry == by_storage_.end() ? nullptr : entry->second;
}

std::int64_t StorageTracker::counted_bytes(const c10::StorageImpl& storage) const {
  return storage.device() == device_ ? static_cast<std::int64_t>(storage.nbytes()) : 0;
}

ValueId StorageTracker::add_value(TrackedStorage* slot, std::int64_t bytes) {
  versions_.push_back({.slot = slot});
  trace_.values.push_back({.bytes = bytes});
  return static_cast<ValueId>(versions_.size()) - 1;
}

TrackedStorage& StorageTracker::add(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  slots_.push_back({.storage = tensor.storage().getWeakStorageImpl(),
                    .counter = tensor.unsafeGetTensorImpl()->version_counter()});
  TrackedStorage& slot = slots_.back();
  slot.value = add_value(&slot, counted_bytes(*storage));
  by_storage_[storage] = &slot;
  return slot;
}

TrackedStorage& StorageTracker::add_found(const at::Tensor& tensor) {
  TrackedStorage& slot = add(tensor);
  slot.is_trainable = tensor.requires_grad();
  slot.is_weight = slot.is_trainable &&
                   is_trainable_leaf(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
  slot.is_exposed = !slot.is_trainable && may_change_unannounced(tensor.storage()) &&
                    tensor.storage().nbytes() <= kLargestCopiedBytes;
  return slot;
}

TrackedStorage& StorageTracker::add_made(const at::Tensor& tensor) {
  TrackedStorage& slot = add(tensor);
  move_to(slot, State::kInUse);
  slot.is_exposed = !tensor.storage().resizable();
  arm(slot);
  return slot;
}

void StorageTracker::keep_copy(ValueId value, c10::Storage copy) {
  own_bytes_ += counted_bytes(*copy.unsafeGetStorageImpl());
  versions_[value].copy = std::move(copy);
}

ValueId StorageTracker::add_private(c10::Storage storage) {
  const ValueId value = add_value(nullptr, 0);
  keep_copy(value, std::move(storage));
  return value;
}

ValueId StorageTracker::copy_of(const TrackedStorage& slot) {
  return add_private(snapshot(lock(slot)));
}

void StorageTracker::add_recipe(plan::NodeId call, RecordedOp recipe) {
  std::vector<ValueId>& inputs = trace_.calls[call].inputs;
  for (const Operand& operand : recipe.op.operands) {
    const ValueId value = operand.ref.value;
    if (value == kNone || std::ranges::count(inputs, value) > 0) {
      continue;
    }
    inputs.push_back(value);
    Version& version = versions_[value];
    ++version.readers;
    if (!is_kept(value)) {
      trace_.values[value].readers.push_back(call);
    } else if (version.slot != nullptr) {
      TrackedStorage& slot = *version.slot;
      update_hold(slot);
      if (!slot.fingerprint && !slot.is_trainable && is_worth_a_fingerprint(slot.held)) {
        slot.fingerprint = fingerprint_of(slot.held);
      }
      slot.is_verified = false;
    }
  }
  for (const ValueId value : recipe.op.made) {
    trace_.values[value].maker = call;
  }
  recipes_.resize(call + 1);
  recipes_[call].wanted_results = static_cast<int>(recipe.op.made.size());
  recipes_[call].recipe = std::make_unique<RecordedOp>(std::move(recipe));
}

void StorageTracker::verify(TrackedStorage& slot) {
  if (!slot.fingerprint || slot.is_verified) {
    return;
  }
  slot.is_verified = !is_paused_;
  if (fingerprint_of(lock(slot)) != slot.fingerprint) {
    expose(slot, /*is_late=*/true);
  }
}

void StorageTracker::before_raw_access(TrackedStorage& slot) {
  const c10::Storage storage = lock(slot);
  if (is_paused_ && slot.state == State::kFound && storage.nbytes() > kLargestCopiedBytes) {
    slot.is_armed = slot.is_verified = false;
    if (!slot.fingerprint && versions_[slot.value].readers > 0) {
      slot.fingerprint = fingerprint_of(storage);
    }
  } else {
    expose(slot, /*is_late=*/false);
  }
}

void StorageTracker::before_unseen_writes() {
  for (TrackedStorage& slot : slots_) {
    if (slot.state == State::kFound && !slot.is_weight && versions_[slot.value].readers > 0 &&
        slot.held && slot.held.device() == device_) {
      const c10::Storage pinned = slot.held;
      before_write(slot);
      release(start_value(slot));
    }
  }
}

void StorageTracker::forget_recipes() {
  std::vector<ValueId> pending;
  for (const TrackedStorage* slot : in_use_) {
    if (!is_kept(slot->value)) {
      release_maker(std::exchange(trace_.values[slot->value].maker, plan::Trace::kKept), pending);
    }
  }
  for (const ValueId value : pending) {
    release(value);
  }
  sweep(/*in_full=*/true);
}

void StorageTracker::before_write(TrackedStorage& slot) {
  const auto needs_copy = [&] {
    return is_kept(slot.value) && versions_[slot.value].readers > 0 && !versions_[slot.value].copy;
  };
  if (needs_copy()) {
    verify(slot);
  }
  if (needs_copy() && saves_ == 0 && lock(slot).nbytes() > kLargestCopiedBytes) {
    forget_recipes();
  }
  if (needs_copy()) {
    keep_copy(slot.value, snapshot(lock(slot)));
  }
}

ValueId StorageTracker::start_value(TrackedStorage& slot) {
  const bool is_made = slot.state != State::kFound;
  if (is_made) {
    move_to(slot, State::kInUse);
    on_event_(Kind::kFree, slot.value);
  }
  versions_[slot.value].slot = nullptr;
  slot.fingerprint.reset();
  const ValueId old = std::exchange(
      slot.value, add_value(&slot, counted_bytes(*slot.storage._unsafe_get_target())));
  update_hold(slot);
  return old;
}

/// With no recursion, as chains are as long as the step.
void StorageTracker::release(ValueId value) {
  for (std::vector<ValueId> pending{value}; !pending.empty();) {
    value = pending.back();
    pending.pop_back();
    Version& version = versions_[value];
    if (version.readers > 0 || version.is_released) {
      continue;
    }
    if (version.slot != nullptr) {
      // Nothing but a recipe may have held it.
      update_hold(*version.slot);
      if (version.slot->state == State::kKept) {
        move_to(*version.slot, State::kInUse);
      }
      continue;
    }
    version.is_released = true;
    if (version.copy) {
      own_bytes_ -= counted_bytes(*std::exchange(version.copy, {}).unsafeGetStorageImpl());
    }
    if (!is_kept(value)) {
      release_maker(trace_.values[value].maker, pending);
    }
  }
}

void StorageTracker::release_maker(plan::NodeId call, std::vector<ValueId>& pending) {
  if (--recipes_[call].wanted_results == 0) {
    recipes_[call].recipe.reset();
    for (const ValueId input : trace_.calls[call].inputs) {
      --versions_[input].readers;
      pending.push_back(input);
    }
  }
}

void StorageTracker::expose(TrackedStorage& slot, bool is_late) {
  const c10::Storage storage = lock(slot);
  if (!storage || (slot.is_exposed && !is_late)) {
    return;
  }
  if (std::exchange(slot.is_armed, false)) {
    disable_data_access_hook(*storage.unsafeGetStorageImpl());
  }
  slot.is_exposed = true;
  if (!is_late) {
    before_write(slot);
  }
  release(start_value(slot));
}

/// Another thread's budget may disarm a found storage, so only announced accesses count for those.
void StorageTracker::notice_access(TrackedStorage& slot) {
  if (slot.is_armed && slot.state != State::kFound && !slot.storage.expired() &&
      !has_data_access_hook(*slot.storage._unsafe_get_target())) {
    expose(slot, /*is_late=*/true);
  }
}

void StorageTracker::disarm(TrackedStorage& slot) {
  notice_access(slot);
  if (std::exchange(slot.is_armed, false)) {
    disable_data_access_hook(*slot.storage._unsafe_get_target());
  }
}

void StorageTracker::arm(TrackedStorage& slot) {
  const bool wants_one = slot.state != State::kFound ||
                         (supports_data_access_hooks() && (is_paused_ || !slot.is_trainable));
  if (slot.is_armed || slot.is_exposed || !wants_one || slot.storage.expired()) {
    return;
  }
  slot.is_armed = enable_data_access_hook(*slot.storage._unsafe_get_target());
  if (!slot.is_armed && slot.state != State::kFound) {
    expose(slot, /*is_late=*/false);
  }
}

void StorageTracker::move_to(TrackedStorage& slot, State state) {
  const auto account = [&](int sign) -> std::vector<TrackedStorage*>* {
    const std::int64_t bytes = sign * trace_.values[slot.value].bytes;
    dropped_bytes_ += slot.state == State::kEvicted ? bytes : 0;
    own_bytes_ += slot.state == State::kKept ? bytes : 0;
    const bool can_drop = slot.state == State::kIdle && bytes != 0 && !is_kept(slot.value);
    return slot.state == State::kInUse ? &in_use_ : can_drop ? &idle_ : nullptr;
  };
  if (slot.state == state) {
    return;
  }
  if (std::vector<TrackedStorage*>* list = account(-1)) {
    list->back()->place = slot.place;
    (*list)[slot.place] = list->back();
    list->pop_back();
  }
  slot.state = state;
  if (std::vector<TrackedStorage*>* list = account(1)) {
    slot.place = list->size();
    list->push_back(&slot);
  }
}

void StorageTracker::update_hold(TrackedStorage& slot) {
  const bool holds = slot.saves > 0 || (is_kept(slot.value) && versions_[slot.value].readers > 0);
  if (holds != static_cast<bool>(slot.held)) {
    slot.held = holds ? lock(slot) : c10::Storage();
  }
}

/// For a made slot that nobody else holds.
void StorageTracker::settle(TrackedStorage& slot) {
  if (slot.held) {
    move_to(slot, slot.saves > 0 ? State::kIdle : State::kKept);
    on_event_(Kind::kIdle, slot.value);
    return;
  }
  move_to(slot, State::kGone);
  by_storage_.erase(slot.storage._unsafe_get_target());
  slot.storage.reset();
  slot.is_armed = false;
  versions_[slot.value].slot = nullptr;
  release(slot.value);
  on_event_(Kind::kFree, slot.value);
}

void StorageTracker::sweep(bool in_full) {
  sweep_credit_ += kSweptPerOp;
  if (!in_full && sweep_credit_ < in_use_.size()) {
    return;
  }
  sweep_credit_ = 0;
  for (std::size_t place = 0; place < in_use_.size();) {
    TrackedStorage& slot = *in_use_[place];
    if (slot.storage.use_count() > (slot.held ? 1 : 0)) {
      ++place;
    } else {
      settle(slot);
    }
  }
}

void StorageTracker::save(TrackedStorage& slot) {
  ++saves_;
  slot.last_saved_at = std::ssize(trace_.calls);
  if (slot.saves++ == 0) {
    slot.first_saved_at = slot.last_saved_at;
  }
  move_to(slot, State::kInUse);
  update_hold(slot);
}

void StorageTracker::unsave(TrackedStorage& slot) {
  --saves_;
  if (--slot.saves == 0) {
    update_hold(slot);
    if (slot.state != State::kInUse) {
      settle(slot);
    }
  }
}

c10::Storage StorageTracker::use(TrackedStorage& slot) {
  move_to(slot, State::kInUse);
  return slot.held;
}

bool StorageTracker::drop(TrackedStorage& slot) {
  notice_access(slot);
  if (slot.is_exposed) {
    return false;
  }
  move_to(slot, State::kEvicted);
  by_storage_.erase(slot.storage._unsafe_get_target());
  slot.storage.reset();
  slot.held = {};
  slot.is_armed = false;
  return true;
}

void StorageTracker::restore(ValueId value, const c10::Storage& storage) {
  TrackedStorage* slot = versions_[value].slot;
  if (slot == nullptr || slot->state != State::kEvicted) {
    return;
  }
  slot->held = storage;
  slot->storage = storage.getWeakStorageImpl();
  slot->was_restored = true;
  by_storage_[storage.unsafeGetStorageImpl()] = slot;
  move_to(*slot, State::kIdle);
  arm(*slot);
}

void StorageTracker::pause() {
  sweep(/*in_full=*/true);
  is_paused_ = true;
  for (TrackedStorage& slot : slots_) {
    slot.paused_version = version_of(slot);
    slot.is_verified = false;
    if (slot.held) {
      arm(slot);
    }
    // With no word of an access, it must be taken for one.
    if (slot.held && slot.state == State::kFound && !supports_data_access_hooks() &&
        (slot.held.nbytes() <= kLargestCopiedBytes || is_worth_a_fingerprint(slot.held))) {
      before_raw_access(slot);
    }
  }
}

void StorageTracker::notice_unseen_writes() {
  for (TrackedStorage& slot : slots_) {
    if (std::exchange(slot.paused_version, version_of(slot)) != version_of(slot)) {
      expose(slot, /*is_late=*/true);
    }
  }
}

void StorageTracker::resume() {
  notice_unseen_writes();
  is_paused_ = false;
  for (TrackedStorage& slot : slots_) {
    if (const c10::Storage pinned = lock(slot)) {
      disarm(slot);
      arm(slot);
    }
  }
}

bool StorageTracker::is_absent(ValueId value) const {
  const TrackedStorage* slot = versions_[value].slot;
  return !versions_[value].copy && (slot == nullptr || slot->storage.expired());
}

bool StorageTracker::is_missed(ValueId value) const {
  return !versions_[value].is_released && is_absent(value);
}

c10::Storage StorageTracker::contents(ValueId value) {
  TrackedStorage* slot = versions_[value].slot;
  c10::Storage storage = slot != nullptr ? lock(*slot) : c10::Storage();
  if (storage) {
    notice_access(*slot);
    verify(*slot);
    // Sharding libraries free a weight by resizing its storage.
    const bool is_whole =
        counted_bytes(*storage.unsafeGetStorageImpl()) >= trace_.values[value].bytes;
    storage = versions_[value].slot != nullptr && is_whole ? storage : c10::Storage();
  }
  storage = versions_[value].copy ? versions_[value].copy : storage;
  if (!storage && is_kept(value)) {
    throw std::runtime_error(
        "the memory budget has dropped a saved tensor, and one that it was computed from has since "
        "been modified or freed, outside the budget's scope or with no op. Change it after "
        "backward, or use a clone of it.");
  }
  return storage;
}

std::int64_t StorageTracker::oldest_save() const {
  std::int64_t oldest = std::ssize(trace_.calls);
  for (const TrackedStorage& slot : slots_) {
    oldest = slot.saves > 0 ? std::min(oldest, slot.first_saved_at) : oldest;
  }
  return oldest;
}

void StorageTracker::for_each_live(const std::function<void(const TrackedStorage&)>& visit) const {
  for (const auto& [storage, slot] : by_storage_) {
    if (slot->state != State::kFound && !slot->storage.expired()) {
      visit(*slot);
    }
  }
}

}  // namespace refleet::detail
