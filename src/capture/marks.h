// What the code under a capture says about its own ops: regions, exclusions and names.
#pragma once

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
  void enter_scope(const std::string& name);
  void leave_scope();
  /// Notes that a scope or a module of this whole name has just ended.
  void reach(std::string name);

  void stamp(Op& op) const;

 private:
  Program& program_;
  int region_ = kNone;
  int next_region_ = 0;
  int region_depth_ = 0;
  int exclusion_depth_ = 0;
  std::vector<std::string> scopes_;
};

}  // namespace refleet::detail
