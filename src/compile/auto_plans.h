// The plans of one program under the budget "auto". Free memory differs from step to step: with
// gradients in place, once an optimizer has its state, or while another job runs. Earlier plans are
// kept, so that going back and forth costs no planning.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "compile/schedule/plan_program.h"

namespace refleet::detail {

class AutoPlans {
 public:
  struct Entry {
    std::shared_ptr<const PlannedProgram> planned;
    /// What was free when it was planned.
    std::int64_t free_bytes = 0;
    /// Whether its budget was below the plain step's peak.
    bool is_tight = false;

    /// Whether so much more is free now that a new plan is worth making.
    [[nodiscard]] bool is_outgrown(std::int64_t free_now) const {
      return is_tight && free_now > free_bytes + (free_bytes / 4);
    }
  };

  /// Of the plans that suit the inputs and fit, the one that was given the most memory; or null.
  [[nodiscard]] const Entry* best(std::span<const at::Tensor> inputs,
                                  std::int64_t free_bytes) const {
    const Entry* found = nullptr;
    for (const Entry& entry : entries_) {
      if (entry.planned->plan.peak <= percent_of(free_bytes, kMostPercentOfFreeMemory) &&
          entry.planned->suits(inputs) &&
          (found == nullptr || entry.free_bytes > found->free_bytes)) {
        found = &entry;
      }
    }
    return found;
  }

  void add(Entry entry) {
    if (entries_.size() == kCapacity) {
      entries_.erase(entries_.begin());
    }
    entries_.push_back(std::move(entry));
  }

 private:
  /// A plan is made for 90% of the free memory, and stays in use up to this much.
  static constexpr double kMostPercentOfFreeMemory = 95;
  static constexpr std::size_t kCapacity = 4;

  std::vector<Entry> entries_;
};

}  // namespace refleet::detail
