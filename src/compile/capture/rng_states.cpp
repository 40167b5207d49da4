#include "compile/capture/rng_states.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/refusal.h"
#include "interop/tensor/generators.h"

namespace refleet::detail {

RngStates::~RngStates() {
  for (const Tracked& entry : tracked_) {
    if (matters(entry)) {
      assign_state(entry.generator, entry.original);
    }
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

at::Generator RngStates::before_op(Call& call, const OpInfo& info, c10::Device device) {
  if (!info.may_use_rng || device.is_meta() || has_dropout_off(call.handle, call.arguments)) {
    return {};
  }
  const int position = info.generator_argument;
  const bool is_named = position != kNone && call.arguments[position].isGenerator();
  const at::Generator generator =
      is_named ? call.arguments[position].toGenerator() : default_generator(device);
  Tracked& entry = tracked(generator);
  if (entry.use == kNone) {
    const int initial = program_.generator_states++;
    entry.use = static_cast<int>(program_.generators.size());
    entry.states.begin()->second = initial;
    program_.generators.push_back({.generator = generator, .initial_state = initial});
  }
  call.rng = {.generator = entry.use, .state_before = current_state(entry), .argument = position};
  return generator;
}

void RngStates::after_op(const at::Generator& generator, RngUse& use) {
  // Even an op that drew nothing gets a state of its own, as it may draw on other data.
  use.state_after = program_.generator_states++;
  const auto [state, is_new] = tracked(generator).states.try_emplace(state_bytes(generator), kNone);
  has_latest_drawn_ = state->second != use.state_before;
  if (is_new || !has_latest_drawn_) {
    state->second = use.state_after;
  }
}

void RngStates::from_start(c10::function_ref<void()> action) {
  std::vector<std::pair<at::Generator, at::Generator>> latest;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [generator, state] : latest) {
      assign_state(generator, state);
    }
  });
  for (const Tracked& entry : tracked_) {
    if (matters(entry)) {
      latest.emplace_back(entry.generator, copy_of(entry.generator));
      assign_state(entry.generator, entry.original);
    }
  }
  action();
}

void RngStates::finish() {
  for (const Tracked& entry : tracked_) {
    const int state = matters(entry) ? current_state(entry) : kNone;
    if (entry.use != kNone) {
      program_.generators[entry.use].final_state = state;
    }
  }
}

}  // namespace refleet::detail
