// Asynchronous collectives, so that reducing gradients can overlap with backward.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <functional>

namespace refleet::detail {

/// Blocks until a collective's result is in place. Throws if a rank has failed or the timeout has
/// passed. A collective whose Wait is destroyed still runs, and keeps its tensors alive.
using Wait = std::function<void()>;

/// Each start_ function takes a group of two or more ranks, and contiguous tensors that nothing
/// touches until the Wait returns. All ranks must start the same collectives in the same order,
/// though any thread may do so.
[[nodiscard]] Wait start_all_reduce(const Group& group, const at::Tensor& tensor);
/// Only `root` gets the sum, and the others' tensors may be overwritten.
[[nodiscard]] Wait start_reduce(const Group& group, const at::Tensor& tensor, int root);
/// `received` is flat, and holds one `sent` for each rank.
[[nodiscard]] Wait start_all_gather(const Group& group, const at::Tensor& received,
                                    const at::Tensor& sent);
[[nodiscard]] Wait start_broadcast(const Group& group, const at::Tensor& tensor, int root);

}  // namespace refleet::detail
