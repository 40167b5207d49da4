// Collectives over host memory, built on nonblocking MPI calls so that each can time out.
#pragma once

#include <c10/core/ScalarType.h>
#include <mpi.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "comm/mpi/worker.h"
#include "comm/timeout.h"

namespace refleet::detail {

/// Throws std::runtime_error, with MPI's text, unless the call succeeded.
void check_mpi(int status, const char* call);

/// Adds arrays of `bytes` bytes each, from first to last, into `sum`, which may be one of them.
/// Half-precision values are added in float32 and rounded once. Integers wrap.
void sum_in_order(c10::ScalarType dtype, std::span<const std::byte* const> addends,
                  std::size_t bytes, std::byte* sum);

/// Call the collectives only from tasks of `worker()`. Large data is sent in pieces.
class Communicator {
 public:
  Communicator(MPI_Comm handle, Worker& worker, Seconds timeout);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Worker& worker() const { return *worker_; }

  /// Sums in rank order, so that an element's sum is the same on every rank and at every position
  /// in a tensor. MPI's own reductions promise neither, and lack half precision.
  void all_reduce(std::span<std::byte> data, c10::ScalarType dtype);
  void all_gather(std::span<const std::byte> sent, std::byte* received);
  void broadcast(std::span<std::byte> data, int root);
  void barrier();
  [[nodiscard]] std::shared_ptr<Communicator> split(int color);

 private:
  void reduce_piece(std::span<std::byte> piece, c10::ScalarType dtype);
  void gather_piece(std::span<const std::byte> piece, std::byte* received);
  std::byte* scratch(std::size_t bytes_per_rank);
  void barrier_if_large(std::size_t bytes);
  void complete(int status, const char* call, std::size_t bytes);

  MPI_Comm handle_;
  Worker* worker_;
  Seconds timeout_;
  int rank_ = 0;
  int size_ = 1;
  /// The most bytes that one message holds.
  std::size_t slice_bytes_ = 0;

  // The buffers of a pending request are members, because MPI may still use them after a timeout.
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::vector<std::byte> scratch_;
  struct Slices {
    std::vector<int> sizes;
    std::vector<int> offsets;
  } in_piece_, in_scratch_;
};

}  // namespace refleet::detail
