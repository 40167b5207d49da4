// Puts a program's large host blocks in the arena, so that a steady step takes no page faults.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/arena.h"
#include "backend/memory_meter.h"
#include "plan/placement.h"

namespace refleet::detail {

/// Kernels allocate for themselves, so it learns the blocks from one run and places them for the
/// next. A block that does not come as foreseen is allocated as usual.
class BlockLayout {
 public:
  BlockLayout() = default;
  BlockLayout(BlockLayout&&) noexcept = default;
  BlockLayout& operator=(BlockLayout&&) noexcept = default;
  /// Gives the arena's free pages back.
  ~BlockLayout();

  /// For one run's meter. The layout is used only if it needs little more than `limit_bytes`.
  std::shared_ptr<BlockPool> begin_run(std::int64_t limit_bytes);
  /// After a run that has succeeded.
  void end_run();

 private:
  class Run;
  /// What the user still holds of earlier runs, such as gradients, changes the run and its room.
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
