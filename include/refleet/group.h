#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

namespace c10d {
class Backend;
}

namespace refleet {

class Group;

namespace detail {
/// Null for a worker alone.
const std::shared_ptr<c10d::Backend>& backend_of(const Group& group);
}  // namespace detail

/// Workers that communicate. Every member must make the same calls in the same order. The calls
/// are not differentiable, and in a group of one they do nothing. They throw std::runtime_error if
/// a member has died, or has not taken part within the timeout.
class Group {
 public:
  /// This worker alone.
  Group() = default;
  /// Over any backend, such as Gloo or NCCL.
  explicit Group(const c10::intrusive_ptr<c10d::Backend>& backend);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Replaces the tensor with its sum over the group.
  void all_reduce(const at::Tensor& tensor) const;
  /// Every member's tensor, stacked by rank along a new first axis.
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Replaces the tensor with that of the member `root`.
  void broadcast(const at::Tensor& tensor, int root = 0) const;

  /// For a group from init(): the members that pass the same `color`, in the order of their ranks.
  [[nodiscard]] Group split(int color) const;

 private:
  friend const std::shared_ptr<c10d::Backend>& detail::backend_of(const Group& group);

  std::shared_ptr<c10d::Backend> backend_;
  int rank_ = 0;
  int size_ = 1;
};

struct InitOptions {
  /// Seconds to wait for the other ranks, at start-up and in each collective. By default, the
  /// variable REFLEET_TIMEOUT, or else 600.
  std::optional<double> timeout = {};
};

/// Joins the job that mpiexec or srun started, or with no launcher returns a group of one. Later
/// calls return the same group, and may not ask for another timeout.
Group init(const InitOptions& options = {});

}  // namespace refleet
