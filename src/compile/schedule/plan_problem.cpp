#include "compile/schedule/plan_problem.h"

#include <algorithm>
#include <unordered_map>

#include "backend/offload/host_storages.h"
#include "base/hasher.h"
#include "interop/tensor/generators.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// Rough figures for work that a capture does not time.
constexpr double kSecondsPerInstruction = 1e-6;
constexpr double kHostSecondsPerCopiedByte = 2e-10;
/// A gradient may be copied into its weight's layout. ATen transposes a matrix through one tile.
constexpr plan::Bytes kTransposeTileElements = 60 * 60;
/// For the scalars and short messages that go with handing a gradient to an optimizer.
constexpr plan::Bytes kMessageBytes = 2048;
/// The host's time for a copy and its events.
constexpr double kSecondsPerFetch = 1e-5;
/// Stores fall into forward and fetches into backward, so copies cannot fill all of a step.
constexpr double kShareOfStepForCopies = 0.7;
/// Values far below the average would only slow down the search.
constexpr plan::Bytes kMeanPerOffloadedByte = 8;

/// A capture times each op once, with cold caches and page faults. Calls that look alike share the
/// best of their times.
std::vector<double> steady_seconds(const Program& program) {
  std::unordered_map<std::uint64_t, double> best;
  std::vector<const double*> best_of_op;
  for (const Op& op : program.ops) {
    Hasher call;
    call.add(op.name());
    for (const Operand& operand : op.operands) {
      const TensorMeta& meta = operand.ref.meta;
      call.add(static_cast<int>(meta.dtype), meta.sizes, meta.strides);
    }
    for (const TensorRef& result : op.results) {
      call.add(static_cast<int>(result.meta.dtype), result.meta.sizes);
    }
    double& seconds = best.try_emplace(call.value(), op.cost.seconds).first->second;
    seconds = std::min(seconds, op.cost.seconds);
    best_of_op.push_back(&seconds);
  }
  std::vector<double> seconds;
  seconds.reserve(best_of_op.size());
  for (const double* shared : best_of_op) {
    seconds.push_back(*shared + kSecondsPerInstruction);
  }
  return seconds;
}

/// On a device a copy is as fast as the op that moves its bytes the fastest.
double seconds_per_copied_byte(const Program& program) {
  double best = kHostSecondsPerCopiedByte;
  for (const Op& op : program.ops) {
    if (!program.device.is_cpu() && is_pure(op) && op.cost.seconds > 0 && !op.cost.is_estimated &&
        (fused_kernel_of(op) != nullptr || op.call().handle.hasTag(at::Tag::pointwise))) {
      best =
          std::min(best, op.cost.seconds / static_cast<double>(program.values[op.made[0]].bytes));
    }
  }
  return best;
}

/// For the accumulator, a gradient may first be cast to float32, or laid out like its weight.
plan::Bytes bytes_to_hand_over(const TensorMeta& gradient, const at::Tensor& weight) {
  const auto element_bytes = static_cast<plan::Bytes>(c10::elementSize(gradient.dtype));
  if (element_bytes >= 4 && weight.strides() == c10::IntArrayRef(gradient.strides)) {
    return kMessageBytes;
  }
  return kMessageBytes +
         ((gradient.numel() + kTransposeTileElements) * std::max<plan::Bytes>(element_bytes, 4));
}

Transfer::Kind transfer_kind(plan::Copy copy) {
  if (copy == plan::Copy::kStore) {
    return Transfer::Kind::kStore;
  }
  return copy == plan::Copy::kRelease ? Transfer::Kind::kRelease : Transfer::Kind::kFetch;
}

bool is_only_read(const Program& program, std::size_t input) {
  const Input& own = program.inputs[input];
  return own.final_value == own.value &&
         std::ranges::count(program.outputs, own.value, &TensorRef::value) == 0;
}

}  // namespace

