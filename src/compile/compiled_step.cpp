#include <refleet/detail/compiled_step.h>

#include <mutex>
#include <stdexcept>

#include "base/format.h"
#include "base/refusal.h"
#include "compile/fallback.h"
#include "compile/program_runner.h"
#include "compile/program_training.h"
#include "eager_budget/eager_budget.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {

class CompiledStep::Core {
 public:
  explicit Core(const CompileOptions& options)
      : options_(settle_options(options)), training_(options.optimizer.core) {
    if (options.verify_every && *options.verify_every < 1) {
      throw std::invalid_argument(format(
          "verify_every is {}; give a number of steps from 1 up, or none", *options.verify_every));
    }
  }

  Returned run(const StepCall& described, StepFunction& function, double weight) {
    const std::unique_lock turn = take_turn();
    // Only this call's failure may count against falling back.
    runner_.take_added_gradients();
    return training_.run(described, function, weight, [this](const auto& call, auto& wrapped) {
      return runner_.run(call, wrapped);
    });
  }

  void prepare(const StepCall& described, StepFunction& function) {
    const std::unique_lock turn = take_turn();
    training_.prepare(described, function, [this](const auto& extended, auto& wrapped) {
      runner_.prepare(extended, wrapped);
      return Returned();
    });
  }

  void reset() {
    const std::unique_lock turn = take_turn();
    runner_.forget_programs();
    fallback_.reset();
  }

  bool fall_back(const std::string& cause, const FrontEnd& front_end) {
    if (!Fallback::can_serve(options_)) {
      return false;
    }
    const std::unique_lock turn = take_turn();
    if (runner_.take_added_gradients()) {
      return false;
    }
    if (!fallback_) {
      runner_.forget_programs();
      fallback_.emplace(options_, cause);
      front_end.warn("the step will run eagerly from now on, under its memory budget. " + cause);
    }
    return true;
  }

  bool has_fallen_back() const {
    const std::unique_lock turn = take_turn();
    return fallback_.has_value();
  }

  Returned run_eagerly(const std::vector<at::Tensor>& arguments, StepFunction& function,
                       double weight) {
    const std::unique_lock turn = take_turn();
    if (!fallback_) {
      throw std::runtime_error("another thread has reset the step meanwhile; call it again");
    }
    return fallback_->run(arguments, function, weight);
  }

  Report report() const {
    const std::unique_lock turn = take_turn();
    if (fallback_) {
      return fallback_->report();
    }
    return runner_.report();
  }

  std::string program() const {
    const std::unique_lock turn = take_turn();
    if (fallback_) {
      throw std::runtime_error("the step has no program, and runs eagerly: " + fallback_->cause());
    }
    return training_.frame(runner_.listing());
  }

 private:
  /// Under a capture, waiting for the turn could mean waiting for ourselves.
  std::unique_lock<std::mutex> take_turn() const {
    if (DispatchMode::is_capturing()) {
      throw Refusal("it uses a compiled step inside itself",
                    "Call the inner loss function directly")
          .at({});
    }
    if (EagerBudget::is_entered()) {
      throw Refusal("it is used inside a memory budget's scope", "Give the budget to compile")
          .at({});
    }
    return std::unique_lock(mutex_);
  }

  CompileOptions options_;
  ProgramTraining training_;
  mutable std::mutex mutex_;
  ProgramRunner runner_{options_, training_};
  std::optional<Fallback> fallback_;
};

CompiledStep::CompiledStep(const CompileOptions& options)
    : core_(std::make_unique<Core>(options)) {}

CompiledStep::~CompiledStep() = default;

Returned CompiledStep::run(const StepCall& call, StepFunction& function, double weight) {
  return core_->run(call, function, weight);
}

void CompiledStep::prepare(const StepCall& call, StepFunction& function) {
  core_->prepare(call, function);
}

void CompiledStep::reset() {
  core_->reset();
}

bool CompiledStep::fall_back(const std::string& cause, const FrontEnd& front_end) {
  return core_->fall_back(cause, front_end);
}

bool CompiledStep::has_fallen_back() const {
  return core_->has_fallen_back();
}

Returned CompiledStep::run_eagerly(const std::vector<at::Tensor>& arguments, StepFunction& function,
                                   double weight) {
  return core_->run_eagerly(arguments, function, weight);
}

Report CompiledStep::report() const {
  return core_->report();
}

std::string CompiledStep::program() const {
  return core_->program();
}

}  // namespace refleet::detail
