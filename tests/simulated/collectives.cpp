// Collectives that behave as NCCL's do: a result arrives on a stream of its own, and wait() only
// makes the caller's stream wait for that one.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "simulated/launch.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

class StreamWork final : public c10d::Work {
 public:
  StreamWork(const Mark& done, at::Tensor result) : done_(done), result_(std::move(result)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    block(current_stream(), done_);
    return true;
  }

 private:
  Mark done_;
  /// Stays allocated while the other stream may write it.
  at::Tensor result_;
};

class StreamBackend final : public c10d::Backend {
 public:
  explicit StreamBackend(c10::intrusive_ptr<c10d::Backend> host)
      : Backend(host->getRank(), host->getSize()), host_(std::move(host)) {
    setGroupUid(host_->getGroupUid());
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "sim"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    std::vector values{read(tensors.at(0))};
    return deliver(host_->allreduce(values, options), values[0], tensors[0]);
  }

  c10::intrusive_ptr<c10d::Work> reduce(std::vector<at::Tensor>& tensors,
                                        const c10d::ReduceOptions& options) override {
    std::vector values{read(tensors.at(0))};
    return deliver(host_->reduce(values, options), values[0], tensors[0]);
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    std::vector values{read(tensors.at(0))};
    return deliver(host_->broadcast(values, options), values[0], tensors[0]);
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(at::Tensor& output, at::Tensor& input,
                                                 const c10d::AllgatherOptions& options) override {
    at::Tensor received = read(output);
    at::Tensor sent = read(input);
    return deliver(host_->_allgather_base(received, sent, options), received, output);
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    std::vector values{read(input)};
    const at::Tensor own = values[0].chunk(getSize())[getRank()].view(output.sizes());
    return deliver(host_->allreduce(values, {.reduceOp = options.reduceOp}), own, output);
  }

 private:
  /// The values leave at once. Queued, they could be held back by a rank whose host waits for the
  /// rank that needs them.
  static at::Tensor read(const at::Tensor& tensor) {
    advance_to(end_of(current_stream()));
    at::Tensor values;
    run_unobserved([&] { values = on_host(tensor).clone(); });
    return values;
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::Work> deliver(
      const c10::intrusive_ptr<c10d::Work>& exchange, const at::Tensor& values,
      const at::Tensor& result) const {
    enqueue(stream_, {}, [exchange, values, target = on_host(result, /*is_written=*/true)] {
      exchange->wait();
      target.copy_(values);
    });
    return c10::make_intrusive<StreamWork>(end_of(stream_), result);
  }

  c10::intrusive_ptr<c10d::Backend> host_;
  c10::StreamId stream_ = new_stream();
};

void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  group->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::BackendType::CUSTOM,
                    c10::make_intrusive<StreamBackend>(group->getBackend(c10::kCPU)));
}

}  // namespace

TORCH_LIBRARY(sim, library) {
  library.def("add_backend", &add_backend);
}

}  // namespace refleet::simulated
