#include <ATen/ops/empty.h>
#include <refleet/errors.h>
#include <refleet/group.h>

#include <stdexcept>

#include "comm/mpi_backend.h"
#include "runtime/op_tap.h"

namespace refleet {
namespace {

/// A backend's calls bypass the dispatcher, so a program would not make them.
void require_no_capture() {
  if (detail::OpTap::is_open()) {
    throw CaptureError(
        "cannot capture the step: it calls a collective. Communicate outside the step, or run this "
        "step without compile.");
  }
}

}  // namespace

Group::Group(const c10::intrusive_ptr<c10d::Backend>& backend) {
  if (!backend) {
    throw std::invalid_argument("the backend is null; Group() is the group of this worker alone");
  }
  backend_ = std::shared_ptr<c10d::Backend>(backend.get(), [backend](c10d::Backend* /*same*/) {});
  rank_ = backend->getRank();
  size_ = backend->getSize();
}

void Group::all_reduce(const at::Tensor& tensor) const {
  if (size_ == 1) {
    return;
  }
  require_no_capture();
  const at::Tensor data = tensor.detach();
  std::vector<at::Tensor> tensors{data.contiguous()};
  backend_->allreduce(tensors)->wait();
  data.copy_(tensors[0]);
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  if (size_ == 1) {
    return tensor.detach().unsqueeze(0).clone();
  }
  require_no_capture();
  at::Tensor sent = tensor.detach().contiguous().view(-1);
  at::Tensor received = at::empty({size_ * sent.numel()}, sent.options());
  backend_->_allgather_base(received, sent)->wait();
  std::vector<std::int64_t> sizes{size_};
  sizes.insert(sizes.end(), tensor.sizes().begin(), tensor.sizes().end());
  return received.view(sizes);
}

Group Group::split(int color) const {
  if (color < 0) {
    throw std::invalid_argument("a group's color must not be negative");
  }
  return size_ == 1 ? *this : Group(detail::split_mpi_backend(*backend_, color));
}

Group init() {
  static const Group world = [] {
    const auto backend = detail::join_mpi_job();
    return backend ? Group(backend) : Group();
  }();
  return world;
}

}  // namespace refleet
