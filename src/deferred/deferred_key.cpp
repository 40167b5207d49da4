#include "deferred/deferred_key.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <utility>

#include "deferred/deferrer.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {
namespace {

struct ThreadDeferrer {
  Deferrer* deferrer = nullptr;
  DeferringStep* step = nullptr;
};

thread_local ThreadDeferrer thread_deferrer;

/// Stands in for a budget during one call outside any scope.
class DeferringObserver final : public OpObserver {
 public:
  void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               torch::jit::Stack& stack) override {
    if (!deferrer.take(op, OpInfo(op), keys, stack, nullptr)) {
      op.redispatchBoxed(keys, &stack);
    }
  }

  Deferrer deferrer{/*starts=*/false};
};

bool deferred_key_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet /*below*/,
                         torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard excluded(kWrapperKey);
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  // tolist() and numpy() call this op, which returns its argument, and then read the memory.
  if (op.schema().name() == "aten::resolve_neg") {
    compute_deferred(arguments, "tolist() or numpy()");
  } else if (DispatchMode::is_paused() ||
             (DispatchMode::is_open() && thread_deferrer.deferrer == nullptr)) {
    compute_deferred(arguments, op.schema().name());
  }
  update_deferred_keys(arguments);
  if (DispatchMode::is_open() || deferred_storages_in(arguments).empty()) {
    op.callBoxed(stack);
    return true;
  }
  DeferringObserver observer;
  {
    const DispatchMode mode(observer, DispatchMode::Purpose::kBudget);
    op.callBoxed(stack);
  }
  observer.deferrer.compute({}, "", nullptr);
  return true;
}

}  // namespace

void claim_deferred_key() {
  set_wrapper_kernel(Wrapper::kDeferred, &deferred_key_kernel);
}

void set_thread_deferrer(Deferrer* deferrer, DeferringStep* step) {
  thread_deferrer = {.deferrer = deferrer, .step = step};
}

std::vector<c10::Storage> deferred_storages_in(std::span<const c10::IValue> items) {
  std::vector<c10::Storage> storages;
  for_each_tensor(items, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (is_deferred(tensor)) {
      storages.push_back(tensor.storage());
    }
  });
  return storages;
}

void update_deferred_keys(std::span<const c10::IValue> items) {
  for_each_tensor(items, [](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    update_deferred_key(tensor);
  });
}

void compute_deferred(std::span<const c10::IValue> items, std::string_view reader) {
  std::vector<c10::Storage> storages = deferred_storages_in(items);
  if (storages.empty()) {
    return;
  }
  if (thread_deferrer.deferrer != nullptr) {
    thread_deferrer.deferrer->compute(std::move(storages), reader, thread_deferrer.step);
  } else {
    Deferrer(/*starts=*/false).compute(std::move(storages), reader, nullptr);
  }
  update_deferred_keys(items);
}

}  // namespace refleet::detail
