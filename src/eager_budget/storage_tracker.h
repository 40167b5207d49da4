// The eager budget's table of a running step's storages: what each holds, who still needs it, and
// which op can compute it again.
//
// A *value* is one version of a storage's contents, so each write starts a new one. Its *producer*
// is the RecordedOp that computed it. A value with no producer (a weight, an input, the result of
// an op that cannot be repeated) is *pinned*: it is never evicted, and is copied before a write if
// a recorded op reads it. A recorded op lives for as long as a live value may need it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "eager_budget/recorded_op.h"
#include "interop/tensor/storage_watch.h"
#include "plan/trace.h"

namespace refleet::detail {

/// An op gets a copy of an operand that may change, such as a running mean, up to this size.
inline constexpr std::size_t kLargestCopiedBytes = 16 << 10;

/// The tracker's entry for one storage. It outlives an eviction.
struct TrackedStorage {
  enum class State : std::uint8_t {
    kExternal,  ///< No op of this step allocated it.
    kInUse,     ///< The user's code or a running op refers to it.
    kIdle,      ///< Held only for backward.
    kPinned,    ///< Held only as a pinned input of recorded ops.
    kEvicted,
    kFreed,
  };

  /// Null once the storage is evicted or freed.
  [[nodiscard]] c10::Storage lock() const { return {storage.lock()}; }

  State state = State::kExternal;
  WeakStorage storage;
  /// Set while a saved tensor, or a recorded op that reads a pinned value, needs the storage.
  c10::Storage held{};
  ValueId value = kNone;
  plan::NodeId made_by = kNone;
  /// How many saved tensors view it, and how many calls had run at the first and the last save.
  int saves = 0;
  std::int64_t first_saved_at = 0;
  std::int64_t last_saved_at = 0;
  bool was_restored = false;
  /// Code outside the dispatcher has its data pointer, and may write at any time.
  bool has_escaped = false;
  bool has_hook = false;
  /// Hand-bound kernels read such storages constantly, so an access does not copy a large one.
  bool is_trainable = false;
  /// A trainable leaf, and not just a result with a history.
  bool is_weight = false;
  /// Detects unobserved changes to a pinned value that recorded ops read.
  std::shared_ptr<StorageWatch> watch{};
  bool is_verified = false;
  /// A second owner of the value's memory, in case the storage is resized to nothing.
  c10::Storage kept_memory{};
  /// The tensor's version counter, which reveals writes made while the tracker is paused.
  c10::VariableVersion counter;
  std::uint32_t paused_version = 0;
  /// Its index in the tracker's list of storages in use, or of idle ones.
  std::size_t list_index = 0;
};

class StorageTracker {
 public:
  using Event = plan::Trace::Event;
  using State = TrackedStorage::State;
  using OnEvent = std::function<void(Event::Kind, std::int32_t id)>;

  /// Adds its values to `trace`. Only bytes on `device` count.
  StorageTracker(plan::Trace& trace, c10::Device device, OnEvent on_event)
      : trace_(trace), device_(device), on_event_(std::move(on_event)) {}
  StorageTracker(const StorageTracker&) = delete;
  StorageTracker& operator=(const StorageTracker&) = delete;
  ~StorageTracker();

  [[nodiscard]] TrackedStorage* find(const c10::StorageImpl* storage);
  TrackedStorage& add_external(const at::Tensor& tensor);
  /// The result's value is pinned until add_producer() claims it.
  TrackedStorage& add_result(const at::Tensor& tensor);
  /// Adds a pinned value that nothing else can write. A recorded op must then read it.
  ValueId add_private(c10::Storage storage);
  ValueId add_private_copy(const TrackedStorage& tracked);
  /// Makes the op the producer of its results. `call` is its index in the trace.
  void add_producer(plan::NodeId call, RecordedOp recorded);

  /// Copies the current value, if it is pinned and a recorded op reads it.
  void before_write(TrackedStorage& tracked);
  /// Starts a new value after a write. Returns the old one, which the caller must release().
  [[nodiscard]] ValueId start_value(TrackedStorage& tracked);
  /// Forgets the value if nothing needs it, and in turn its producer and that op's inputs.
  void release(ValueId value);
  /// Pins every live value, which frees all that only recorded ops hold. Nothing may be saved.
  void pin_live_values();

  /// Starts a pinned value in each storage that is in use. Earlier readers keep the old values.
  void start_pinned_values();

