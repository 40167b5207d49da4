// A c10d backend over MPI, for C++ programs: torch ships no Gloo headers to build one with.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/timeout.h"

namespace refleet::detail {

/// Joins the MPI job, and leaves it at exit. Returns null if neither a launcher nor the program has
/// set up MPI. If a rank does not arrive within the timeout, the process ends with status 1.
c10::intrusive_ptr<c10d::Backend> join_mpi_job(bool was_launched, Seconds timeout);

/// A backend over the ranks that pass the same `color`. Null if `backend` is of another kind.
c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color);

}  // namespace refleet::detail
