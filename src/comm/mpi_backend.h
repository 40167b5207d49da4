// A c10d backend over MPI, for C++ programs: torch ships no Gloo headers to build one with.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace refleet::detail {

/// Null if no MPI launcher started this process, and it has not started MPI itself.
c10::intrusive_ptr<c10d::Backend> join_mpi_job();

/// Throws std::invalid_argument for a backend that is not one of these.
c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color);

}  // namespace refleet::detail
