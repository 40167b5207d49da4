// Gives a program's large CPU allocations (blocks) fixed places in the arena, a range of memory
// that stays mapped between steps, so that a repeated step takes no page faults.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/arena.h"
#include "backend/memory_meter.h"
#include "plan/placement.h"

namespace refleet::detail {

/// Kernels allocate for themselves, so the blocks are recorded in one run and placed for the
/// next. A block that differs from the recorded one is allocated as usual.
class BlockLayout {
 public:
  BlockLayout() = default;
  BlockLayout(BlockLayout&&) noexcept = default;
  BlockLayout& operator=(BlockLayout&&) noexcept = default;
  /// Gives the arena's free pages back.
  ~BlockLayout();

  /// The pool for a run's meter. It uses the layout only if that needs little over `limit_bytes`.
  std::shared_ptr<BlockPool> begin_run(std::int64_t limit_bytes);
  /// After a run that has succeeded.
  void end_run();

 private:
  class Run;
  /// A layout for one set of `taken` ranges: what the user still holds, such as gradients.
  struct Case {
    std::vector<plan::Range> taken;
    std::vector<plan::Block> blocks;
    plan::Placement placement;
  };

  Case& case_for(std::vector<plan::Range> taken);

  /// The latest first.
  std::vector<Case> cases_;
  std::shared_ptr<Arena> arena_;
  std::shared_ptr<Run> run_;
};

}  // namespace refleet::detail
