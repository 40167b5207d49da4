// Numbers the states that random generators pass through during a capture, so that a program can
// run a random op again, in any order, from the state that it first saw.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "interop/tensor/random_draws.h"
#include "ir/program.h"

namespace refleet::detail {

class RngStates {
 public:
  /// If `ignores_unused`, anything may happen to a generator that no op draws from.
  RngStates(Program& program, bool ignores_unused, bool is_dry)
      : program_(program), ignores_unused_(ignores_unused), is_dry_(is_dry) {}
  RngStates(const RngStates&) = delete;
  RngStates& operator=(const RngStates&) = delete;
  /// Puts every generator back as it was found.
  ~RngStates();

  /// Notes the generator's state now, so that reseeding before its first use is noticed.
  void track(const at::Generator& generator) { tracked(generator); }
  /// If the call may draw, sets its `rng` and returns the generator. Refuses a state that the step
  /// has not passed through: rewinding is fine, reseeding is not.
  at::Generator before_op(Call& call, const OpInfo& info, c10::Device device);
  /// Sets the op's `state_after`. The code may save a generator's state and go back to it, so after
  /// an op that was skipped, or that drew nothing this time, the generator gets a marked state.
  void after_op(const at::Generator& generator, Op& op);
  /// Runs `action` with the generators as the step found them, and then puts them back.
  void from_start(c10::function_ref<void()> action);
  /// Notes where the step leaves each generator.
  void finish();

 private:
  struct Tracked {
    at::Generator generator;
    at::Generator original;
    /// In a dry run, so that other threads neither disturb the marks nor draw from them.
    std::unique_ptr<ReservedGenerator> reserved;
    /// Its place among the program's generators, once an op has used it.
    int use = kNone;
    /// The number of each state so far, by its bytes.
    std::unordered_map<std::string, int> states;
    /// The true state that each marked one stands for, by its number. A dry run has none.
    std::unordered_map<int, at::Generator> unmarked;
  };

  Tracked& tracked(const at::Generator& generator);
  [[nodiscard]] bool matters(const Tracked& entry) const {
    return entry.use != kNone || !ignores_unused_;
  }
  static int current_state(const Tracked& entry);

  Program& program_;
  bool ignores_unused_;
  bool is_dry_;
  std::string state_before_op_;
  /// By the state before a random op, and its call: the first marked state that such an op led to.
  std::map<std::pair<int, std::string>, int> marks_;
  std::vector<Tracked> tracked_;
};

}  // namespace refleet::detail
