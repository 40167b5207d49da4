// Follows earlier programs of a step while the step's code runs again. As long as one of them has
// made the same calls, it knows the next op's results, and its own run can compute any value that
// the code asks for.
#pragma once

#include <ATen/core/stack.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "compile/capture/buffers.h"

namespace refleet::detail {

struct Capture;

/// Runs a program for the call that is being captured, as far as the step's code has come.
class GuardRunner {
 public:
  virtual ~GuardRunner() = default;
  /// Returns the results of the program's guard with this number, or nothing if the run cannot get
  /// there. `sources` has each input that the ops up to there read.
  virtual std::optional<torch::jit::Stack> run_to_guard(const Capture& capture, int number,
                                                        std::span<const Source> sources) = 0;
  /// Frees what the run holds.
  virtual void drop_run() = 0;
};

class Follower {
 public:
  /// `program` is the one that is being recorded.
  Follower(const Program& program, const Buffers& buffers, std::vector<const Capture*> candidates)
      : program_(program), buffers_(buffers), candidates_(std::move(candidates)) {}

  /// The first program whose next op is this call, on the same data; or null.
  [[nodiscard]] const Capture* find(const Op& op) const;
  /// Call with each op just before it joins the program. `found` is what find() gave for it.
  void advance(const Op& op, const Capture* found);
  /// How many guards the program has so far.
  [[nodiscard]] int guards() const { return guards_; }

 private:
  [[nodiscard]] bool continues_with(const Program& earlier, const Op& op) const;
  [[nodiscard]] bool has_same_data(const Program& earlier, ValueId value) const;

  const Program& program_;
  const Buffers& buffers_;
  /// Those that agree with every op so far.
  std::vector<const Capture*> candidates_;
  int guards_ = 0;
};

}  // namespace refleet::detail
