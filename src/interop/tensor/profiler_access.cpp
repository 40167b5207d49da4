#include "interop/tensor/profiler_access.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {
namespace {

/// The operands of the op whose callbacks are running, that are forbidden otherwise.
thread_local std::vector<c10::StorageImpl*> shown_to_profiler;

void show_to_profiler(const c10::IValue& input) {
  if (input.isTensorList()) {
    std::ranges::for_each(input.toListRef(), show_to_profiler);
  } else if (input.isTensor() && input.toTensor().defined()) {
    const c10::Storage& storage = input.toTensor().unsafeGetTensorImpl()->unsafe_storage();
    if (storage && std::exchange(data_access_flag(*storage.unsafeGetStorageImpl()), false)) {
      shown_to_profiler.push_back(storage.unsafeGetStorageImpl());
    }
  }
}

std::unique_ptr<at::ObserverContext> before_profiler(const at::RecordFunction& op) {
  std::ranges::for_each(op.inputs(), show_to_profiler);
  return nullptr;
}

std::unique_ptr<at::ObserverContext> after_profiler(const at::RecordFunction& /*op*/) {
  for (c10::StorageImpl* storage : std::exchange(shown_to_profiler, {})) {
    data_access_flag(*storage) = true;
  }
  return nullptr;
}

}  // namespace

ProfilerAccess::ProfilerAccess() {
  namespace profiler = torch::profiler::impl;
  if (!profiler::profilerEnabled() || !profiler::getProfilerConfig().report_input_shapes) {
    return;
  }
  for (const auto callback : {&after_profiler, &before_profiler}) {
    callbacks_.push_back(
        at::addThreadLocalCallback(at::RecordFunctionCallback(callback).needsInputs(true)));
  }
  // Callbacks run in the order of this list, so move the last to the front.
  at::RecordFunctionTLS state = at::get_record_function_tls_();
  std::ranges::rotate(state.sorted_tls_callbacks_, state.sorted_tls_callbacks_.end() - 1);
  at::set_record_function_tls_(state);
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only deregisters
ProfilerAccess::~ProfilerAccess() {
  std::ranges::for_each(callbacks_, at::removeCallback);
}

}  // namespace refleet::detail