PlanProblem::PlanProblem(const Program& program, std::span<const at::Tensor> inputs,
                         const ProblemOptions& options)
    : program_(program),
      options_(options),
      seconds_per_copied_byte_(seconds_per_copied_byte(program)),
      graph_values_(program.values.size(), kNone) {
  for (const GeneratorUse& use : program.generators) {
    generator_state_bytes_ =
        std::max(generator_state_bytes_, std::ssize(state_bytes(use.generator)));
  }
  const std::vector<double> seconds = steady_seconds(program);
  const Uses uses(program);
  find_updates(uses);
  add_inputs_on_host(uses);
  std::vector<bool> has_gradient(inputs.size(), options.job.has_gradients);
  for (const Op& op : program.ops) {
    const bool makes_gradient =
        updates(op) || (!op.is_call() && weight_of(op) == kNone && !has_gradient[op.grad_input()] &&
                        !inputs[op.grad_input()].grad().defined());
    const bool may_reuse = op.is_call() ? options.reuses_buffers : makes_gradient;
    reuses_.push_back(may_reuse ? find_reuse(program, op, inputs) : std::nullopt);
    plan::Node node = make_node(op);
    node.cost = seconds[graph_.nodes.size()];
    if (makes_gradient) {
      has_gradient[op.grad_input()] = true;
      add_gradient(node, op);
    }
    if (weight_of(op) != kNone) {
      add_hand_over(node, op, uses, inputs[op.grad_input()]);
    }
    if (const std::optional<Reuse>& reuse = reuses_.back()) {
      add_overwrite(node, reuse->candidates, node.outputs[0], /*must_copy=*/!op.is_call());
    }
    graph_.nodes.push_back(std::move(node));
  }
  add_held_gradients();
  add_order();
  add_final_node();
  add_fetches();
}

int PlanProblem::weight_of(const Op& op) const {
  const bool goes_to_grad = op.is_call() || options_.weight_of_input.empty() ||
                            (options_.job.updates_in_backward && !updates(op));
  return goes_to_grad ? kNone : options_.weight_of_input[op.grad_input()];
}

/// A weight is updated in backward if its gradient comes in one piece after its last reader, and if
/// the step neither writes nor returns it. Any other waits for the end of backward.
void PlanProblem::find_updates(const Uses& uses) {
  gradient_counts_.assign(program_.inputs.size(), 0);
  is_updated_.assign(program_.inputs.size(), false);
  for (OpId id = 0; id < std::ssize(program_.ops); ++id) {
    if (const int input = program_.ops[id].grad_input(); input != kNone) {
      const ValueId value = program_.inputs[input].value;
      is_updated_[input] = ++gradient_counts_[input] == 1 && options_.job.updates_in_backward &&
                           options_.weight_of_input[input] != kNone &&
                           is_only_read(program_, input) &&
                           (uses.readers[value].empty() || uses.readers[value].back() < id);
    }
  }
}

void PlanProblem::add_inputs_on_host(const Uses& uses) {
  const std::vector<bool>& is_on_host = options_.job.is_on_host;
  // A run may start before the inputs that the step's code finds by itself are known.
  const std::size_t known = program_.inputs.size() - program_.captured.size();
  for (std::size_t input = 0; input < std::min(known, is_on_host.size()); ++input) {
    if (const ValueId value = program_.inputs[input].value;
        is_on_host[input] && graph_values_[value] == kNone && !uses.readers[value].empty() &&
        is_only_read(program_, input)) {
      graph_values_[value] = add_value(value, program_.counted_bytes(value));
    }
  }
}

void PlanProblem::add_hand_over(plan::Node& node, const Op& op, const Uses& uses,
                                const at::Tensor& weight) {
  const int input = op.grad_input();
  const WeightUpdate update =
      options_.job.updates.empty() ? WeightUpdate() : options_.job.updates[input];
  if (updates(op)) {
    node.temporary += update.temporary_bytes + kMessageBytes;
    node.block_bytes = update.block_bytes;
    node.cost += update.seconds;
    node.after_all = uses.readers[program_.inputs[input].value];
  } else {
    node.temporary = bytes_to_hand_over(op.operands[0].ref.meta, weight);
  }
  // A second fetch of one sum could overtake the store of the first.
  if (const plan::Bytes staged = updates(op) ? update.staged_bytes : update.staged_sum_bytes;
      staged > 0 && gradient_counts_[input] == 1) {
    node.inputs.push_back(add_value(kNone, staged));
    staged_weights_[node.inputs.back()] = {.weight = weight_of(op),
                                           .block_bytes = update.block_bytes};
  }
}

plan::ValueId PlanProblem::add_value(ValueId value, plan::Bytes bytes) {
  graph_.values.push_back({.bytes = bytes});
  program_values_.push_back(value);
  return static_cast<plan::ValueId>(graph_.values.size()) - 1;
}

