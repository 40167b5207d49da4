#include "cli/stop_request.h"

#include <ATen/ops/full.h>

#include <atomic>
#include <csignal>

namespace refleet::cli {
namespace {

constinit std::atomic<bool> is_asked = false;

extern "C" void note_request(int signal) {
  is_asked = true;
  // Schedulers and launchers may each pass a SIGTERM on.
  if (signal == SIGINT) {
    std::signal(SIGINT, SIG_DFL);
  }
}

}  // namespace

void listen_for_stop() {
  std::signal(SIGINT, note_request);
  std::signal(SIGTERM, note_request);
}

bool should_stop(const Group& world) {
  const at::Tensor asked = at::full({1}, is_asked ? 1 : 0, at::kLong);
  world.all_reduce(asked);
  return asked.item<std::int64_t>() > 0;
}

}  // namespace refleet::cli
