// Collectives that run while their caller goes on.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <functional>

namespace refleet::detail {

/// Returns once the collective's result is in place, or throws if a member has failed or the
/// timeout has passed. If it is dropped, the collective still runs, and keeps its tensors alive.
using Wait = std::function<void()>;

/// These take a group of two or more, and contiguous tensors that nothing touches until the wait
/// returns. Every member must start the same collectives in the same order, from any thread.
[[nodiscard]] Wait start_all_reduce(const Group& group, const at::Tensor& tensor);
/// `received` is flat, with room for every member's `sent`.
[[nodiscard]] Wait start_all_gather(const Group& group, const at::Tensor& received,
                                    const at::Tensor& sent);
[[nodiscard]] Wait start_broadcast(const Group& group, const at::Tensor& tensor, int root);

}  // namespace refleet::detail
