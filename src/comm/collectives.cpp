#include "comm/collectives.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <refleet/errors.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "base/format.h"
#include "interop/autograd/no_python_objects.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {
namespace {

/// What Gloo, NCCL and MPI can all sum.
constexpr std::array kSummable{c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble,
                               c10::kChar, c10::kByte,     c10::kInt,   c10::kLong};

/// A backend's calls bypass the dispatcher, so a capture would leave them out of its program.
void require_no_capture() {
  if (DispatchMode::is_capturing()) {
    throw CaptureError(
        "cannot capture the step: it calls a collective. Communicate outside the step, or run this "
        "step without compile.");
  }
}

/// Lends tensors to a backend, whose threads let go of them at some time after the collective. So
/// that memory is freed when its owner says, the CPU's are lent only until end().
class Loans {
 public:
  /// A flat view that has no Python object, so that any thread may release it without the GIL.
  [[nodiscard]] at::Tensor flat(const at::Tensor& tensor) const {
    if (!tensor.is_contiguous()) {
      throw std::invalid_argument(
          "a collective that runs in the background needs contiguous tensors");
    }
    at::Tensor alias = tensor.variable_data().as_strided({tensor.numel()}, {1});
    if (!alias.is_cpu()) {
      return alias;
    }
    lent_->push_back(alias);
    return at::from_blob(
        alias.mutable_data_ptr(), alias.sizes(), [lent = lent_](void* /*data*/) {},
        alias.options());
  }

  /// Backends differ in the types that they know, but all move bytes.
  [[nodiscard]] at::Tensor bytes(const at::Tensor& tensor) const {
    return flat(tensor).view(c10::kByte);
  }

  [[nodiscard]] at::Tensor summable(const at::Tensor& tensor) const {
    at::Tensor real = tensor.is_complex() ? at::view_as_real(flat(tensor)).view(-1) : flat(tensor);
    if (std::ranges::count(kSummable, real.scalar_type()) == 0) {
      throw std::invalid_argument(format("cannot sum tensors of type {}; cast them first",
                                         c10::toString(tensor.scalar_type())));
    }
    return real;
  }

  /// Call once the collective has succeeded.
  void end() const { lent_->clear(); }

 private:
  std::shared_ptr<std::vector<at::Tensor>> lent_ = std::make_shared<std::vector<at::Tensor>>();
};

[[noreturn]] void fail(const char* name, const c10d::Backend& backend,
                       const std::exception& cause) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&cause);
  throw std::runtime_error(format(
      "{} failed on rank {} of {}: a rank has died or is stuck. Look for an error in the other "
      "ranks' output; if one is only slow, raise init's timeout. The backend ({}) said: {}",
      name, backend.getRank(), backend.getSize(), backend.getBackendName(),
      from_torch != nullptr ? from_torch->what_without_backtrace() : cause.what()));
}

/// Starts a collective. `launch` gives the backend its tensors, which it holds until it is done.
template <typename Launch>
Wait start(const char* name, const Group& group, const at::Tensor& payload, const Launch& launch) {
  require_no_capture();
  if (group.size() < 2) {
    throw std::invalid_argument("a collective that runs in the background needs two ranks or more");
  }
  if (payload.numel() == 0) {
    return [] {};
  }
  const std::shared_ptr<c10d::Backend>& backend = backend_of(group);
  const Loans loans;
  c10::intrusive_ptr<c10d::Work> work;
  try {
    const NoPythonObjects no_python_objects;
    work = launch(*backend, loans);
  } catch (const c10::DistError& error) {
    fail(name, *backend, error);
  }
  return [name, backend, work, loans] {
    try {
      if (work && !work->wait()) {
        throw std::runtime_error("it was aborted");
      }
    } catch (const std::exception& error) {
      fail(name, *backend, error);
    }
    loans.end();
  };
}

}  // namespace

Wait start_all_reduce(const Group& group, const at::Tensor& tensor) {
  return start("all_reduce", group, tensor, [&](c10d::Backend& backend, const Loans& loans) {
    std::vector tensors{loans.summable(tensor)};
    return backend.allreduce(tensors);
  });
}

Wait start_reduce(const Group& group, const at::Tensor& tensor, int root) {
  return start("reduce", group, tensor, [&](c10d::Backend& backend, const Loans& loans) {
    std::vector tensors{loans.summable(tensor)};
    return backend.reduce(tensors, {.rootRank = root});
  });
}

Wait start_all_gather(const Group& group, const at::Tensor& received, const at::Tensor& sent) {
  if (received.nbytes() != group.size() * sent.nbytes()) {
    throw std::invalid_argument("all_gather needs room for exactly one tensor from each rank");
  }
  return start("all_gather", group, sent, [&](c10d::Backend& backend, const Loans& loans) {
    at::Tensor output = loans.bytes(received);
    at::Tensor input = loans.bytes(sent);
    return backend._allgather_base(output, input);
  });
}

Wait start_broadcast(const Group& group, const at::Tensor& tensor, int root) {
  return start("broadcast", group, tensor, [&](c10d::Backend& backend, const Loans& loans) {
    std::vector tensors{loans.bytes(tensor)};
    return backend.broadcast(tensors, {.rootRank = root});
  });
}

}  // namespace refleet::detail
