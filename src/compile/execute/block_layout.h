// Gives a program's large CPU allocations (blocks) fixed places in an arena. Blocks that do not
// live at the same time share its pages, so a step faults in no more memory than its peak.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/memory_meter.h"
#include "plan/placement.h"

namespace refleet::detail {

/// Kernels allocate for themselves, so the blocks are recorded in one run and placed for the
/// next. A block that differs from the recorded one is allocated as usual.
class BlockLayout {
 public:
  /// The pool for a run's meter. It uses the layout only if that needs little over `limit_bytes`.
  std::shared_ptr<BlockPool> begin_run(std::int64_t limit_bytes);
  /// Call however the run ends. Returns the arena to the system, but for the blocks that live on.
  void end_run(bool has_succeeded);

 private:
  class Run;

  std::vector<plan::Block> blocks_;
  /// Empty until the blocks are placed.
  plan::Placement placement_;
  std::shared_ptr<Run> run_;
};

}  // namespace refleet::detail
