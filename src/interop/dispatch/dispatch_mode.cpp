#include "interop/dispatch/dispatch_mode.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "interop/dispatch/op_info.h"

namespace refleet::detail {
namespace {

constexpr c10::DispatchKey kModeKey = c10::DispatchKey::Fake;
/// Newer torch has its own fallback on kModeKey, and a thread that includes that key takes other
/// paths through ATen. A thread then includes this key instead, far above it, whose kernel adds
/// kModeKey to each call and registers our kernel for that op.
constexpr c10::DispatchKey kEntryKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local OpObserver* thread_observer = nullptr;
std::atomic<OpObserver*> capture_observer = nullptr;

OpObserver* current_observer() {
  return thread_observer != nullptr ? thread_observer : capture_observer.load();
}

c10::DispatchKeySet keys_below(c10::DispatchKey key, c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

void mode_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  keys = keys_below(kModeKey, keys);
  OpObserver* observer = current_observer();
  // Only inference mode lets a composite op get this far. Show its parts, as other modes do.
  if (observer == nullptr || is_only_composite(op, keys)) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  const PausedDispatchMode paused;
  observer->observe(op, keys, *stack);
}

/// The process-wide registrations, counted by their users: modes, and results of keep_registered().
class ModeRegistrations {
 public:
  /// Never destroyed, since a budget may outlive other statics.
  static ModeRegistrations& instance() {
    static auto& kernels = *std::make_unique<ModeRegistrations>().release();
    return kernels;
  }

  /// Returns the key that a thread with a mode must include.
  c10::DispatchKey add_user(bool is_mode) {
    const std::scoped_lock lock(mutex_);
    if (!fallback_) {
      c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
      uses_entry_key_ = dispatcher.hasBackendFallbackForDispatchKey(kModeKey);
      fallback_ = dispatcher.registerFallback(
          uses_entry_key_ ? kEntryKey : kModeKey,
          uses_entry_key_ ? c10::KernelFunction::makeFromBoxedFunction<&entry_kernel>()
                          : c10::KernelFunction::makeFromBoxedFunction<&mode_kernel>(),
          "refleet");
    }
    ++users_;
    modes_ += is_mode ? 1 : 0;
    return uses_entry_key_ ? kEntryKey : kModeKey;
  }

  void remove_user(bool is_mode) {
    const std::scoped_lock lock(mutex_);
    modes_ -= is_mode ? 1 : 0;
    // Kernels for single ops hide torch's own fallback on that key, so they go with the last mode.
    if (modes_ == 0) {
      by_op_.clear();
    }
    if (--users_ == 0) {
      fallback_.reset();
    }
  }

  [[nodiscard]] bool uses_entry_key() const { return uses_entry_key_; }

 private:
  static void entry_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
    keys = keys_below(kEntryKey, keys);
    if (c10::impl::tls_is_dispatch_key_excluded(kModeKey)) {
      op.redispatchBoxed(keys, stack);
      return;
    }
    // Leave fake tensors alone, such as those that torch.compile traces with.
    const bool is_observed = current_observer() != nullptr && !keys.has(kModeKey);
    instance().update_op_kernel(op, is_observed);
    op.redispatchBoxed(is_observed ? keys.add(kModeKey) : keys, stack);
  }

  void update_op_kernel(const c10::OperatorHandle& op, bool is_observed) {
    const std::scoped_lock lock(mutex_);
    if (!is_observed && modes_ == 1 && thread_observer != nullptr) {
      by_op_.clear();
    } else if (is_observed && !by_op_.contains(op)) {
      by_op_.emplace(op, c10::Dispatcher::singleton().registerImpl(
                             op.operator_name(), kModeKey,
                             c10::KernelFunction::makeFromBoxedFunction<&mode_kernel>(),
                             std::nullopt, nullptr, "refleet"));
    }
  }

  std::mutex mutex_;
  std::optional<c10::RegistrationHandleRAII> fallback_;
  std::unordered_map<c10::OperatorHandle, c10::RegistrationHandleRAII> by_op_;
  std::atomic<bool> uses_entry_key_ = false;
  int users_ = 0;
  int modes_ = 0;
};

}  // namespace

DispatchMode::DispatchMode(OpObserver& observer, Purpose purpose)
    : purpose_(purpose), included_(ModeRegistrations::instance().add_user(/*is_mode=*/true)) {
  thread_observer = &observer;
  if (purpose == Purpose::kCapture) {
    capture_observer = &observer;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only deregisters
DispatchMode::~DispatchMode() {
  if (purpose_ == Purpose::kCapture) {
    capture_observer = nullptr;
  }
  thread_observer = nullptr;
  ModeRegistrations::instance().remove_user(/*is_mode=*/true);
}

std::shared_ptr<void> DispatchMode::keep_registered() {
  ModeRegistrations::instance().add_user(/*is_mode=*/false);
  return {nullptr,
          [](void* /*nothing*/) { ModeRegistrations::instance().remove_user(/*is_mode=*/false); }};
}

bool DispatchMode::is_open() {
  return c10::impl::tls_is_dispatch_key_included(
             ModeRegistrations::instance().uses_entry_key() ? kEntryKey : kModeKey) &&
         current_observer() != nullptr;
}

bool DispatchMode::is_paused() {
  return c10::impl::tls_is_dispatch_key_excluded(kModeKey);
}

bool DispatchMode::is_capturing() {
  return is_open() && current_observer() == capture_observer;
}

std::size_t DispatchMode::stacks_per_call() {
  return ModeRegistrations::instance().uses_entry_key() ? 2 : 1;
}

PausedDispatchMode::PausedDispatchMode() : excluded_(c10::DispatchKeySet({kModeKey, kEntryKey})) {}

}  // namespace refleet::detail
