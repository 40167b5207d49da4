// Group and init(): the blocking collectives of the public interface, and joining a job.
#include <ATen/ops/empty.h>
#include <refleet/group.h>

#include <stdexcept>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/format.h"
#include "comm/collectives.h"
#include "comm/launch.h"
#include "comm/timeout.h"

#ifdef REFLEET_WITH_MPI
#include "comm/mpi/backend.h"
#endif

namespace refleet {
namespace {

/// The tensor's values as a contiguous tensor, which shares its memory if it is one already.
at::Tensor contiguous_values(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) {
    throw std::invalid_argument(
        "a collective takes a dense tensor; call to_dense() on a sparse one");
  }
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

void write_back(const at::Tensor& tensor, const at::Tensor& values) {
  // An expanded tensor stores one slice for a whole axis, so all the new slices must be equal.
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

Group join_job([[maybe_unused]] detail::Seconds timeout) {
  const detail::Launch launch = detail::read_launch();
#ifdef REFLEET_WITH_MPI
  const auto backend = detail::join_mpi_job(launch.offers_mpi, timeout);
  Group world = backend ? Group(backend) : Group();
#else
  if (launch.offers_mpi || launch.size > 1) {
    throw std::runtime_error(
        "a launcher started this process, but refleet was built without MPI. Build it with "
        "REFLEET_WITH_MPI=ON, or make a Group from a backend of your own.");
  }
  Group world;
#endif
  if (world.size() == 1) {
    detail::require_alone(launch);
  }
  return world;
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
  const at::Tensor values = contiguous_values(tensor);
  detail::start_all_reduce(*this, values)();
  write_back(tensor, values);
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  if (size_ == 1) {
    return tensor.detach().unsqueeze(0).clone();
  }
  const at::Tensor sent = contiguous_values(tensor);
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
  const at::Tensor values = contiguous_values(tensor);
  detail::start_broadcast(*this, values, root)();
  if (rank_ != root) {
    write_back(tensor, values);
  }
}

Group Group::split(int color) const {
  if (color < 0) {
    throw std::invalid_argument("a group's color must not be negative");
  }
  if (size_ == 1) {
    return *this;
  }
#ifdef REFLEET_WITH_MPI
  if (const auto part = detail::split_mpi_backend(*backend_, color)) {
    return Group(part);
  }
#endif
  throw std::invalid_argument(
      "only a group from init() can be split; make a smaller backend, and a Group from that");
}

Group init(const InitOptions& options) {
  const detail::Seconds timeout = detail::choose_timeout(options.timeout);
  static const detail::Seconds first_timeout = timeout;
  static const Group world = join_job(first_timeout);
  if (options.timeout && timeout != first_timeout && world.size() > 1) {
    throw std::invalid_argument(format(
        "the job has already been joined, with a timeout of {:g} s. Give yours to the first call "
        "of init(), before anything else needs the group.",
        first_timeout.count()));
  }
  return world;
}

}  // namespace refleet
