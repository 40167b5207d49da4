#include "comm/mpi/job.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "comm/mpi/backend.h"
#include "comm/mpi/communicator.h"

namespace refleet::detail {
namespace {

/// What a process that started MPI needs in order to end it.
struct Departure {
  /// Not the group's communicator, so that leaving cannot match another rank's collective.
  Communicator everyone;
  Seconds timeout;
  pid_t process = getpid();
};

/// MPI_Finalize waits for the other ranks, so a failing one skips it and the launcher ends them.
void leave(int status, void* argument) {
  Departure& departure = *static_cast<Departure*>(argument);
  int finalized = 0;
  if (getpid() != departure.process || MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) {
    return;
  }
  Worker& worker = departure.everyone.worker();
  if (status != 0) {
    worker.stop();
    return;
  }
  std::fflush(nullptr);
  try {
    worker.submit([&] { departure.everyone.barrier(); }).get();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "refleet: the job did not end in step: a rank has died or is stuck (%s)\n",
                 error.what());
    std::_Exit(EXIT_FAILURE);
  }
  worker.stop();
  const Watchdog watchdog(departure.timeout, "leaving the job");
  MPI_Finalize();
}

MPI_Comm copy_of_world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup");
  check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return copy;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> join_mpi_job(bool was_launched, Seconds timeout) {
  int was_started = 0;
  MPI_Initialized(&was_started);
  if (was_started == 0 && !was_launched) {
    return nullptr;
  }
  const Watchdog watchdog(timeout, "joining the job");
  // A program that started MPI makes calls of its own, which may come at the same time as ours.
  const int needed = was_started == 0 ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE;
  int granted = 0;
  if (was_started == 0) {
    check_mpi(MPI_Init_thread(nullptr, nullptr, needed, &granted), "MPI_Init_thread");
  } else {
    check_mpi(MPI_Query_thread(&granted), "MPI_Query_thread");
  }
  Worker& worker = Worker::make(granted >= needed);
  const auto world = std::make_shared<Communicator>(copy_of_world(), worker, timeout);
  if (was_started == 0) {
    on_exit(&leave, new Departure{.everyone = Communicator(MPI_COMM_WORLD, worker, timeout),
                                  .timeout = timeout});
  }
  return make_mpi_backend(world);
}

}  // namespace refleet::detail
