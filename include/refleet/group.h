#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace c10d {
class Backend;
}

namespace refleet {

/// Workers that communicate. Every member must make the same calls in the same order. The calls
/// are not differentiable, and in a group of one they do nothing.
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

  /// For a group from init(): the members that pass the same `color`, in the order of their ranks.
  [[nodiscard]] Group split(int color) const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
  int rank_ = 0;
  int size_ = 1;
};

/// Joins the job that mpiexec or srun started, or with no launcher returns a group of one. Later
/// calls return the same group.
Group init();

}  // namespace refleet
