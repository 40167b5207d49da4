#include "comm/mpi/backend.h"

#include <future>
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

/// A device's tensor is worked on as a copy in host memory. Whoever waits copies the result back,
/// so that it is ordered on their own stream.
class HostWork final : public c10d::Work {
 public:
  HostWork(std::shared_future<void> done, at::Tensor result, at::Tensor host)
      : done_(std::move(done)), result_(std::move(result)), host_(std::move(host)) {}

  /// The communicator's timeout bounds it.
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

/// Only comm/collectives.cpp calls it: with one contiguous tensor, and to sum.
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
    return make_mpi_backend(std::move(part));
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

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_mpi_backend(std::shared_ptr<Communicator> communicator) {
  return c10::make_intrusive<MpiBackend>(std::move(communicator));
}

c10::intrusive_ptr<c10d::Backend> split_mpi_backend(c10d::Backend& backend, int color) {
  auto* mpi = dynamic_cast<MpiBackend*>(&backend);
  return mpi == nullptr ? nullptr : mpi->split_by(color);
}

}  // namespace refleet::detail
