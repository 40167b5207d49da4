// Follows a running step's storages: what each holds, who needs it, and how to make it again.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "eager_budget/recorded_op.h"
#include "plan/trace.h"

namespace refleet::detail {

/// An op gets a copy of an operand that may change, such as a running mean, up to this size.
inline constexpr std::size_t kLargestCopiedBytes = 16 << 10;

/// A storage, or the place of one that was dropped.
struct TrackedStorage {
  enum class State : std::uint8_t {
    /// No op of this step has made it.
    kFound,
    /// Someone beside the ledger holds it.
    kInUse,
    /// Only saved for backward.
    kIdle,
    /// Only an input, which cannot be made again, of ops that may have to be.
    kKept,
    kEvicted,
    kGone,
  };

  State state = State::kFound;
  WeakStorage storage;
  c10::Storage held{};
  ValueId value = kNone;
  plan::NodeId made_by = kNone;
  /// Autograd's saved tensors on it, and how many calls had run at the first and the last.
  int saves = 0;
  std::int64_t first_saved_at = 0;
  std::int64_t last_saved_at = 0;
  bool was_restored = false;
  /// Code outside the dispatcher has its pointer, and may write at any time.
  bool is_exposed = false;
  bool is_armed = false;
  /// Trainable weights get no tripwire while ops are seen: hand-bound kernels read them all the
  /// time.
  bool is_trainable = false;
  /// A trainable leaf, and not just a result with a history.
  bool is_weight = false;
  /// Of a large found value that may change unseen: a copy would cost too much, so it is checked.
  std::optional<std::size_t> fingerprint{};
  bool is_verified = false;
  /// Shows writes while no tap is open.
  c10::VariableVersion counter;
  std::uint32_t paused_version = 0;
  /// In the list of slots in use, or of idle ones.
  std::size_t place = 0;
};

/// A value is one version of one storage, as in a program. It is `kept` if no recipe makes it.
class StorageTracker {
 public:
  using Event = plan::Trace::Event;
  using OnEvent = std::function<void(Event::Kind, std::int32_t id)>;

  /// Only bytes on `device` count.
  StorageTracker(plan::Trace& trace, c10::Device device, OnEvent on_event)
      : trace_(trace), device_(device), on_event_(std::move(on_event)) {}
  StorageTracker(const StorageTracker&) = delete;
  StorageTracker& operator=(const StorageTracker&) = delete;
  ~StorageTracker();

  [[nodiscard]] TrackedStorage* find(const c10::StorageImpl* storage);
  TrackedStorage& add_found(const at::Tensor& tensor);
  /// Its value is kept, until a recipe claims it.
  TrackedStorage& add_made(const at::Tensor& tensor);
  /// A kept value that nothing else can write. It must be given to a recipe.
  ValueId add_private(c10::Storage storage);
  /// A private copy of what the slot holds now.
  ValueId copy_of(const TrackedStorage& slot);
  /// Makes the recipe the maker of its results. `call` is its place in the trace.
  void add_recipe(plan::NodeId call, RecordedOp recipe);

  /// Saves the slot's value, if a recipe needs it and nothing can make it again.
  void before_write(TrackedStorage& slot);
  /// The old value goes, once `release(returned)` is called.
  [[nodiscard]] ValueId start_value(TrackedStorage& slot);
  void release(ValueId value);
  /// `is_late` says that the contents may have changed already.
  void expose(TrackedStorage& slot, bool is_late);
  void before_raw_access(TrackedStorage& slot);
  /// Takes every found value on the device that a recipe needs for overwritten, but for weights.
  void before_unseen_writes();
  /// While nothing is saved: keeps every live value, which frees all that only recipes hold.
  void forget_recipes();
  /// Around an op whose reads and writes are known.
  void disarm(TrackedStorage& slot);
  void arm(TrackedStorage& slot);

  void save(TrackedStorage& slot);
  void unsave(TrackedStorage& slot);
  /// For backward. The slot must not be dropped.
  c10::Storage use(TrackedStorage& slot);
  /// Notices what others have let go of. With `in_full` false it may put that off.
  void sweep(bool in_full);
  /// Slots that can be dropped, unless someone has pinned them.
  [[nodiscard]] const std::vector<TrackedStorage*>& idle() const { return idle_; }
  /// False if it has turned out to be exposed.
  bool drop(TrackedStorage& slot);
  /// Does nothing unless the value was dropped.
  void restore(ValueId value, const c10::Storage& storage);

  /// Around a time in which ops go unseen.
  void pause();
  void notice_unseen_writes();
  void resume();

  /// Null if it is absent. Throws std::runtime_error for a kept value that was overwritten unseen.
  [[nodiscard]] c10::Storage contents(ValueId value);
  [[nodiscard]] bool is_absent(ValueId value) const;
  /// Absent, and not yet done with.
  [[nodiscard]] bool is_missed(ValueId value) const;
  [[nodiscard]] bool is_kept(ValueId value) const {
    return trace_.values[value].maker == plan::Trace::kKept;
  }
  [[nodiscard]] const RecordedOp& recipe(plan::NodeId call) const { return *recipes_[call].recipe; }
  [[nodiscard]] std::int64_t saves() const { return saves_; }
  [[nodiscard]] std::int64_t dropped_bytes() const { return dropped_bytes_; }
  /// How many calls had run when the oldest live tensor was saved.
  [[nodiscard]] std::int64_t oldest_save() const;
  /// What only recipes need, and a plain step would not hold.
  [[nodiscard]] std::int64_t own_bytes() const { return own_bytes_; }
  /// The made slots that have their storage.
  void for_each_live(const std::function<void(const TrackedStorage&)>& visit) const;

 private:
  struct Version {
    /// While it is that slot's value.
    TrackedStorage* slot = nullptr;
    c10::Storage copy{};
    /// Live recipes.
    int readers = 0;
    bool is_released = false;
  };

  struct Maker {
    std::unique_ptr<RecordedOp> recipe;
    int wanted_results = 0;
  };

  TrackedStorage& add(const at::Tensor& tensor);
  ValueId add_value(TrackedStorage* slot, std::int64_t bytes);
  [[nodiscard]] std::int64_t counted_bytes(const c10::StorageImpl& storage) const;
  void keep_copy(ValueId value, c10::Storage copy);
  void notice_access(TrackedStorage& slot);
  void verify(TrackedStorage& slot);
  void release_maker(plan::NodeId call, std::vector<ValueId>& pending);
  void move_to(TrackedStorage& slot, TrackedStorage::State state);
  void update_hold(TrackedStorage& slot);
  void settle(TrackedStorage& slot);

  plan::Trace& trace_;
  c10::Device device_;
  OnEvent on_event_;
  std::deque<TrackedStorage> slots_;
  std::unordered_map<const c10::StorageImpl*, TrackedStorage*> by_storage_;
  std::vector<Version> versions_;
  /// By call.
  std::vector<Maker> recipes_;
  std::vector<TrackedStorage*> in_use_;
  std::vector<TrackedStorage*> idle_;
  std::size_t sweep_credit_ = 0;
  std::int64_t saves_ = 0;
  std::int64_t dropped_bytes_ = 0;
  std::int64_t own_bytes_ = 0;
  bool is_paused_ = false;
};

}  // namespace refleet::detail
