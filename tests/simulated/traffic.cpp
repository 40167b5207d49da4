#include "simulated/traffic.h"

#include <algorithm>
#include <string>

#include "simulated/launch.h"

namespace refleet::simulated {

std::int64_t unread_bytes(const Call& call, const torch::jit::Stack& results) {
  const auto beyond = [&](int position, std::int64_t picked) {
    const at::Tensor& source = call.arguments[position].toTensor();
    return std::max<std::int64_t>(bytes_of({&source, 1}) - (picked * source.element_size()), 0);
  };
  const std::string& name = call.op.schema().name();
  if (name == "aten::nll_loss_forward") {
    return beyond(0, call.arguments[1].toTensor().numel());
  }
  if (name == "aten::nll_loss_backward") {
    return beyond(1, 0);
  }
  if (name == "aten::index_select" || name == "aten::gather" || name == "aten::index") {
    return beyond(0, results[0].toTensor().numel());
  }
  return 0;
}

}  // namespace refleet::simulated
