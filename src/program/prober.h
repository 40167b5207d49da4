// Learns the results, time and temporaries of an op that no capture has run, by running it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "program/program.h"

namespace refleet::detail {

struct Probe {
  struct Result {
    /// Zero for an undefined one.
    std::int64_t bytes = 0;
    Geometry geometry;
    c10::Device device = c10::kCPU;
  };

  std::vector<Result> results;
  double seconds = 0;
  std::int64_t temporary_bytes = 0;
};

/// Calls that look alike run once. The op draws nothing, and writes at most its first operand.
/// Operands that are no inputs of the program hold ones.
class Prober {
 public:
  /// `resident_bytes` is as for a MemoryMeter. measure() leaves an op as it is if its tensors take
  /// more than `most_bytes`.
  Prober(const Program& program, std::span<const at::Tensor> inputs, std::int64_t resident_bytes,
         std::int64_t most_bytes);

  Probe probe(const Op& op);
  /// Gives the op new results and its measurements, and returns the first result.
  TensorRef complete(Program& program, Op& op);
  /// For an op that has its results.
  void measure(Op& op);

 private:
  [[nodiscard]] Probe run(const Op& op) const;

  c10::Device device_;
  std::int64_t resident_bytes_;
  std::int64_t most_bytes_;
  std::unordered_map<ValueId, c10::Storage> inputs_;
  std::unordered_multimap<std::string, std::pair<Op, Probe>> known_;
};

}  // namespace refleet::detail
