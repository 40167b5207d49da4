// The part of EagerStep that serves a model under FSDP2. Its ops are not recorded, so gathered
// weights look like any others from before the step, except that they lose their memory for a
// while.
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "eager_budget/eager_step.h"
#include "interop/tensor/arguments.h"

namespace refleet::detail {

void EagerStep::trust_refills() {
  const Lock lock(mutex_);
  tracker_.trust_refills();
}

/// Unlike run_kernel(), this leaves the streams alone, so that FSDP2's collectives still overlap.
void EagerStep::run_op_of_fsdp(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  Lock lock(mutex_);
  unsave_released();
  const auto arguments = std::span(stack).last(handle.schema().arguments().size());
  if (handle.schema().name() == "fsdp::all_gather_copy_in") {
    gathered_bytes_ = std::max<std::int64_t>(
        gathered_bytes_, arguments[1].toTensor().numel() * arguments[1].toTensor().element_size());
  }
  const auto run = [&] {
    tracker_.set_refilling(true);
    lock.unlock();
    const auto relock = c10::make_scope_exit([&] {
      lock.lock();
      tracker_.set_refilling(false);
    });
    handle.redispatchBoxed(keys, &stack);
  };
  evictor_->begin_op(handle.schema().name());
  if (device_.is_cpu()) {
    run();
    return;
  }
  const AllocationEstimator::Call call(handle, arguments);
  // FSDP2's other ops write into buffers that exist.
  const bool allocates = !handle.schema().name().starts_with("fsdp::") &&
                         !handle.schema().name().starts_with("c10d::") &&
                         !handle.schema().is_mutable();
  allocates ? void(evictor_->run_estimated(call, result_bytes(handle, arguments), run)) : run();
}

void EagerStep::make_room_for_gathered_weights() {
  const Lock lock(mutex_);
  // The CPU's allocator announces each block by itself.
  if (const std::int64_t bytes = std::exchange(gathered_bytes_, 0); !device_.is_cpu()) {
    evictor_->evict_for(bytes, /*is_estimate=*/true);
  }
}

void EagerStep::pin_live_values() {
  const Lock lock(mutex_);
  if (!is_backward_running()) {
    unsave_released();
    tracker_.sweep(/*in_full=*/true);
    tracker_.start_pinned_values();
    calls_at_pinning_ = log_->trace.calls.size();
  }
}

void EagerStep::keep_latest_weights() {
  const Lock lock(mutex_);
  for (const auto& call : std::span(log_->trace.calls).subspan(calls_at_pinning_)) {
    for (const ValueId input : call.inputs) {
      tracker_.keep_memory_of(input);
    }
  }
}

std::int64_t EagerStep::count_freed_weights() {
  const Lock lock(mutex_);
  return tracker_.count_freed_inputs();
}

}  // namespace refleet::detail