  void save(TrackedStorage& tracked);
  void unsave(TrackedStorage& tracked);
  /// Hands backward a storage that is not evicted.
  c10::Storage use(TrackedStorage& tracked);
  /// Finds the storages that the user's code has let go of. Unless `in_full`, it may put that off.
  void sweep(bool in_full);
  /// The candidates for eviction. Skip those that a rematerialization refers to.
  [[nodiscard]] const std::vector<TrackedStorage*>& idle() const { return idle_; }
  /// Returns false, and frees nothing, if the storage turns out to have escaped.
  bool evict(TrackedStorage& tracked);
  /// Gives an evicted value its recomputed storage. Does nothing for other values.
  void restore(ValueId value, const c10::Storage& storage);

  // Writes that no op declares: see unobserved_writes.cpp.
  void mark_escaped(TrackedStorage& tracked, bool may_have_changed);
  void before_raw_access(TrackedStorage& tracked);
  /// Treats as overwritten each external value on the device that recorded ops read, but weights.
  void before_unobserved_writes();
  /// From now on, an external storage that is freed and filled again has its old contents.
  void trust_refills() { trusts_refills_ = true; }
  /// While this is set, an access to an external storage is such a refill, or only reads.
  void set_refilling(bool is_refilling) { is_refilling_ = is_refilling; }
  [[nodiscard]] std::int64_t count_freed_inputs() const;
  /// If the value is external, its memory stays for as long as recorded ops read it.
  void keep_memory_of(ValueId value);
  /// A storage's DataAccessHook is off only during an op whose reads and writes are known.
  void disable_hook(TrackedStorage& tracked);
  void enable_hook(TrackedStorage& tracked);
  /// Between pause() and resume() ops are not observed, and check_versions() finds their writes.
  /// Unless it `listens`, it lets writes through a data pointer pass.
  void pause(bool listens);
  void check_versions();
  void resume();

  /// Null if the value must be recomputed. Throws std::runtime_error if it is pinned but lost.
  [[nodiscard]] c10::Storage contents(ValueId value);
  /// Whether the value has no memory now, but may still be needed.
  [[nodiscard]] bool is_missing(ValueId value) const;
  [[nodiscard]] bool is_pinned(ValueId value) const {
    return trace_.values[value].producer == plan::Trace::kPinned;
  }
  [[nodiscard]] const RecordedOp& producer(plan::NodeId call) const { return *producers_[call].op; }
  [[nodiscard]] std::int64_t saves() const { return saves_; }
  [[nodiscard]] std::int64_t evicted_bytes() const { return evicted_bytes_; }
  /// How many calls had run when the oldest live tensor was saved.
  [[nodiscard]] std::int64_t oldest_save() const;
  /// The bytes that only recorded ops need, which a step with no budget would not hold.
  [[nodiscard]] std::int64_t overhead_bytes() const { return overhead_bytes_; }
  /// Visits the storages that this step has allocated and that are in memory.
  void for_each_live(const std::function<void(const TrackedStorage&)>& visit) const;

 private:
  struct ValueState {
    /// Null once the storage holds a later value, or is freed.
    TrackedStorage* tracked = nullptr;
    c10::Storage copy{};
    /// How many live recorded ops read the value.
    int readers = 0;
    bool is_released = false;
  };

  struct Producer {
    std::unique_ptr<RecordedOp> op;
    int wanted_results = 0;
  };

  TrackedStorage& add(const at::Tensor& tensor);
  ValueId add_value(TrackedStorage* tracked, std::int64_t bytes);
  [[nodiscard]] std::int64_t counted_bytes(const c10::StorageImpl& storage) const;
  void keep_copy(ValueId value, c10::Storage copy);
  void check_hook(TrackedStorage& tracked);
  void watch(TrackedStorage& tracked);
  void verify(TrackedStorage& tracked);
  [[nodiscard]] bool is_being_refilled(const TrackedStorage& tracked) const;
  [[nodiscard]] bool is_pinned_input(ValueId value) const {
    return is_pinned(value) && values_[value].readers > 0;
  }
  void release_producer(plan::NodeId call, std::vector<ValueId>& pending);
  void move_to(TrackedStorage& tracked, State state);
  void update_hold(TrackedStorage& tracked);
  void on_unreferenced(TrackedStorage& tracked);

  plan::Trace& trace_;
  c10::Device device_;
  OnEvent on_event_;
  std::deque<TrackedStorage> storages_;
  std::unordered_map<const c10::StorageImpl*, TrackedStorage*> by_storage_;
  std::vector<ValueState> values_;
  std::vector<Producer> producers_;  ///< By call.
  std::vector<TrackedStorage*> in_use_;
  std::vector<TrackedStorage*> idle_;
  std::size_t sweep_credit_ = 0;
  std::int64_t saves_ = 0;
  std::int64_t evicted_bytes_ = 0;
  std::int64_t overhead_bytes_ = 0;
  bool is_paused_ = false;
  bool trusts_refills_ = false;
  bool is_refilling_ = false;
};

}  // namespace refleet::detail
