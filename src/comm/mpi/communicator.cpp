#include "comm/mpi/communicator.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "base/format.h"

namespace refleet::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Up to this many bytes from all ranks together, a collective is a single MPI call.
constexpr std::size_t kSmallBytes = 64 << 10;
constexpr std::size_t kLargestSlice = 2 << 20;
constexpr std::size_t kLargestScratch = 16 << 20;
/// Slices are cut at multiples of this, which every item's size divides.
constexpr std::size_t kSliceAlignment = 64;

/// MPI moves data only while it is polled, so polling is busy for as long as a transfer would
/// take on a link this slow. Past that, a rank is late, and polls are spaced out.
constexpr double kSlowBytesPerSecond = 100e6;
constexpr Seconds kLeastBusyTime = 200us;
constexpr Seconds kLongestSleep = 1ms;
/// One poll may advance a collective by only one of its rounds.
constexpr int kPollsInARow = 16;

bool poll(MPI_Request& request, const char* call) {
  int is_done = 0;
  for (int count = 0; count < kPollsInARow && is_done == 0; ++count) {
    check_mpi(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), call);
  }
  return is_done != 0;
}

template <typename Byte, typename Visit>
void for_each_piece(std::span<Byte> data, std::size_t most, const Visit& visit) {
  for (std::size_t offset = 0; offset < data.size(); offset += most) {
    visit(data.subspan(offset, std::min(most, data.size() - offset)));
  }
}

}  // namespace

void check_mpi(int status, const char* call) {
  if (status != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw std::runtime_error(format("{} failed: {}", call, text.data()));
  }
}

Communicator::Communicator(MPI_Comm handle, Worker& worker, Seconds timeout)
    : handle_(handle), worker_(&worker), timeout_(timeout) {
  check_mpi(MPI_Comm_rank(handle, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(handle, &size_), "MPI_Comm_size");
  slice_bytes_ = std::clamp(kLargestScratch / size_ / kSliceAlignment * kSliceAlignment,
                            kSliceAlignment, kLargestSlice);
  for (Slices* slices : {&in_piece_, &in_scratch_}) {
    slices->sizes.resize(size_);
    slices->offsets.resize(size_);
  }
}

void Communicator::all_reduce(std::span<std::byte> data, c10::ScalarType dtype) {
  if (data.size() * size_ > kSmallBytes) {
    barrier();
    for_each_piece(data, slice_bytes_ * size_, [&](auto piece) { reduce_piece(piece, dtype); });
    return;
  }
  std::byte* received = scratch(data.size());
  gather_piece(data, received);
  std::vector<const std::byte*> addends(size_);
  for (int rank = 0; rank < size_; ++rank) {
    addends[rank] = received + (rank * data.size());
  }
  sum_in_order(dtype, addends, data.size(), data.data());
}

/// A reduce-scatter and an all-gather: each rank sums one slice from all ranks, and shares the sum.
void Communicator::reduce_piece(std::span<std::byte> piece, c10::ScalarType dtype) {
  const std::size_t row = kSliceAlignment * size_;
  const std::size_t stride = (piece.size() + row - 1) / row * kSliceAlignment;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t offset = std::min(rank * stride, piece.size());
    in_piece_.offsets[rank] = static_cast<int>(offset);
    in_piece_.sizes[rank] = static_cast<int>(std::min(stride, piece.size() - offset));
  }
  std::byte* own = piece.data() + in_piece_.offsets[rank_];
  const int own_size = in_piece_.sizes[rank_];
  std::byte* received = scratch(stride);
  std::vector<const std::byte*> addends(size_);
  for (int rank = 0; rank < size_; ++rank) {
    in_scratch_.offsets[rank] = static_cast<int>(rank * stride);
    in_scratch_.sizes[rank] = own_size;
    addends[rank] = rank == rank_ ? own : received + (rank * stride);
  }

  in_piece_.sizes[rank_] = in_scratch_.sizes[rank_] = 0;
  complete(MPI_Ialltoallv(piece.data(), in_piece_.sizes.data(), in_piece_.offsets.data(), MPI_BYTE,
                          received, in_scratch_.sizes.data(), in_scratch_.offsets.data(), MPI_BYTE,
                          handle_, &request_),
           "MPI_Ialltoallv", piece.size());
  sum_in_order(dtype, addends, own_size, own);
  in_piece_.sizes[rank_] = own_size;
  complete(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, piece.data(), in_piece_.sizes.data(),
                           in_piece_.offsets.data(), MPI_BYTE, handle_, &request_),
           "MPI_Iallgatherv", piece.size());
}

void Communicator::all_gather(std::span<const std::byte> sent, std::byte* received) {
  barrier_if_large(sent.size() * size_);
  if (sent.size() <= slice_bytes_) {
    gather_piece(sent, received);
    return;
  }
  for_each_piece(sent, slice_bytes_, [&](auto piece) {
    std::byte* pieces = scratch(piece.size());
    gather_piece(piece, pieces);
    std::byte* place = received + (piece.data() - sent.data());
    for (int rank = 0; rank < size_; ++rank) {
      std::copy_n(pieces + (rank * piece.size()), piece.size(), place + (rank * sent.size()));
    }
  });
}

void Communicator::gather_piece(std::span<const std::byte> piece, std::byte* received) {
  const int bytes = static_cast<int>(piece.size());
  complete(
      MPI_Iallgather(piece.data(), bytes, MPI_BYTE, received, bytes, MPI_BYTE, handle_, &request_),
      "MPI_Iallgather", piece.size() * size_);
}

void Communicator::broadcast(std::span<std::byte> data, int root) {
  barrier_if_large(data.size() * size_);
  for_each_piece(data, slice_bytes_ * size_, [&](auto piece) {
    complete(MPI_Ibcast(piece.data(), static_cast<int>(piece.size()), MPI_BYTE, root, handle_,
                        &request_),
             "MPI_Ibcast", piece.size());
  });
}

void Communicator::barrier() {
  complete(MPI_Ibarrier(handle_, &request_), "MPI_Ibarrier", 0);
}

std::shared_ptr<Communicator> Communicator::split(int color) {
  // MPI_Comm_split has no timeout. A barrier first turns a missing rank into an exception.
  barrier();
  const Watchdog watchdog(timeout_, "splitting a group");
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split(handle_, color, rank_, &part), "MPI_Comm_split");
  return std::make_shared<Communicator>(part, *worker_, timeout_);
}

std::byte* Communicator::scratch(std::size_t bytes_per_rank) {
  scratch_.resize(std::max(scratch_.size(), bytes_per_rank * size_));
  return scratch_.data();
}

/// An early rank sleeps in the barrier, which keeps its busy polling for when the data flows.
void Communicator::barrier_if_large(std::size_t bytes) {
  if (bytes > kSmallBytes) {
    barrier();
  }
}

void Communicator::complete(int status, const char* call, std::size_t bytes) {
  check_mpi(status, call);
  const Seconds busy_time =
      kLeastBusyTime + Seconds(static_cast<double>(bytes) / kSlowBytesPerSecond);
  const Clock::time_point start = Clock::now();
  while (!poll(request_, call)) {
    const Seconds waited = Clock::now() - start;
    if (waited > timeout_) {
      throw std::runtime_error(format("{} timed out after {:g} s", call, timeout_.count()));
    }
    if (worker_->is_stopped()) {
      throw std::runtime_error("this process is exiting");
    }
    if (waited < busy_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 16, kLongestSleep));
    }
  }
}

}  // namespace refleet::detail
