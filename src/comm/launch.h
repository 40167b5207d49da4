// What a launcher's variables tell a C++ program. Python joins through torch.distributed instead.
#pragma once

#include <string_view>

namespace refleet::detail {

struct Launch {
  /// Whether MPI_Init can find the other ranks.
  bool offers_mpi = false;
  int size = 1;
  /// The variable that gave the size.
  std::string_view variable = {};
  /// How to start the job so that a C++ program can join it.
  std::string_view advice = {};
};

/// Throws std::invalid_argument for a malformed variable.
[[nodiscard]] Launch read_launch();

/// This process's place among the job's on its machine, or 0 if no launcher says.
[[nodiscard]] int local_rank();

/// For a process that finds itself alone: throws if the launcher started several, since each would
/// train by itself.
void require_alone(const Launch& launch);

}  // namespace refleet::detail
