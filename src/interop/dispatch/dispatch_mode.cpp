#include "interop/dispatch/dispatch_mode.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "interop/dispatch/composite_ops.h"

namespace refleet::detail {
namespace {

constexpr c10::DispatchKey kTapKey = c10::DispatchKey::Fake;
/// Where torch has its own use for the tap's key, a thread that includes that key takes other paths
/// through ATen. It then includes this one, far above, whose kernel adds the tap's to each call.
constexpr c10::DispatchKey kFeedKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

OpObserver*& thread_observer() {
  thread_local OpObserver* observer = nullptr;
  return observer;
}

std::atomic<OpObserver*>& capture_observer() {
  static std::atomic<OpObserver*> observer = nullptr;
  return observer;
}

OpObserver* current_observer() {
  return thread_observer() != nullptr ? thread_observer() : capture_observer().load();
}

c10::DispatchKeySet below(c10::DispatchKey key, c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

void tap_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = below(kTapKey, keys);
  OpObserver* observer = current_observer();
  // Inference mode lets such ops through whole. Their parts are what every other mode shows.
  if (observer == nullptr || is_only_composite(op, keys)) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  const PausedDispatchMode paused;
  observer->observe(op, keys, *stack);
}

/// Registrations are for the whole process.
class Kernels {
 public:
  /// Never destroyed, since a budget may outlive other statics.
  static Kernels& instance() {
    static auto& kernels = *std::make_unique<Kernels>().release();
    return kernels;
  }

  /// Returns the key that a tapped thread includes.
  c10::DispatchKey add_user(bool is_tap) {
    const std::scoped_lock lock(mutex_);
    if (!fallback_) {
      c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
      is_fed_ = dispatcher.hasBackendFallbackForDispatchKey(kTapKey);
      fallback_ = dispatcher.registerFallback(
          is_fed_ ? kFeedKey : kTapKey,
          is_fed_ ? c10::KernelFunction::makeFromBoxedFunction<&feed_kernel>()
                  : c10::KernelFunction::makeFromBoxedFunction<&tap_kernel>(),
          "refleet");
    }
    ++users_;
    taps_ += is_tap ? 1 : 0;
    return is_fed_ ? kFeedKey : kTapKey;
  }

  void remove_user(bool is_tap) {
    const std::scoped_lock lock(mutex_);
    taps_ -= is_tap ? 1 : 0;
    // They hide the key's own fallback from its owner.
    if (taps_ == 0) {
      by_op_.clear();
    }
    if (--users_ == 0) {
      fallback_.reset();
    }
  }

  [[nodiscard]] bool is_fed() const { return is_fed_; }

 private:
  static void feed_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
    keys = below(kFeedKey, keys);
    if (c10::impl::tls_is_dispatch_key_excluded(kTapKey)) {
      op.redispatchBoxed(keys, stack);
      return;
    }
    // Fake tensors, as while torch.compile traces, are none of ours.
    const bool is_tapped = current_observer() != nullptr && !keys.has(kTapKey);
    instance().cover(op, is_tapped);
    op.redispatchBoxed(is_tapped ? keys.add(kTapKey) : keys, stack);
  }

  void cover(const c10::OperatorHandle& op, bool is_tapped) {
    const std::scoped_lock lock(mutex_);
    if (!is_tapped && taps_ == 1 && thread_observer() != nullptr) {
      by_op_.clear();
    } else if (is_tapped && !by_op_.contains(op)) {
      by_op_.emplace(op, c10::Dispatcher::singleton().registerImpl(
                             op.operator_name(), kTapKey,
                             c10::KernelFunction::makeFromBoxedFunction<&tap_kernel>(),
                             std::nullopt, nullptr, "refleet"));
    }
  }

  std::mutex mutex_;
  std::optional<c10::RegistrationHandleRAII> fallback_;
  std::unordered_map<c10::OperatorHandle, c10::RegistrationHandleRAII> by_op_;
  std::atomic<bool> is_fed_ = false;
  int users_ = 0;
  int taps_ = 0;
};

}  // namespace

DispatchMode::DispatchMode(OpObserver& observer, Purpose purpose)
    : purpose_(purpose), included_(Kernels::instance().add_user(/*is_tap=*/true)) {
  thread_observer() = &observer;
  if (purpose == Purpose::kCapture) {
    capture_observer() = &observer;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only deregisters
DispatchMode::~DispatchMode() {
  if (purpose_ == Purpose::kCapture) {
    capture_observer() = nullptr;
  }
  thread_observer() = nullptr;
  Kernels::instance().remove_user(/*is_tap=*/true);
}

std::shared_ptr<void> DispatchMode::keep_ready() {
  Kernels::instance().add_user(/*is_tap=*/false);
  return {nullptr, [](void* /*nothing*/) { Kernels::instance().remove_user(/*is_tap=*/false); }};
}

bool DispatchMode::is_capturing() {
  return c10::impl::tls_is_dispatch_key_included(Kernels::instance().is_fed() ? kFeedKey
                                                                              : kTapKey) &&
         current_observer() != nullptr && current_observer() == capture_observer();
}

std::size_t DispatchMode::stacks_per_call() {
  return Kernels::instance().is_fed() ? 2 : 1;
}

PausedDispatchMode::PausedDispatchMode() : excluded_(c10::DispatchKeySet({kTapKey, kFeedKey})) {}

}  // namespace refleet::detail
