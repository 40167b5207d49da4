#include "ir/verifier.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"

namespace refleet::detail {
namespace {

class Verifier {
 public:
  explicit Verifier(const Program& program)
      : program_(program), made_(program.values.size()), reached_(program.generator_states) {}

  void run() {
    for (std::size_t value = 0; value < made_.size(); ++value) {
      made_[value] = program_.values[value].origin != Value::Origin::kOp;
    }
    for (const GeneratorUse& use : program_.generators) {
      reach(use.initial_state);
    }
    for (op_ = 0; op_ < std::ssize(program_.ops); ++op_) {
      check_op(program_.ops[op_]);
    }
    op_ = kNone;
    for (std::size_t value = 0; value < made_.size(); ++value) {
      require(made_[value] || program_.values[value].producer == kNone,
              "has a value that no op makes");
    }
    for (const Input& input : program_.inputs) {
      require(is_made(input.value) && is_made(input.final_value) &&
                  program_.values[input.value].bytes == program_.values[input.final_value].bytes,
              "stores a value of another size in an input");
    }
    for (const GeneratorUse& use : program_.generators) {
      require(is_reached(use.final_state), "leaves a generator in a state that it never reaches");
    }
    for (const TensorRef& output : program_.outputs) {
      check_ref(output);
    }
  }

 private:
  void check_op(const Op& op) {
    require(op.is_call()
                ? op.call().arguments.size() == op.call().handle.schema().arguments().size()
                : op.operands.size() == 1 && op.grad_input() >= 0 &&
                      op.grad_input() < std::ssize(program_.inputs),
            "has the wrong arguments");
    for (const Operand& operand : op.operands) {
      require(!op.is_call() || operand.argument < std::ssize(op.call().arguments),
              "has an operand past its arguments");
      if (operand.ref.value != kNone) {
        check_ref(operand.ref);
      }
    }
    for (const ValueId value : op.made) {
      require(value >= 0 && value < std::ssize(made_) && !made_[value] &&
                  program_.values[value].producer == op_,
              "makes a value that is not its own");
      made_[value] = true;
    }
    for (const Write& write : op.writes) {
      const auto is_written = [&](const Operand& operand) {
        return operand.ref.value == write.before;
      };
      require(std::ranges::any_of(op.operands, is_written) &&
                  std::ranges::count(op.made, write.after) == 1,
              "writes a value that it does not read, or does not make the new version");
    }
    for (const TensorRef& result : op.results) {
      if (result.value != kNone) {
        check_ref(result);
      }
    }
    if (op.rng()) {
      require(is_reached(op.rng()->state_before), "draws from a state that is not reached yet");
      require(op.rng()->generator >= 0 && op.rng()->generator < std::ssize(program_.generators) &&
                  op.rng()->argument >= kNone &&
                  op.rng()->argument < std::ssize(op.call().arguments),
              "draws from a generator that does not exist");
      reach(op.rng()->state_after);
    }
  }

  void check_ref(const TensorRef& ref) const {
    require(is_made(ref.value), "uses a value before it is made");
    require(ref.meta.extent_bytes() <= program_.values[ref.value].bytes,
            "reaches past the end of a value");
  }

  void reach(int state) {
    require(state >= 0 && state < std::ssize(reached_) && !reached_[state],
            "reaches a generator state twice");
    reached_[state] = true;
  }

  [[nodiscard]] bool is_made(ValueId value) const {
    return value >= 0 && value < std::ssize(made_) && made_[value];
  }

  [[nodiscard]] bool is_reached(int state) const {
    return state >= 0 && state < std::ssize(reached_) && reached_[state];
  }

  void require(bool holds, std::string_view fault) const {
    if (!holds) {
      const std::string subject =
          op_ == kNone ? "it" : format("op {} ({})", op_, program_.ops[op_].name());
      throw std::logic_error(format("invalid program: {} {}", subject, fault));
    }
  }

  const Program& program_;
  std::vector<bool> made_;
  std::vector<bool> reached_;
  OpId op_ = kNone;
};

}  // namespace

void verify(const Program& program) {
  Verifier(program).run();
}

}  // namespace refleet::detail