plan::Node PlanProblem::make_node(const Op& op) {
  plan::Node node;
  node.has_side_effect = op.has_side_effect;
  node.temporary = op.cost.temporary_bytes;
  // An op that cannot be handed a generator has the real one set, through a tensor.
  if (op.rng() && op.rng()->argument == kNone) {
    node.temporary = std::max(node.temporary, generator_state_bytes_);
  }
  for (const Operand& operand : op.operands) {
    const plan::ValueId input =
        operand.ref.value == kNone ? kNone : graph_values_[operand.ref.value];
    if (input != kNone && std::ranges::count(node.inputs, input) == 0) {
      node.inputs.push_back(input);
    }
  }
  for (const ValueId value : op.made) {
    graph_values_[value] = add_value(value, program_.counted_bytes(value));
    node.outputs.push_back(graph_values_[value]);
  }
  for (const Write& write : op.writes) {
    if (program_.counted_bytes(write.before) != program_.counted_bytes(write.after)) {
      node.temporary += program_.counted_bytes(write.before);
    } else if (graph_values_[write.before] != kNone) {
      add_overwrite(node, {&write.before, 1}, graph_values_[write.after], /*must_copy=*/true);
    }
  }
  return node;
}

void PlanProblem::add_gradient(plan::Node& node, const Op& op) {
  const Operand& gradient = op.operands[0];
  const TensorMeta& meta = gradient.ref.meta;
  const auto element_bytes = static_cast<plan::Bytes>(c10::elementSize(meta.dtype));
  const plan::Bytes bytes = meta.numel() * element_bytes;
  node.outputs.push_back(add_value(kNone, gradient.device == program_.device ? bytes : 0));
  graph_.values.back().pinned = !updates(op);
  if (!reuses_.back() && meta.sizes.size() == 2 && meta.numel() >= kTransposeTileElements) {
    node.temporary = kTransposeTileElements * std::max<plan::Bytes>(element_bytes, 4);
  }
}

void PlanProblem::add_overwrite(plan::Node& node, std::span<const ValueId> candidates,
                                plan::ValueId output, bool must_copy) const {
  plan::Overwrite& overwrite = node.overwrites.emplace_back();
  overwrite.output = output;
  for (const ValueId candidate : candidates) {
    overwrite.candidates.push_back(graph_values_[candidate]);
  }
  if (must_copy) {
    overwrite.copy_cost =
        seconds_per_copied_byte_ * static_cast<double>(graph_.values[output].bytes);
  }
}

/// A gradient is sent once it is complete and all earlier turns have been. add_order() keeps these
/// ops in the program's order, so it is known here at which one that happens.
void PlanProblem::add_held_gradients() {
  std::map<int, std::vector<OpId>> pieces_by_turn;
  for (OpId id = 0; id < std::ssize(program_.ops) && !options_.turn_of_weight.empty(); ++id) {
    if (const int weight = weight_of(program_.ops[id]); weight != kNone) {
      pieces_by_turn[options_.turn_of_weight[weight]].push_back(id);
    }
  }
  for (OpId sent_at = 0; const auto& [turn, pieces] : pieces_by_turn) {
    sent_at = std::max(sent_at, pieces.back());
    if (pieces.front() == sent_at) {
      continue;
    }
    const TensorRef& first = program_.ops[pieces.front()].operands[0].ref;
    const plan::Bytes bytes =
        std::max(program_.counted_bytes(first.value),
                 first.meta.numel() * static_cast<plan::Bytes>(c10::elementSize(first.meta.dtype)));
    const plan::ValueId held = add_value(kNone, bytes);
    graph_.nodes[pieces.front()].outputs.push_back(held);
    graph_.nodes[sent_at].inputs.push_back(held);
  }
}

/// No op runs before the guards that led the step's code to it, additions to one gradient keep
/// their order, and a random op follows the one that leaves its generator state. A gradient for the
/// accumulator is not put off, as that saves nothing and would delay every later all-reduce.
void PlanProblem::add_order() {
  OpId latest_guard = kNone;
  OpId latest_handed_over = kNone;
  std::vector<OpId> latest_sum(program_.inputs.size(), kNone);
  std::vector<OpId> reached_by(program_.generator_states, kNone);
  for (OpId id = 0; id < std::ssize(program_.ops); ++id) {
    const Op& op = program_.ops[id];
    std::vector<plan::NodeId>& after = graph_.nodes[id].after;
    after.push_back(std::max(latest_guard, latest_handed_over));
    if (op.rng()) {
      after.push_back(reached_by[op.rng()->state_before]);
      reached_by[op.rng()->state_after] = id;
    }
    if (!op.is_call()) {
      after.push_back(std::exchange(latest_sum[op.grad_input()], id));
    }
    std::erase(after, kNone);
    latest_guard = op.guard ? id : latest_guard;
    latest_handed_over = weight_of(op) != kNone && !updates(op) ? id : latest_handed_over;
  }
}

