// Joining an MPI job, and leaving it at exit.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/timeout.h"

namespace refleet::detail {

/// Null if no MPI launcher started this process, and it has not started MPI itself. If a rank does
/// not arrive within the timeout, the process ends with status 1.
c10::intrusive_ptr<c10d::Backend> join_mpi_job(bool was_launched, Seconds timeout);

}  // namespace refleet::detail
