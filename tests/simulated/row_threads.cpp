#include "simulated/row_threads.h"

#include <ucontext.h>

#include <algorithm>
#include <vector>

namespace refleet::simulated {
namespace {

constexpr std::size_t kStackBytes = 32 << 10;

struct Turns {
  const std::function<void(unsigned)>* body = nullptr;
  ucontext_t caller{};
  std::vector<ucontext_t> threads;
  std::vector<bool> has_ended;
  unsigned current = 0;
};

thread_local Turns* turns = nullptr;

void start_thread() {
  (*turns->body)(turns->current);
  turns->has_ended[turns->current] = true;
}

}  // namespace

void run_in_turns(unsigned count, const std::function<void(unsigned)>& body) {
  thread_local std::vector<char> stacks;
  stacks.resize(std::max(stacks.size(), count * kStackBytes));
  Turns own{.body = &body,
            .threads = std::vector<ucontext_t>(count),
            .has_ended = std::vector<bool>(count)};
  for (unsigned index = 0; index < count; ++index) {
    ucontext_t& thread = own.threads[index];
    getcontext(&thread);
    thread.uc_stack = {.ss_sp = &stacks[index * kStackBytes], .ss_size = kStackBytes};
    thread.uc_link = &own.caller;
    makecontext(&thread, &start_thread, 0);
  }
  turns = &own;
  while (std::ranges::count(own.has_ended, false) > 0) {
    for (own.current = 0; own.current < count; ++own.current) {
      if (!own.has_ended[own.current]) {
        swapcontext(&own.caller, &own.threads[own.current]);
      }
    }
  }
  turns = nullptr;
}

void sync_row_threads() {
  swapcontext(&turns->threads[turns->current], &turns->caller);
}

}  // namespace refleet::simulated
