// What the code under a capture says about its own ops: regions, exclusions and names.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ir/program.h"
#include "recompute/checkpoint_listener.h"

namespace refleet::detail {

/// It is this thread's listener for its lifetime. A capture runs forward and backward on one
/// thread.
class Marks final : public CheckpointListener {
 public:
  explicit Marks(Program& program) : program_(program) { current() = this; }
  Marks(const Marks&) = delete;
  Marks& operator=(const Marks&) = delete;
  ~Marks() override { current() = nullptr; }

  /// A region inside another belongs to the outer one.
  void enter_region() override { region_ = region_depth_++ == 0 ? next_region_++ : region_; }
  void leave_region() override { region_ = --region_depth_ == 0 ? kNone : region_; }
  void enter_exclusion() override { ++exclusion_depth_; }
  void leave_exclusion() override { --exclusion_depth_; }
  void end_scope(std::string name) override;

  /// An op with no module yet gets its scope's name, or in backward that of its forward op.
  void stamp(Op& op);

 private:
  Program& program_;
  int region_ = kNone;
  int next_region_ = 0;
  int region_depth_ = 0;
  int exclusion_depth_ = 0;
  /// By the sequence number that autograd was to give next.
  std::map<std::uint64_t, std::string> modules_;
};

}  // namespace refleet::detail
