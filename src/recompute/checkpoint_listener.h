// Under `compile`, a checkpointed region does not recompute anything itself. It runs plainly and
// tells the capture which ops it covers, and the planner then decides what to run again.
#pragma once

#include <string>

namespace refleet::detail {

class CheckpointListener {
 public:
  /// The listener of the capture that this thread runs, or null.
  static CheckpointListener*& current();

  virtual ~CheckpointListener() = default;

  virtual void enter_region() = 0;
  virtual void leave_region() = 0;
  /// The ops between these two are not recomputed, even inside a region.
  virtual void enter_exclusion() = 0;
  virtual void leave_exclusion() = 0;
  /// A module or a NameScope with this whole name has just ended.
  virtual void end_scope(std::string name) = 0;
};

}  // namespace refleet::detail
