// What deferring needs from the eager budget.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string>

#include "backend/memory_meter.h"

namespace refleet::detail {

/// Each tile reads the weights again, so larger ones are faster. But they take memory from the
/// saved tensors.
inline constexpr std::int64_t kLimitPerTileByte = 2;

/// The step of a memory budget in which ops are deferred.
class DeferringStep {
 public:
  struct Memory {
    c10::Device device = c10::kCPU;
    std::int64_t limit = 0;
    /// The limit grows with the step, since the budget is a share of the plain step's peak.
    bool limit_grows = false;
    MemoryMeter* meter = nullptr;
  };

  virtual ~DeferringStep() = default;
  [[nodiscard]] virtual Memory memory() = 0;
  /// What would be free once everything had been evicted.
  [[nodiscard]] virtual std::int64_t spare_bytes() = 0;
  [[nodiscard]] virtual bool awaits_backward() = 0;
  /// The user's source line that is running, or "".
  [[nodiscard]] virtual std::string location() = 0;
  /// Makes room for `bytes`, and runs work of ours that the plain step would not do.
  virtual void run_unrecorded(std::int64_t bytes, c10::function_ref<void()> work) = 0;
  /// What the deferred tensors that are alive would take in the plain step.
  virtual void note_deferred_bytes(std::int64_t bytes) = 0;
  /// A sentence for the report.
  virtual void note_tiling(const std::string& sentence) = 0;
};

}  // namespace refleet::detail
