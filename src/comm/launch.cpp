#include "comm/launch.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/prototxt.h"

namespace refleet::detail {
namespace {

/// The spellings of one variable. The first that is set counts.
using Spellings = std::initializer_list<const char*>;

const Spellings kMpiSize{"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"};
const Spellings kSlurmSize{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"};
constexpr std::uint32_t kLastPort = 65535;
constexpr std::string_view kIpv6Letters = "0123456789abcdefABCDEF:.";
constexpr std::string_view kHostLetters =
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_.-";

bool consists_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

std::optional<std::uint32_t> number_between(std::string_view text, std::uint32_t least,
                                            std::uint32_t most) {
  std::uint32_t number = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  const bool fits = error == std::errc() && stop == text.end() && least <= number && number <= most;
  return fits ? std::optional(number) : std::nullopt;
}

/// Reads an environment, and blames `launcher` for what is wrong in it.
class LauncherVariables {
 public:
  LauncherVariables(Environment environment, std::string_view launcher)
      : environment_(std::move(environment)), launcher_(launcher) {}

  [[nodiscard]] const char* first_set(Spellings names) const {
    const auto* found =
        std::ranges::find_if(names, [&](const char* name) { return environment_.contains(name); });
    return found == names.end() ? nullptr : *found;
  }

  [[nodiscard]] bool has(Spellings names) const { return first_set(names) != nullptr; }

  [[nodiscard]] std::string_view text(Spellings names) const {
    std::string missing;
    for (const char* name : names) {
      if (environment_.contains(name)) {
        return environment_.at(name);
      }
      missing += format("{}{}", missing.empty() ? "" : " or ", name);
    }
    throw std::invalid_argument(
        format("{}'s variables are incomplete: set {}, or unset the others to run alone", launcher_,
               missing));
  }

  [[noreturn]] void reject(Spellings names, std::string_view expected) const {
    throw std::invalid_argument(format("{}'s variable {} must be {}, not {}", launcher_,
                                       first_set(names), expected, prototxt::excerpt(text(names))));
  }

  [[nodiscard]] std::uint32_t number(Spellings names, std::uint32_t least = 0,
                                     std::uint32_t most = UINT32_MAX) const {
    if (const auto found = number_between(text(names), least, most)) {
      return *found;
    }
    reject(names, format("a whole number from {} to {}", least, most));
  }

  [[nodiscard]] int size(Spellings names) const {
    return static_cast<int>(number(names, 1, INT32_MAX));
  }

  [[nodiscard]] Rendezvous rank_and_size(Spellings ranks, Spellings sizes) const {
    const int count = size(sizes);
    return {.rank = static_cast<int>(number(ranks, 0, count - 1)), .size = count};
  }

  [[nodiscard]] std::optional<std::uint32_t> number_if_set(Spellings names) const {
    return has(names) ? std::optional(number(names)) : std::nullopt;
  }

 private:
  Environment environment_;
  std::string_view launcher_;
};

std::string master_host(const LauncherVariables& variables) {
  std::string_view host = variables.text({"MASTER_ADDR"});
  if (consists_of(host, kHostLetters)) {
    return std::string(host);
  }
  host.remove_prefix(host.starts_with('[') ? 1 : 0);
  host.remove_suffix(host.ends_with(']') ? 1 : 0);
  if (!consists_of(host, kIpv6Letters) || std::ranges::count(host, ':') < 2) {
    variables.reject({"MASTER_ADDR"}, "a host, with no port");
  }
  return format("[{}]", host);
}

std::string first_endpoint(const LauncherVariables& variables, Spellings names) {
  const std::string_view list = variables.text(names);
  const std::string_view endpoint = list.substr(0, list.find(','));
  const std::string_view host = endpoint.substr(0, endpoint.rfind(':'));
  const bool is_host = host.starts_with('[') && host.ends_with(']')
                           ? consists_of(host.substr(1, host.size() - 2), kIpv6Letters)
                           : consists_of(host, kHostLetters);
  if (!is_host || host == endpoint ||
      !number_between(endpoint.substr(host.size() + 1), 1, kLastPort)) {
    variables.reject(names, "host:port, or a list of those, with ports from 1 to 65535");
  }
  return std::string(endpoint);
}

/// MASTER_ADDR, or else the first of Slurm's hosts: "gpu07" for "gpu[07,09-12],cpu3".
std::string slurm_host(const LauncherVariables& variables) {
  const Spellings names{"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"};
  if (variables.has({"MASTER_ADDR"}) || !variables.has(names)) {
    return master_host(variables);
  }
  std::string list(variables.text(names));
  for (auto open = list.find('['); open < list.find(','); open = list.find('[')) {
    const std::size_t close = list.find(']', open);
    const std::string ranges = list.substr(open + 1, close - open - 1);
    const std::string first = ranges.substr(0, ranges.find_first_of(",-"));
    if (close == std::string::npos || first.empty() || !consists_of(ranges, "0123456789,-")) {
      break;
    }
    list.replace(open, close + 1 - open, first);
  }
  std::string host = list.substr(0, list.find(','));
  if (!consists_of(host, kHostLetters)) {
    variables.reject(names, "a list of hosts, such as gpu[01-04,07],cpu3");
  }
  return host;
}

/// MASTER_PORT, or else a port that follows from the numbers of the job and its step.
std::uint64_t slurm_port(const LauncherVariables& variables) {
  // These lie below the ports that Linux hands out for outgoing connections.
  constexpr std::uint64_t kFirstPort = 20000;
  constexpr std::uint64_t kPorts = 12000;
  constexpr std::uint64_t kPortsPerJob = 17;
  const Spellings job{"SLURM_JOB_ID", "SLURM_JOBID"};
  if (variables.has({"MASTER_PORT"}) || !variables.has(job)) {
    return variables.number({"MASTER_PORT"}, 1, kLastPort);
  }
  const std::uint64_t step = variables.number_if_set({"SLURM_STEP_ID"}).value_or(0);
  return kFirstPort + (((variables.number(job) * kPortsPerJob) + step) % kPorts);
}

/// A batch script and salloc's shell have Slurm's variables too, but are one process.
bool is_started_by_srun(const LauncherVariables& variables) {
  // Slurm numbers the steps that srun did not start from here up.
  constexpr std::uint32_t kFirstSpecialStep = 0xFFFFFFF0;
  if (const auto step = variables.number_if_set({"SLURM_STEP_ID"})) {
    return *step < kFirstSpecialStep;
  }
  return variables.has({"SLURM_PROCID"}) &&
         !(variables.has({"ENVIRONMENT"}) && variables.text({"ENVIRONMENT"}) == "BATCH");
}

std::optional<Rendezvous> from_torchrun(const LauncherVariables& variables) {
  if (!variables.has({"RANK", "WORLD_SIZE"}) ||
      (variables.size({"WORLD_SIZE"}) == 1 && !variables.has({"MASTER_ADDR"}))) {
    return std::nullopt;
  }
  Rendezvous job = variables.rank_and_size({"RANK"}, {"WORLD_SIZE"});
  job.address = master_host(variables);
  job.address += format(":{}", variables.number({"MASTER_PORT"}, 1, kLastPort));
  job.local_rank = variables.number_if_set({"LOCAL_RANK"});
  return job;
}

std::optional<Rendezvous> from_paddle(const LauncherVariables& variables) {
  const Spellings ranks{"PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"};
  const Spellings sizes{"PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"};
  Rendezvous job = variables.has(ranks) || variables.has(sizes)
                       ? variables.rank_and_size(ranks, sizes)
                       : Rendezvous{};
  if (job.size == 1) {
    return std::nullopt;
  }
  job.address = first_endpoint(variables, {"PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"});
  job.local_rank = variables.number_if_set({"PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"});
  return job;
}

std::optional<Rendezvous> from_slurm(const LauncherVariables& variables) {
  Rendezvous job = is_started_by_srun(variables)
                       ? variables.rank_and_size({"SLURM_PROCID"}, kSlurmSize)
                       : Rendezvous{};
  if (job.size == 1) {
    return std::nullopt;
  }
  job.address = slurm_host(variables);
  job.address += format(":{}", slurm_port(variables));
  job.local_rank = variables.number_if_set({"SLURM_LOCALID"});
  return job;
}

bool is_started_by_torchrun(const Environment& environment) {
  return environment.contains("RANK") && environment.contains("WORLD_SIZE");
}

LauncherVariables process_variables() {
  Environment environment;
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    environment.emplace(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
  }
  return {environment, "the launcher"};
}

}  // namespace

std::optional<Rendezvous> find_rendezvous(const Environment& environment) {
  if (!is_started_by_torchrun(environment)) {
    std::optional<Rendezvous> found = from_paddle({environment, "Paddle"});
    found = found ? found : from_slurm({environment, "Slurm"});
    // A Slurm script often exports WORLD_SIZE, and leaves the rank to srun.
    const auto size = environment.find("WORLD_SIZE");
    if (found && (size == environment.end() || size->second == std::to_string(found->size))) {
      return found;
    }
  }
  return from_torchrun({environment, "torchrun"});
}

std::optional<Rendezvous> read_rendezvous(const Environment& environment) {
  std::optional<Rendezvous> found = find_rendezvous(environment);
  const LauncherVariables mpi{environment, "MPI"};
  // MPI's variables pass if they agree with the launcher's, as those of `srun --mpi=pmi2` do.
  const int size =
      mpi.has(kMpiSize) && !is_started_by_torchrun(environment) ? mpi.size(kMpiSize) : 1;
  if (size != 1 && (!found || size != found->size)) {
    throw std::runtime_error(
        "an MPI launcher started this process, but Python jobs join through torch.distributed. Use "
        "torchrun or srun, or call init_process_group() first.");
  }
  return found;
}

Launch read_launch() {
  const LauncherVariables variables = process_variables();
  // torchrun may itself be a task of an MPI launcher, whose variables its workers then inherit.
  Launch launch{.offers_mpi =
                    variables.has({"PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}) &&
                    !variables.has({"TORCHELASTIC_RUN_ID"})};
  const char* name = launch.offers_mpi ? variables.first_set(kMpiSize)
                                       : variables.first_set({"WORLD_SIZE", "PADDLE_TRAINERS_NUM"});
  if (launch.offers_mpi) {
    launch.remedy =
        "The launcher does not suit this MPI library: use the library's own mpiexec, or the choice "
        "from `srun --mpi=list` that it was built for, such as `srun --mpi=pmi2`.";
  } else if (name != nullptr) {
    launch.remedy =
        "torchrun and Paddle's launcher start only Python jobs. Start a C++ program with mpiexec "
        "or "
        "`srun --mpi=pmi2`, or make a Group from a backend of your own.";
  } else {
    launch.remedy = "Start it with `srun --mpi=pmi2`, or with mpiexec.";
  }
  if (name == nullptr && variables.has({"SLURM_PROCID"}) && is_started_by_srun(variables)) {
    name = variables.first_set(kSlurmSize);
  }
  if (name != nullptr) {
    launch.size = variables.size({name});
    launch.variable = name;
  }
  return launch;
}

int local_rank() {
  const LauncherVariables variables = process_variables();
  const char* name = variables.first_set({"MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"});
  if (name == nullptr && variables.has({"SLURM_PROCID"}) && is_started_by_srun(variables)) {
    name = variables.first_set({"SLURM_LOCALID"});
  }
  return name == nullptr ? 0 : static_cast<int>(variables.number({name}, 0, INT32_MAX));
}

void require_alone(const Launch& launch) {
  if (launch.size > 1) {
    throw std::runtime_error(
        format("{} says that this job has {} ranks, but MPI cannot reach the others. {}",
               launch.variable, launch.size, launch.remedy));
  }
}

}  // namespace refleet::detail
