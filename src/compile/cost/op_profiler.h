// Runs a single op on dummy operands, to learn its results' shapes, its time and its temporary
// memory. Passes need these for the ops that they make, which no capture has run.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "compile/cost/measurements.h"
#include "compile/cost/op_sample.h"
#include "ir/program.h"

namespace refleet::detail {

struct OpProfile {
  struct Result {
    /// Zero for an undefined tensor.
    std::int64_t bytes = 0;
    TensorMeta meta;
    c10::Device device = c10::kCPU;
  };

  std::vector<Result> results;
  double seconds = 0;
  std::int64_t temporary_bytes = 0;
};

/// Whether the op has no effects, and dummy operands are safe for it.
bool can_run_on_dummies(const Op& op);

/// Equal calls share their runs. The op must not be random. Inputs of the program that it only
/// reads are the real ones; other operands hold ones, or the class 0.
class OpProfiler {
 public:
  /// `resident_bytes` is as for a MemoryMeter. measure() leaves an op as it is if its tensors take
  /// more than `most_bytes`. A careful profiler never trusts a kernel's first run, and corrects its
  /// times for the processor's changes of speed.
  OpProfiler(const Program& program, std::span<const at::Tensor> inputs,
             std::int64_t resident_bytes, std::int64_t most_bytes, bool is_careful = false);

  /// A profiler that takes times from shapes, and runs an op only on a tiny sample, or else on the
  /// Meta device. Only an op that allows neither runs whole. Temporary memory is the sample's,
  /// scaled, and so misses what a kernel takes only at large sizes.
  static OpProfiler estimating(c10::Device device);

  /// Adds all that it measures to `measurements`, which must outlive it. If it `recalls`, it scales
  /// times from there, and runs an op only if its layout or its temporaries are in doubt.
  void share(Measurements& measurements, bool recalls);
  /// For the ops of a capture: notes the cost of one that has run. A profiler that recalls also
  /// replaces the cost as far as it knows it.
  void exchange_cost(Op& op);

  /// The op needs no results yet.
  OpProfile profile(const Op& op) { return look_up(op, inputs_); }
  /// Runs the sample, and scales the profile to the whole op.
  OpProfile profile(const OpSample& sample);
  /// Gives the op new results and its measurements, and returns the first result. The op may
  /// write only its first operand. On a device a large op's time stays an estimate, since it may
  /// yet be fused into one that fits where it does not.
  TensorRef complete(Program& program, Op& op);
  /// Sets the cost of an op that has its results already.
  void measure(Op& op);

 private:
  using InputStorages = std::unordered_map<ValueId, c10::Storage>;
  enum class Mode : std::uint8_t { kMeasures, kRecalls, kEstimates };
  struct Known {
    Op call;
    OpProfile profile;
    unsigned asked = 0;
  };

  OpProfile look_up(const Op& op, const InputStorages& inputs);
  OpProfile estimate(const Op& op);
  std::optional<OpProfile> recall(const Op& op);
  OpProfile run_and_note(const Op& op, const InputStorages& inputs, bool needs_warming);
  /// With the whole op's layouts and temporaries, and no time.
  OpProfile run_tiny(const Op& whole, const OpSample& sample);
  /// With `most_runs` 0 it takes no time, which would wait for the device.
  OpProfile run(const Op& op, const InputStorages& inputs, int fewest_runs, int most_runs);
  double calibrated(double seconds);

  c10::Device device_;
  std::int64_t resident_bytes_;
  std::int64_t most_bytes_;
  bool is_careful_;
  Mode mode_ = Mode::kMeasures;
  Measurements* measurements_ = nullptr;
  double reference_seconds_ = 0;
  std::chrono::steady_clock::time_point calibrated_at_;
  InputStorages inputs_;
  std::unordered_multimap<std::uint64_t, Known> known_;
};

}  // namespace refleet::detail
