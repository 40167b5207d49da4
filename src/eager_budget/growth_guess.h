// How much an op is about to allocate, where the allocator does not announce it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <span>
#include <unordered_map>

namespace refleet::detail {

class GrowthGuess {
 public:
  struct Call {
    Call(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

    /// Stands for its time, which only waiting for the device would show.
    [[nodiscard]] double cost(std::int64_t growth) const;

    c10::OperatorHandle op;
    std::size_t likeness = 0;
    std::int64_t operand_bytes = 0;
  };

  [[nodiscard]] bool knows(const Call& call) const { return by_call_.contains(call.likeness); }
  /// As the same call did before; or in proportion to its operands, as the op did at its worst.
  [[nodiscard]] std::int64_t guess(const Call& call) const;
  void note(const Call& call, std::int64_t growth);

 private:
  std::unordered_map<std::size_t, std::int64_t> by_call_;
  std::unordered_map<c10::OperatorHandle, double> ratios_;
};

}  // namespace refleet::detail
