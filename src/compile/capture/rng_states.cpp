#include "compile/capture/rng_states.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/refusal.h"
#include "interop/tensor/generators.h"

namespace refleet::detail {

RngStates::~RngStates() {
  for (const Tracked& entry : tracked_) {
    assign_state(entry.generator, entry.original);
  }
}

RngStates::Tracked& RngStates::tracked(const at::Generator& generator) {
  const auto known = std::ranges::find(tracked_, generator, &Tracked::generator);
  if (known != tracked_.end()) {
    return *known;
  }
  tracked_.push_back({.generator = generator,
                      .original = copy_of(generator),
                      .states = {{state_bytes(generator), kNone}}});
  return tracked_.back();
}

int RngStates::current_state(const Tracked& entry) {
  const auto state = entry.states.find(state_bytes(entry.generator));
  if (state == entry.states.end()) {
    throw Refusal(
        "a random generator was seeded or set during the step, or drawn from by something other "
        "than the step's ops, and a program cannot repeat that",
        "Call manual_seed and set_state outside the step, let no other thread draw meanwhile");
  }
  return state->second;
}

RngUse RngStates::before_op(const at::Generator& generator) {
  Tracked& entry = tracked(generator);
  if (entry.use == kNone) {
    const int initial = program_.generator_states++;
    entry.use = static_cast<int>(program_.generators.size());
    entry.states.begin()->second = initial;
    program_.generators.push_back({.generator = generator, .initial_state = initial});
  }
  return {.generator = entry.use, .state_before = current_state(entry)};
}

void RngStates::after_op(const at::Generator& generator, RngUse& use) {
  // Even an op that drew nothing gets a state of its own, as it may draw on other data.
  use.state_after = program_.generator_states++;
  const auto [state, is_new] = tracked(generator).states.try_emplace(state_bytes(generator), kNone);
  if (is_new || state->second == use.state_before) {
    state->second = use.state_after;
  }
}

void RngStates::from_start(c10::function_ref<void()> action) {
  std::vector<at::Generator> latest;
  const auto restore = c10::make_scope_exit([&] {
    for (std::size_t index = 0; index < latest.size(); ++index) {
      assign_state(tracked_[index].generator, latest[index]);
    }
  });
  for (const Tracked& entry : tracked_) {
    latest.push_back(copy_of(entry.generator));
    assign_state(entry.generator, entry.original);
  }
  action();
}

void RngStates::finish() {
  for (const Tracked& entry : tracked_) {
    const int state = current_state(entry);
    if (entry.use != kNone) {
      program_.generators[entry.use].final_state = state;
    }
  }
}

}  // namespace refleet::detail
