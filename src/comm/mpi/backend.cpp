#include "comm/mpi/backend.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/format.h"
#include "comm/mpi/communicator.h"

namespace refleet::detail {
namespace {

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()};
}

/// A pending collective. MPI works on a host copy of a device tensor, and wait() copies the result
/// back, so that the copy is ordered on the waiting thread's stream.
class HostWork final : public c10d::Work {
 public:
  HostWork(std::shared_future<void> done, at::Tensor result, at::Tensor host)
      : done_(std::move(done)), result_(std::move(result)), host_(std::move(host)) {}

  /// Ignores its argument, since the communicator has a timeout of its own.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    done_.get();
    if (!result_.is_same(host_)) {
      result_.copy_(host_);
    }
    return true;
  }

 private:
  std::shared_future<void> done_;
  at::Tensor result_;
  at::Tensor host_;
};

/// Implements only what comm/collectives.cpp uses: one contiguous tensor a call, and sums.
class MpiBackend final : public c10d::Backend {
 public:
  explicit MpiBackend(std::shared_ptr<Communicator> communicator)
      : Backend(communicator->rank(), communicator->size()),
        communicator_(std::move(communicator)) {}

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "mpi"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "this backend can only sum");
    return submit(tensors.at(0), [](Communicator& ranks, const at::Tensor& host) {
      ranks.all_reduce(bytes_of(host), host.scalar_type());
    });
  }

  /// Every rank gets the sum, which keeps it the same bits as allreduce()'s.
  c10::intrusive_ptr<c10d::Work> reduce(std::vector<at::Tensor>& tensors,
                                        const c10d::ReduceOptions& options) override {
    return allreduce(tensors, {.reduceOp = options.reduceOp});
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return submit(output, [sent = input.cpu()](Communicator& ranks, const at::Tensor& host) {
      ranks.all_gather({static_cast<const std::byte*>(sent.const_data_ptr()), sent.nbytes()},
                       bytes_of(host).data());
    });
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    const int root = static_cast<int>(options.rootRank);
    return submit(tensors.at(0), [root](Communicator& ranks, const at::Tensor& host) {
      ranks.broadcast(bytes_of(host), root);
    });
  }

  c10::intrusive_ptr<c10d::Backend> split_by(int color) {
    std::shared_ptr<Communicator> part;
    try {
      communicator_->worker()
          .submit([&part, color, whole = communicator_] { part = whole->split(color); })
          .get();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(format(
          "split failed on rank {} of {}: a rank has died or is stuck. The backend (mpi) said: {}",
          getRank(), getSize(), error.what()));
    }
    return c10::make_intrusive<MpiBackend>(std::move(part));
  }

 private:
  template <typename Collective>
  c10::intrusive_ptr<c10d::Work> submit(const at::Tensor& result, Collective collective) {
    const at::Tensor host = result.cpu();
    auto done = communicator_->worker().submit(
        [ranks = communicator_, host, run = std::move(collective)] { run(*ranks, host); });
    return c10::make_intrusive<HostWork>(std::move(done), result, host);
  }

  std::shared_ptr<Communicator> communicator_;
};

/// What a process that started MPI needs in order to end it.
struct MpiShutdown {
  /// Not the group's communicator, so that leaving cannot match another rank's collective.
  Communicator everyone;
  Seconds timeout;
  pid_t process = getpid();
};

/// MPI_Finalize waits for the other ranks, so a failing one skips it and the launcher ends them.
void finalize_at_exit(int status, void* argument) {
  MpiShutdown& shutdown = *static_cast<MpiShutdown*>(argument);
  int finalized = 0;
  if (getpid() != shutdown.process || MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) {
    return;
  }
  Worker& worker = shutdown.everyone.worker();
  if (status != 0) {
    worker.stop();
    return;
  }
  std::fflush(nullptr);
  try {
    worker.submit([&] { shutdown.everyone.barrier(); }).get();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "refleet: the job did not end in step: a rank has died or is stuck (%s)\n",
                 error.what());
    std::_Exit(EXIT_FAILURE);
  }
  worker.stop();
  const Watchdog watchdog(shutdown.timeout, "leaving the job");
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
  // Never destroyed, so that exit has no thread to join.
  Worker& worker = *new Worker(/*has_thread=*/granted >= needed);
  const auto world = std::make_shared<Communicator>(copy_of_world(), worker, timeout);
  if (was_started == 0) {
    on_exit(&finalize_at_exit,
            new MpiShutdown{.everyone = Communicator(MPI_COMM_WORLD, worker, timeout),
                            .timeout = timeout});
  }
  return c10::make_intrusive<MpiBackend>(world);
}

c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color) {
  auto* mpi = dynamic_cast<MpiBackend*>(&backend);
  return mpi == nullptr ? nullptr : mpi->split_by(color);
}

}  // namespace refleet::detail
