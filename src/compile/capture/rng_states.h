// Numbers the states that random generators pass through during a capture, so that a program can
// run a random op again, in any order, from the state that it first saw.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

class RngStates {
 public:
  /// If `ignores_unused`, anything may happen to a generator that no op draws from.
  RngStates(Program& program, bool ignores_unused)
      : program_(program), ignores_unused_(ignores_unused) {}
  RngStates(const RngStates&) = delete;
  RngStates& operator=(const RngStates&) = delete;
  /// Puts every generator back as it was found.
  ~RngStates();

  /// Notes the generator's state now, so that reseeding before its first use is noticed.
  void track(const at::Generator& generator) { tracked(generator); }
  /// If the call may draw, sets its `rng` and returns the generator. Refuses a state that the step
  /// has not passed through: rewinding is fine, reseeding is not.
  at::Generator before_op(Call& call, const OpInfo& info, c10::Device device);
  /// Sets `use.state_after`.
  void after_op(const at::Generator& generator, RngUse& use);
  /// Whether the latest op that might have drawn has changed its generator.
  [[nodiscard]] bool has_latest_drawn() const { return has_latest_drawn_; }
  /// Runs `action` with the generators as the step found them, and then puts them back.
  void from_start(c10::function_ref<void()> action);
  /// Notes where the step leaves each generator.
  void finish();

 private:
  struct Tracked {
    at::Generator generator;
    at::Generator original;
    /// Its place among the program's generators, once an op has used it.
    int use = kNone;
    /// The number of each state so far, by its bytes.
    std::unordered_map<std::string, int> states;
  };

  Tracked& tracked(const at::Generator& generator);
  [[nodiscard]] bool matters(const Tracked& entry) const {
    return entry.use != kNone || !ignores_unused_;
  }
  static int current_state(const Tracked& entry);

  Program& program_;
  bool ignores_unused_;
  bool has_latest_drawn_ = false;
  std::vector<Tracked> tracked_;
};

}  // namespace refleet::detail