void PlanProblem::add_final_node() {
  plan::Node node;
  node.has_side_effect = true;
  node.temporary = options_.job.final_bytes;
  for (std::size_t input = 0; input < options_.job.updates.size(); ++input) {
    if (const WeightUpdate& update = options_.job.updates[input];
        gradient_counts_[input] > 0 && !is_updated_[input]) {
      node.temporary = std::max(node.temporary, update.temporary_bytes + update.staged_bytes);
      node.block_bytes = std::max(node.block_bytes, update.block_bytes);
    }
  }
  node.temporary += generator_state_bytes_;
  const auto pin = [&](ValueId value) {
    if (graph_values_[value] != kNone && program_.values[value].origin == Value::Origin::kOp) {
      graph_.values[graph_values_[value]].pinned = true;
    }
  };
  for (const Input& input : program_.inputs) {
    pin(input.final_value);
  }
  for (const TensorRef& output : program_.outputs) {
    pin(output.value);
    if (program_.values[output.value].origin == Value::Origin::kConstant) {
      node.temporary += program_.counted_bytes(output.value);
    }
  }
  for (plan::ValueId value = 0; value < std::ssize(graph_.values); ++value) {
    if (graph_.values[value].pinned) {
      node.inputs.push_back(value);
    }
  }
  graph_.nodes.push_back(std::move(node));
}

void PlanProblem::add_fetches() {
  double seconds = 0;
  for (const plan::Node& node : graph_.nodes) {
    seconds += node.cost;
  }
  graph_.link = {.seconds_per_byte = options_.offloading.seconds_per_byte,
                 .hidden_seconds = supports(program_.device, Feature::kAsynchronous)
                                       ? kShareOfStepForCopies * seconds
                                       : 0,
                 .host_bytes = options_.offloading.host_bytes};
  plan::Bytes total = 0;
  for (const plan::Value& value : graph_.values) {
    total += value.bytes;
  }
  const plan::Bytes fewest_bytes = std::max(
      kSmallestMovedBytes, total / (std::ssize(graph_.values) + 1) / kMeanPerOffloadedByte);
  for (plan::ValueId id = 0; id < std::ssize(graph_.values); ++id) {
    const auto& [bytes, is_pinned] = graph_.values[id];
    const ValueId value = program_values_[id];
    plan::Node node{.cost = kSecondsPerFetch, .outputs = {id}, .has_side_effect = is_staged(id)};
    if (is_staged(id)) {
      node.copy = plan::Copy::kWrittenBack;
      node.block_bytes = staged_weights_.at(id).block_bytes;
    } else if (value != kNone && program_.values[value].origin == Value::Origin::kInput) {
      node.copy = plan::Copy::kResident;
    } else if (value != kNone && !is_pinned && bytes >= fewest_bytes &&
               bytes <= graph_.link.host_bytes) {
      node.copy = plan::Copy::kOffloaded;
    } else {
      continue;
    }
    graph_.nodes.push_back(std::move(node));
  }
}

Schedule PlanProblem::to_schedule(const plan::Graph& graph, const plan::Schedule& nodes,
                                  const plan::Simulation& simulation) const {
  Schedule schedule;
  for (std::size_t step = 0; step < nodes.size(); ++step) {
    if (nodes[step] == std::ssize(program_.ops)) {
      continue;
    }
    Instruction& instruction = schedule.emplace_back();
    for (const plan::ValueId value : simulation.freed[step]) {
      if (program_values_[value] != kNone) {
        instruction.frees.push_back(program_values_[value]);
      }
    }
    if (const plan::Node& node = graph.nodes[nodes[step]]; node.copy != plan::Copy::kNone) {
      const plan::ValueId value = node.inputs.empty() ? node.outputs[0] : node.inputs[0];
      instruction.transfer = {
          .kind = transfer_kind(node.copy),
          .value = program_values_[value],
          .weight = is_staged(value) ? staged_weights_.at(value).weight : kNone};
      continue;
    }
    instruction.op = nodes[step];
    instruction.weight = weight_of(program_.ops[instruction.op]);
    instruction.updates = updates(program_.ops[instruction.op]);
    if (const std::optional<Reuse>& reuse = reuses_[instruction.op]) {
      const auto dying = std::ranges::find_first_of(reuse->candidates, instruction.frees);
      if (dying != reuse->candidates.end()) {
        instruction.reused = *dying;
        instruction.overload = reuse->overload;
      }
    }
  }
  return schedule;
}

}  // namespace refleet::detail
