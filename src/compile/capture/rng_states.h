// Numbers the states that generators pass through, so that a random op can be replayed from its
// own.
#pragma once

#include <ATen/core/Generator.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

class RngStates {
 public:
  explicit RngStates(Program& program) : program_(program) {}
  RngStates(const RngStates&) = delete;
  RngStates& operator=(const RngStates&) = delete;
  /// Puts every generator back as it was found.
  ~RngStates();

  /// Notes the generator's state now, so that a jump before its first draw is seen.
  void watch(const at::Generator& generator);
  /// Refuses a state that the step has not passed through: rewinding is fine, reseeding is not.
  RngUse before_op(const at::Generator& generator);
  /// Completes the draw.
  void after_op(const at::Generator& generator, RngUse& draw);
  /// Notes where the step leaves each generator.
  void finish();

 private:
  struct Watched {
    at::Generator generator;
    at::Generator original;
    /// Its place among the program's generators, once an op has used it.
    int use = kNone;
    std::unordered_map<std::string, int> states;
  };

  Watched& watched(const at::Generator& generator);
  static int current_state(const Watched& entry);

  Program& program_;
  std::vector<Watched> watched_;
};

}  // namespace refleet::detail
