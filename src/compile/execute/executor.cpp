#include "compile/execute/executor.h"

#include <refleet/errors.h>
#include <torch/csrc/autograd/utils/grad_layout_contract.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/format.h"
#include "base/interruption.h"
#include "compile/execute/host_copies.h"
#include "interop/tensor/generators.h"
#include "interop/tensor/random_draws.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// The state of one run of a program.
class Execution {
 public:
  Execution(const Program& program, std::span<const at::Tensor> inputs, const GradientSink& sink)
      : program_(program),
        inputs_(inputs),
        sink_(sink),
        storages_(program.values.size()),
        new_gradients_(inputs.size()),
        states_(program.generator_states) {
    for (std::size_t value = 0; value < storages_.size(); ++value) {
      storages_[value] = program.values[value].constant;
    }
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      storages_[program.inputs[index].value] = inputs[index].storage();
    }
    for (const GeneratorUse& use : program.generators) {
      states_[use.initial_state] = copy_of(use.generator);
    }
  }

  std::optional<GuardMiss> step(const Instruction& instruction) {
    const Op& op = program_.ops[instruction.op];
    // What the step does from here on cannot be undone, so it must not be interrupted.
    if (instruction.weight != kNone || !instruction.collectives.empty() ||
        (!op.is_call() && inputs_[op.grad_input()].grad().defined())) {
      hold_interruptions(true);
    }
    allow_interruption();
    host_copies_.before(op, storages_);
    if (op.is_call()) {
      const torch::jit::Stack results = call(op, instruction);
      if (op.guard) {
        if (std::string outcome = describe_outcome(results); outcome != *op.guard) {
          TORCH_CHECK(instruction.op > latest_guard_, op.label(), " showed ", outcome,
                      " when it was recomputed: a kernel before it is not deterministic");
          return miss_at(instruction.op, std::move(outcome));
        }
        latest_guard_ = std::max(latest_guard_, instruction.op);
      }
      keep_results(op, results);
      host_copies_.after(op, storages_);
    } else if (instruction.weight != kNone) {
      sink_.add(instruction.weight, tensor(op.operands[0].ref));
    } else {
      accumulate(op, instruction);
    }
    for (const ValueId value : instruction.frees) {
      storages_[value] = {};
    }
    for (const Collective& collective : instruction.collectives) {
      sink_.reduce(collective.bucket);
    }
    return std::nullopt;
  }

  std::vector<at::Tensor> commit() {
    hold_interruptions(true);
    host_copies_.finish();
    std::vector<at::Tensor> outputs;
    outputs.reserve(program_.outputs.size());
    for (const TensorRef& output : program_.outputs) {
      const bool is_constant = program_.values[output.value].origin == Value::Origin::kConstant;
      outputs.push_back(is_constant
                            ? make_tensor(clone_storage(storages_[output.value]), output.meta)
                            : tensor(output));
    }
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      const Input& input = program_.inputs[index];
      if (input.final_value != input.value) {
        copy_into(storages_[input.value], storages_[input.final_value]);
      }
      if (new_gradients_[index].defined()) {
        inputs_[index].mutable_grad() = std::move(new_gradients_[index]);
      }
    }
    for (const GeneratorUse& use : program_.generators) {
      if (state_bytes(states_[use.final_state]) != state_bytes(states_[use.initial_state])) {
        assign_state(use.generator, states_[use.final_state]);
      }
    }
    return outputs;
  }

 private:
  /// Guards first run in the program's order, so those before this one have passed.
  [[nodiscard]] GuardMiss miss_at(OpId id, std::string outcome) const {
    GuardMiss miss{.op = id};
    for (const Op& op : std::span(program_.ops).first(id)) {
      if (op.guard) {
        miss.outcomes.push_back(*op.guard);
      }
    }
    miss.outcomes.push_back(std::move(outcome));
    return miss;
  }

  [[nodiscard]] at::Tensor tensor(const TensorRef& ref) const {
    return make_tensor(storages_[ref.value], ref.meta);
  }

  /// Whether the storage may be overwritten. Its op may have kept it, or have returned it twice.
  [[nodiscard]] bool owns(ValueId value) const {
    return storages_[value].use_count() == 1 && storages_[value].resizable();
  }

  torch::jit::Stack call(const Op& op, const Instruction& instruction) {
    const bool reuses = instruction.reused != kNone && owns(instruction.reused);
    for (const Write& write : op.writes) {
      const bool dies = std::ranges::count(instruction.frees, write.before) > 0;
      const c10::Storage& before = storages_[write.before];
      storages_[write.after] = dies && owns(write.before) ? before : clone_storage(before);
    }
    torch::jit::Stack stack = bind_operands(op, [&](const Operand& operand) {
      const auto write = std::ranges::find(op.writes, operand.ref.value, &Write::before);
      return make_operand(operand,
                          storages_[write == op.writes.end() ? operand.ref.value : write->after]);
    });
    if (reuses) {
      stack.emplace_back(make_tensor(storages_[instruction.reused], op.results[0].meta));
      op.call().mode.call(*instruction.overload, stack);
    } else if (const RngUse* rng = op.rng()) {
      at::Generator after = invoke_random(op.call(), program_.generators[rng->generator].generator,
                                          states_[rng->state_before], stack);
      if (const at::Generator& first = states_[rng->state_after];
          first.defined() && rng->argument == kNone && !after.device().is_cpu()) {
        require_same_draw(op.name(), after.device(), state_bytes(first), state_bytes(after));
      }
      states_[rng->state_after] = std::move(after);
    } else {
      invoke(op.call(), stack);
    }
    return stack;
  }

  void keep_results(const Op& op, const torch::jit::Stack& results) {
    const auto keep = [&](ValueId value, const c10::Storage& storage) {
      storages_[value] = storage;
    };
    if (const TensorRef* changed = check_results(op, results, keep)) {
      throw CaptureError(format(
          "{} returned {} with another shape or layout than when it was captured, although it "
          "does not declare that these depend on values. Run this step without compile.",
          op.name(), changed->meta.type_name()));
    }
  }

  /// A new gradient is held back until the step has succeeded. An existing one is added to at once,
  /// as in the plain step, since holding both would cost its size.
  void accumulate(const Op& op, const Instruction& instruction) {
    const at::Tensor& leaf = inputs_[op.grad_input()];
    const bool takes_over = instruction.reused != kNone && owns(instruction.reused);
    const at::Tensor gradient = tensor(op.operands[0].ref);
    at::Tensor& pending = new_gradients_[op.grad_input()];
    const at::Tensor& sum = pending.defined() ? pending : leaf.grad();
    if (!sum.defined()) {
      pending = takes_over ? gradient : torch::autograd::utils::clone_obey_contract(gradient, leaf);
    } else if (sum.layout() != c10::kStrided) {
      pending = gradient.add(sum);
    } else {
      sum.add_(gradient);
      sum.unsafeGetTensorImpl()->bump_version();
    }
  }

  const Program& program_;
  std::span<const at::Tensor> inputs_;
  const GradientSink& sink_;
  /// By value: the storage from the latest run of its op.
  std::vector<c10::Storage> storages_;
  /// By input.
  std::vector<at::Tensor> new_gradients_;
  /// By generator state.
  std::vector<at::Generator> states_;
  OpId latest_guard_ = kNone;
  HostCopies host_copies_{program_};
};

}  // namespace

std::variant<std::vector<at::Tensor>, GuardMiss> execute(const Program& program,
                                                         const Schedule& schedule,
                                                         std::span<const at::Tensor> inputs,
                                                         const GradientSink& sink,
                                                         MemoryMeter& meter) {
  const KernelScope kernels;
  Execution run(program, inputs, sink);
  for (const Instruction& instruction : schedule) {
    if (std::optional<GuardMiss> miss = run.step(instruction)) {
      return std::move(*miss);
    }
    meter.look();
  }
  return run.commit();
}

}  // namespace refleet::detail
