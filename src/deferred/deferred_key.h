// The kernel of kWrapperKey. It lets ops take deferred tensors anywhere: outside a budget's scope,
// on another thread, or inside a capture.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <string_view>
#include <vector>

namespace refleet::detail {

class Deferrer;
class DeferringStep;

/// Registers the kernel, once. Throws std::runtime_error if another library has taken the key.
void claim_deferred_key();

/// Tells the kernel that this thread's DispatchMode hands its ops to `deferrer`. Both are null
/// outside a scope.
void set_thread_deferrer(Deferrer* deferrer, DeferringStep* step);

std::vector<c10::Storage> deferred_storages_in(std::span<const c10::IValue> items);
/// update_deferred_key() for each tensor.
void update_deferred_keys(std::span<const c10::IValue> items);

/// Computes those of the tensors that are deferred, for code that reads their memory with no op.
/// `reader` names that code, for the report.
void compute_deferred(std::span<const c10::IValue> items, std::string_view reader);

}  // namespace refleet::detail
