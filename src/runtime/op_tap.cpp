#include "runtime/op_tap.h"

#include <optional>

#include "runtime/composite_ops.h"

namespace refleet::detail {
namespace {

constexpr c10::DispatchKey kTapKey = c10::DispatchKey::Fake;

OpObserver*& open_observer() {
  static OpObserver* observer = nullptr;
  return observer;
}

void tap_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTapKey);
  // Inference mode lets such ops through whole. Their parts are what every other mode shows.
  if (is_only_composite(op, keys)) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  const PausedTap paused;
  open_observer()->observe(op, keys, *stack);
}

}  // namespace

OpTap::OpTap(OpObserver& observer) : included_(kTapKey) {
  open_observer() = &observer;
  // A kernel for each op, since a key can have only one fallback and torch wants this key's.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    kernels_.push_back(dispatcher.registerImpl(
        name, kTapKey, c10::KernelFunction::makeFromBoxedFunction<&tap_kernel>(), std::nullopt,
        nullptr, "refleet"));
  }
}

OpTap::~OpTap() {
  open_observer() = nullptr;
}

bool OpTap::is_open() {
  return c10::impl::tls_is_dispatch_key_included(kTapKey);
}

std::size_t OpTap::known_ops() {
  return c10::Dispatcher::singleton().getAllOpNames().size();
}

PausedTap::PausedTap() : excluded_(kTapKey) {}

}  // namespace refleet::detail
