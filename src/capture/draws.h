// Numbers the states that generators pass through, so that a random op can be replayed from its
// own.
#pragma once

#include <ATen/core/Generator.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "program/program.h"

namespace refleet::detail {

class Draws {
 public:
  explicit Draws(Program& program) : program_(program) {}
  Draws(const Draws&) = delete;
  Draws& operator=(const Draws&) = delete;
  /// Puts every generator back as it was found.
  ~Draws();

  /// Notes the generator's state now, so that a jump before its first draw is seen.
  void watch(const at::Generator& generator);
  /// Refuses a state that the step has not passed through: rewinding is fine, reseeding is not.
  Draw before_op(const at::Generator& generator);
  /// Completes the draw.
  void after_op(const at::Generator& generator, Draw& draw);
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
