#include "comm/mpi_backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <format>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef REFLEET_WITH_MPI
#include <mpi.h>
#endif

namespace refleet::detail {
namespace {

bool was_launched() {
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

[[noreturn]] void refuse_split() {
  throw std::invalid_argument(
      "only a group from init() can be split; make a smaller backend, and a Group from that");
}

}  // namespace

#ifdef REFLEET_WITH_MPI
namespace {

void check(int status, const char* call) {
  if (status != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw std::runtime_error(std::format("{} failed: {}", call, text.data()));
  }
}

int ask(int (*query)(MPI_Comm, int*), MPI_Comm communicator) {
  int answer = 0;
  check(query(communicator, &answer), "asking MPI about a group");
  return answer;
}

int count_of(std::int64_t count) {
  if (count > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("one MPI collective takes under 2^31 items; send it in pieces");
  }
  return static_cast<int>(count);
}

MPI_Datatype summable_type(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat:
      return MPI_FLOAT;
    case c10::kDouble:
      return MPI_DOUBLE;
    case c10::kInt:
      return MPI_INT32_T;
    case c10::kLong:
      return MPI_INT64_T;
    default:
      throw std::invalid_argument(
          std::format("MPI cannot sum tensors of type {}; cast them first", c10::toString(dtype)));
  }
}

class FinishedWork final : public c10d::Work {
 public:
  FinishedWork() { finish(); }
};

/// Calls block, and go through host memory.
class MpiBackend final : public c10d::Backend {
 public:
  explicit MpiBackend(MPI_Comm communicator)
      : Backend(ask(MPI_Comm_rank, communicator), ask(MPI_Comm_size, communicator)),
        communicator_(communicator) {
    MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "mpi"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "this backend can only sum");
    for (const at::Tensor& tensor : tensors) {
      const bool is_half = c10::isReducedFloatingType(tensor.scalar_type());
      const at::Tensor host = tensor.to(c10::kCPU, is_half ? c10::kFloat : tensor.scalar_type());
      const std::scoped_lock lock(calls());
      check(MPI_Allreduce(MPI_IN_PLACE, host.mutable_data_ptr(), count_of(host.numel()),
                          summable_type(host.scalar_type()), MPI_SUM, communicator_),
            "MPI_Allreduce");
      tensor.copy_(host);
    }
    return c10::make_intrusive<FinishedWork>();
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    const at::Tensor sent = input.cpu();
    const at::Tensor received = output.cpu();
    const int bytes = count_of(static_cast<std::int64_t>(sent.nbytes()));
    const std::scoped_lock lock(calls());
    check(MPI_Allgather(sent.const_data_ptr(), bytes, MPI_BYTE, received.mutable_data_ptr(), bytes,
                        MPI_BYTE, communicator_),
          "MPI_Allgather");
    output.copy_(received);
    return c10::make_intrusive<FinishedWork>();
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    const at::Tensor host = tensors.at(0).cpu();
    const std::scoped_lock lock(calls());
    check(MPI_Bcast(host.mutable_data_ptr(), count_of(static_cast<std::int64_t>(host.nbytes())),
                    MPI_BYTE, static_cast<int>(options.rootRank), communicator_),
          "MPI_Bcast");
    tensors[0].copy_(host);
    return c10::make_intrusive<FinishedWork>();
  }

  c10::intrusive_ptr<c10d::Backend> split_by(int color) {
    MPI_Comm part = MPI_COMM_NULL;
    const std::scoped_lock lock(calls());
    check(MPI_Comm_split(communicator_, color, getRank(), &part), "MPI_Comm_split");
    return c10::make_intrusive<MpiBackend>(part);
  }

 private:
  /// A device's backward calls from another thread.
  static std::mutex& calls() {
    static std::mutex mutex;
    return mutex;
  }

  MPI_Comm communicator_;
};

/// MPI_Finalize waits for the other ranks, so a failing one skips it and the launcher ends them.
void finalize_on_success(int status, void* /*nothing*/) {
  int finalized = 0;
  if (status == 0 && MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0) {
    MPI_Finalize();
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> join_mpi_job() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    if (!was_launched()) {
      return nullptr;
    }
    int granted = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted), "MPI_Init_thread");
    on_exit(&finalize_on_success, nullptr);
  }
  MPI_Comm own = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &own), "MPI_Comm_dup");
  return c10::make_intrusive<MpiBackend>(own);
}

c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color) {
  auto* mpi = dynamic_cast<MpiBackend*>(&backend);
  if (mpi == nullptr) {
    refuse_split();
  }
  return mpi->split_by(color);
}
#else
c10::intrusive_ptr<c10d::Backend> join_mpi_job() {
  if (was_launched()) {
    throw std::runtime_error(
        "an MPI launcher started this process, but refleet was built without MPI. Build it with "
        "REFLEET_WITH_MPI=ON, or make a Group from a backend of your own.");
  }
  return nullptr;
}

c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& /*backend*/, int /*color*/) {
  refuse_split();
}
#endif

}  // namespace refleet::detail
