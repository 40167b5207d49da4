// Reads the environment variables by which a launcher (torchrun, Paddle's, Slurm's srun or mpiexec)
// tells each process about its job. C++ programs join a job through MPI, and Python programs
// through torch.distributed, so they ask different questions of the same parser. Every function
// here throws std::invalid_argument for a variable that is malformed, or missing from a launcher's
// set.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace refleet::detail {

using Environment = std::map<std::string, std::string>;

/// What a process needs to join its job through torch.distributed.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// The host:port at which rank 0 listens.
  std::string address = {};
  std::optional<std::uint32_t> local_rank = {};

  bool operator==(const Rendezvous&) const = default;
};

/// Empty if the process runs alone. Ignores MPI's variables.
[[nodiscard]] std::optional<Rendezvous> find_rendezvous(const Environment& environment);
/// As find_rendezvous(), but throws std::runtime_error for a job that only MPI could join.
[[nodiscard]] std::optional<Rendezvous> read_rendezvous(const Environment& environment);

/// What a process needs to join its job through MPI, or to explain why it cannot.
struct Launch {
  /// Whether MPI_Init can find the other ranks.
  bool offers_mpi = false;
  int size = 1;
  /// The variable that gave the size.
  std::string_view variable = {};
  /// How to start the job so that a C++ program can join it.
  std::string_view remedy = {};
};

[[nodiscard]] Launch read_launch();
/// This process's rank among those on its machine, or 0 if no launcher gives one.
[[nodiscard]] int local_rank();
/// Call when MPI finds no other ranks. Throws std::runtime_error if the launcher started several,
/// since each would then train by itself.
void require_alone(const Launch& launch);

}  // namespace refleet::detail
