// Learns the results, time and temporaries of an op that no capture has run, by running it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "compile/cost/clock_calibration.h"
#include "compile/cost/op_sample.h"
#include "ir/program.h"

namespace refleet::detail {

struct OpProfile {
  struct Result {
    /// Zero for an undefined one.
    std::int64_t bytes = 0;
    TensorMeta meta;
    c10::Device device = c10::kCPU;
  };

  std::vector<Result> results;
  double seconds = 0;
  std::int64_t temporary_bytes = 0;
};

/// Calls that look alike share their runs. The op draws nothing. Operands that it writes, or that
/// are no inputs of the program, hold ones, or the class 0.
class OpProfiler {
 public:
  /// `resident_bytes` is as for a MemoryMeter. measure() leaves an op as it is if its tensors take
  /// more than `most_bytes`. A careful prober never trusts a kernel's first run, and its times do
  /// not follow the processor's changes of speed.
  OpProfiler(const Program& program, std::span<const at::Tensor> inputs,
             std::int64_t resident_bytes, std::int64_t most_bytes, bool is_careful = false);

  OpProfile profile(const Op& op);
  /// Scaled to the whole op.
  OpProfile profile(const OpSample& sample);
  /// Gives the op new results and its measurements, and returns the first result. It writes at
  /// most its first operand. On a device a large op's time stays an estimate, since it may yet be
  /// fused into one that fits where it does not.
  TensorRef complete(Program& program, Op& op);
  /// For an op that has its results.
  void measure(Op& op);

 private:
  struct Known {
    Op call;
    OpProfile profile;
    unsigned asked = 0;
  };

  OpProfile run(const Op& op, bool needs_warming);

  c10::Device device_;
  std::int64_t resident_bytes_;
  std::int64_t most_bytes_;
  bool is_careful_;
  ClockCalibration calibration_;
  std::unordered_map<ValueId, c10::Storage> inputs_;
  std::unordered_multimap<std::string, Known> known_;
};

}  // namespace refleet::detail
