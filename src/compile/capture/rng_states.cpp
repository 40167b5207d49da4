#include "compile/capture/rng_states.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/refusal.h"
#include "compile/capture/op_runner.h"
#include "compile/capture/result_layouts.h"
#include "interop/tensor/generators.h"

namespace refleet::detail {
namespace {

/// Puts the generator in a state that stands for this number. It keeps its seed, which code may
/// read.
void set_marked_state(const at::Generator& generator, int number) {
  constexpr std::uint64_t kFirstMark = 0x1D3C5B7A9F8E6421;
  const std::uint64_t mark = kFirstMark + number;
  at::Generator marked = copy_of(generator);
  if (marked.device().is_cpu()) {
    at::mt19937 engine(mark);
    at::mt19937_data_pod data = engine.data();
    data.seed_ = marked.current_seed();
    engine.set_data(data);
    marked.get<at::CPUGeneratorImpl>()->set_engine(engine);
  } else {
    marked.set_offset(4 * mark);
  }
  assign_state(generator, marked);
}

}  // namespace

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
  auto reserved = is_dry_ ? std::make_unique<ReservedGenerator>(generator) : nullptr;
  tracked_.push_back({.generator = generator,
                      .original = reserved ? reserved->stand_in() : copy_of(generator),
                      .reserved = std::move(reserved),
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
  if (const auto truth = entry.unmarked.find(call.rng->state_before);
      truth != entry.unmarked.end()) {
    assign_state(generator, truth->second);
  }
  state_before_op_ = is_dry_ ? "" : state_bytes(generator);
  return generator;
}

void RngStates::after_op(const at::Generator& generator, Op& op) {
  RngUse& use = op.call().rng.value();
  Tracked& entry = tracked(generator);
  // Even an op that drew nothing gets a state of its own, as it may draw on other data.
  use.state_after = program_.generator_states++;
  if (is_dry_ || state_bytes(generator) == state_before_op_) {
    // Marked states must differ where the true ones would, and be equal where those would be.
    int number = use.state_after;
    if (!draws_depend_on_values(op)) {
      number = marks_.try_emplace({use.state_before, key_of_call(op)}, number).first->second;
    }
    if (!is_dry_) {
      entry.unmarked.try_emplace(number, copy_of(generator));
    }
    set_marked_state(generator, number);
  }
  entry.states.try_emplace(state_bytes(generator), use.state_after);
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
