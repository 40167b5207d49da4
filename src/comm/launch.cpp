#include "comm/launch.h"

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>

#include "base/format.h"

namespace refleet::detail {
namespace {

using Names = std::initializer_list<const char*>;

/// Slurm numbers the steps that srun did not start, such as salloc's shell, from here up.
constexpr std::uint32_t kFirstSpecialStep = 0xFFFFFFF0;

const char* first_set(Names names) {
  for (const char* name : names) {
    if (std::getenv(name) != nullptr) {
      return name;
    }
  }
  return nullptr;
}

template <typename Number>
Number number_in(const char* name, Number least) {
  const char* value = std::getenv(name);
  const std::string_view text = value != nullptr ? value : "";
  Number number = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || stop != text.end() || number < least) {
    throw std::invalid_argument(
        format("the launcher's variable {} must be a whole number from {}, not '{:.40}'", name,
               least, text));
  }
  return number;
}

Launch sized_by(Names names, std::string_view advice) {
  const char* name = first_set(names);
  return name == nullptr ? Launch{}
                         : Launch{.size = number_in(name, 1), .variable = name, .advice = advice};
}

/// A batch script and salloc's shell have Slurm's variables too, but are one process.
bool is_slurm_task() {
  if (std::getenv("SLURM_PROCID") == nullptr) {
    return false;
  }
  if (std::getenv("SLURM_STEP_ID") != nullptr) {
    return number_in<std::uint32_t>("SLURM_STEP_ID", 0) < kFirstSpecialStep;
  }
  const char* kind = std::getenv("ENVIRONMENT");
  return kind == nullptr || std::string_view(kind) != "BATCH";
}

Launch slurm_launch(std::string_view advice) {
  return is_slurm_task() ? sized_by({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, advice) : Launch{};
}

Launch mpi_launch() {
  constexpr std::string_view kAdvice =
      "The launcher does not suit this MPI library: use the library's own mpiexec, or the choice "
      "from `srun --mpi=list` that it was built for, such as `srun --mpi=pmi2`.";
  Launch launch = sized_by({"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}, kAdvice);
  if (launch.variable.empty()) {
    launch = slurm_launch(kAdvice);
  }
  launch.offers_mpi = true;
  return launch;
}

}  // namespace

Launch read_launch() {
  // torchrun may itself be a task of an MPI launcher, whose variables its workers then inherit.
  if (first_set({"PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}) != nullptr &&
      std::getenv("TORCHELASTIC_RUN_ID") == nullptr) {
    return mpi_launch();
  }
  const Launch slurm = slurm_launch("Start it with `srun --mpi=pmi2`, or with mpiexec.");
  const Launch python = sized_by(
      {"WORLD_SIZE", "PADDLE_TRAINERS_NUM"},
      "torchrun and Paddle's launcher start only Python jobs. Start a C++ program with mpiexec or "
      "`srun --mpi=pmi2`, or make a Group from a backend of your own.");
  return python.variable.empty() ? slurm : python;
}

int local_rank() {
  const char* name = first_set({"MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"});
  name = name == nullptr && is_slurm_task() ? first_set({"SLURM_LOCALID"}) : name;
  return name == nullptr ? 0 : number_in(name, 0);
}

void require_alone(const Launch& launch) {
  if (launch.size > 1) {
    throw std::runtime_error(
        format("{} says that this job has {} ranks, but MPI cannot reach the others. {}",
               launch.variable, launch.size, launch.advice));
  }
}

}  // namespace refleet::detail
