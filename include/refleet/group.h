// init() and Group: joining a distributed job, and collectives between its processes.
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
/// Null for a default-constructed group.
const std::shared_ptr<c10d::Backend>& backend_of(const Group& group);
}  // namespace detail

/// A Group is a set of processes (ranks) that communicate. Every rank must make the same calls in
/// the same order. The calls are not differentiable, and in a group of one they send nothing. They
/// throw std::runtime_error if a rank has died, or has not taken part within the timeout.
class Group {
 public:
  /// A group of this process alone.
  Group() = default;
  /// A group over any c10d backend, such as Gloo or NCCL.
  explicit Group(const c10::intrusive_ptr<c10d::Backend>& backend);

  /// This process's index in the group, from 0. For its index within the machine, as to choose a
  /// GPU, read the launcher's MPI_LOCALRANKID, OMPI_COMM_WORLD_LOCAL_RANK or SLURM_LOCALID.
  [[nodiscard]] int rank() const { return rank_; }
  /// The number of ranks.
  [[nodiscard]] int size() const { return size_; }

  /// Replaces the tensor with its sum over the group.
  void all_reduce(const at::Tensor& tensor) const;
  /// Returns every rank's tensor, stacked in rank order along a new first dimension.
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Replaces the tensor with that of the rank `root`.
  void broadcast(const at::Tensor& tensor, int root = 0) const;

  /// Returns the ranks that pass the same `color`, in order. Only groups from init() can split.
  [[nodiscard]] Group split(int color) const;

 private:
  friend const std::shared_ptr<c10d::Backend>& detail::backend_of(const Group& group);

  std::shared_ptr<c10d::Backend> backend_;
  int rank_ = 0;
  int size_ = 1;
};

/// Options of init().
struct InitOptions {
  /// Seconds to wait for the other ranks, at start-up and in each collective. By default, the
  /// variable REFLEET_TIMEOUT, or else 600.
  std::optional<double> timeout = {};
};

/// Joins the job that mpiexec or srun started, or with no launcher returns a group of one. Later
/// calls return the same group, and may not ask for another timeout.
Group init(const InitOptions& options = {});

}  // namespace refleet
