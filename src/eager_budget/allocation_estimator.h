// Estimates how much an op is about to allocate. Only the CPU's allocator announces each block, so
// on other devices the eager budget must evict before the op starts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <span>
#include <unordered_map>

namespace refleet::detail {

class AllocationEstimator {
 public:
  struct Call {
    Call(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

    /// A proxy for the op's seconds, which only waiting for the device would show.
    [[nodiscard]] double cost(std::int64_t growth) const;

    c10::OperatorHandle op;
    std::size_t signature = 0;
    std::int64_t operand_bytes = 0;
  };

  [[nodiscard]] bool knows(const Call& call) const { return by_call_.contains(call.signature); }
  /// What the same call took before, or else as the op's worst ratio of growth to operand size.
  [[nodiscard]] std::int64_t estimate(const Call& call) const;
  void note(const Call& call, std::int64_t growth);

 private:
  std::unordered_map<std::size_t, std::int64_t> by_call_;
  std::unordered_map<c10::OperatorHandle, double> ratios_;
};

/// The size of an ATen op's results by its Meta kernel, or 0 if it has none that can tell. That
/// kernel may be Python's, so hold no lock that a thread with the GIL may want.
std::int64_t result_bytes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

}  // namespace refleet::detail
