#include "runtime/op_tap.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/composite_ops.h"

namespace refleet::detail {
namespace {

constexpr c10::DispatchKey kTapKey = c10::DispatchKey::Fake;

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

void tap_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTapKey);
  OpObserver* observer = current_observer();
  // Inference mode lets such ops through whole. Their parts are what every other mode shows.
  if (observer == nullptr || is_only_composite(op, keys)) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  const PausedTap paused;
  observer->observe(op, keys, *stack);
}

/// The kernels are registered for the whole process, for as long as any tap is open. Returns
/// whether they are one fallback.
bool count_taps(int change) {
  static std::mutex mutex;
  // Never destroyed, since a budget may outlive this function's statics.
  static auto& kernels = *std::make_unique<std::vector<c10::RegistrationHandleRAII>>().release();
  static int taps = 0;
  const std::scoped_lock lock(mutex);
  taps += change;
  if (taps == 0) {
    kernels.clear();
  } else if (kernels.empty()) {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    const auto kernel = c10::KernelFunction::makeFromBoxedFunction<&tap_kernel>();
    // A fallback is quicker, and covers ops that are defined later. But a key can have only one.
    if (!dispatcher.hasBackendFallbackForDispatchKey(kTapKey)) {
      kernels.push_back(dispatcher.registerFallback(kTapKey, kernel, "refleet"));
      return true;
    }
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      kernels.push_back(
          dispatcher.registerImpl(name, kTapKey, kernel, std::nullopt, nullptr, "refleet"));
    }
  }
  return kernels.size() == 1;
}

}  // namespace

OpTap::OpTap(OpObserver& observer, Purpose purpose) : purpose_(purpose), included_(kTapKey) {
  count_taps(1);
  thread_observer() = &observer;
  if (purpose == Purpose::kCapture) {
    capture_observer() = &observer;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only deregisters
OpTap::~OpTap() {
  if (purpose_ == Purpose::kCapture) {
    capture_observer() = nullptr;
  }
  thread_observer() = nullptr;
  count_taps(-1);
}

std::shared_ptr<void> OpTap::keep_ready() {
  const bool is_fallback = count_taps(1);
  const std::shared_ptr<void> counted(nullptr, [](void* /*nothing*/) { count_taps(-1); });
  // A kernel for each op would hide the fallback from its owner.
  return is_fallback ? counted : nullptr;
}

bool OpTap::is_capturing() {
  return c10::impl::tls_is_dispatch_key_included(kTapKey) && current_observer() != nullptr &&
         current_observer() == capture_observer();
}

std::size_t OpTap::known_ops() {
  return c10::Dispatcher::singleton().getAllOpNames().size();
}

PausedTap::PausedTap() : excluded_(kTapKey) {}

}  // namespace refleet::detail
