#include <ATen/ops/empty.h>
#include <refleet/group.h>

#include <stdexcept>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/format.h"
#include "comm/collectives.h"

namespace refleet {
namespace {

/// The tensor's values, in order and with no gaps: its own memory, if it is laid out so.
at::Tensor packed(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) {
    throw std::invalid_argument(
        "a collective takes a dense tensor; call to_dense() on a sparse one");
  }
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

void write_back(const at::Tensor& tensor, const at::Tensor& values) {
  // An expanded tensor holds one slice for a whole axis.
  at::Tensor target = tensor.detach();
  at::Tensor source = values;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.stride(axis) == 0 && tensor.size(axis) > 1) {
      target = target.narrow(axis, 0, 1);
      source = source.narrow(axis, 0, 1);
    }
  }
  if (source.numel() != values.numel() &&
      !(source.eq(values) | (source.isnan() & values.isnan())).all().item<bool>()) {
    throw std::invalid_argument(
        "the tensor is expanded, and cannot hold the collective's result; clone it first");
  }
  target.copy_(source);
}

}  // namespace

const std::shared_ptr<c10d::Backend>& detail::backend_of(const Group& group) {
  return group.backend_;
}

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
  const at::Tensor values = packed(tensor);
  detail::start_all_reduce(*this, values)();
  write_back(tensor, values);
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  if (size_ == 1) {
    return tensor.detach().unsqueeze(0).clone();
  }
  const at::Tensor sent = packed(tensor);
  const at::Tensor received = at::empty({size_ * sent.numel()}, sent.options());
  detail::start_all_gather(*this, received, sent)();
  std::vector<std::int64_t> sizes{size_};
  sizes.insert(sizes.end(), tensor.sizes().begin(), tensor.sizes().end());
  return received.view(sizes);
}

void Group::broadcast(const at::Tensor& tensor, int root) const {
  if (root < 0 || root >= size_) {
    throw std::invalid_argument(
        format("a broadcast's root must be a rank from 0 to {}, not {}", size_ - 1, root));
  }
  if (size_ == 1) {
    return;
  }
  const at::Tensor values = packed(tensor);
  detail::start_broadcast(*this, values, root)();
  if (rank_ != root) {
    write_back(tensor, values);
  }
}

}  // namespace refleet
