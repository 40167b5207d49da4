// What the code under a capture says about its own ops: regions, exclusions and names.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "program/program.h"

namespace refleet::detail {

class Marks {
 public:
  explicit Marks(Program& program) : program_(program) {}

  /// Those of the capture that this thread runs, or null.
  static Marks* current();

  /// Makes them current for its lifetime. A capture runs forward and backward on one thread.
  class Current {
   public:
    explicit Current(Marks& marks);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();
  };

  /// A region inside another belongs to the outer one.
  void enter_region() { region_ = region_depth_++ == 0 ? next_region_++ : region_; }
  void leave_region() { region_ = --region_depth_ == 0 ? kNone : region_; }
  void enter_exclusion() { ++exclusion_depth_; }
  void leave_exclusion() { --exclusion_depth_; }
  /// Notes that a scope or a module of this whole name has just ended.
  void reach(std::string name);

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
