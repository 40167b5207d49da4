// A c10d backend over MPI, for C++ programs: torch ships no Gloo headers to build one with.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace refleet::detail {

class Communicator;

c10::intrusive_ptr<c10d::Backend> make_mpi_backend(std::shared_ptr<Communicator> communicator);

/// Null for a backend that is not one of these.
c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color);

}  // namespace refleet::detail
