// Works out where each captured op comes from: its line of code, module and checkpointed region.
#pragma once

#include <ATen/SequenceNumber.h>
#include <refleet/detail/front_end.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "base/scope_names.h"
#include "ir/program.h"
#include "recompute/checkpoint_listener.h"

namespace refleet::detail {

/// While it lives it is this thread's CheckpointListener. A capture runs on one thread only.
class SourceTracker final : public CheckpointListener {
 public:
  explicit SourceTracker(Program& program) : program_(program) { current() = this; }
  SourceTracker(const SourceTracker&) = delete;
  SourceTracker& operator=(const SourceTracker&) = delete;
  ~SourceTracker() override { current() = nullptr; }

  /// A region inside another belongs to the outer one.
  void enter_region() override { region_ = region_depth_++ == 0 ? next_region_++ : region_; }
  void leave_region() override { region_ = --region_depth_ == 0 ? kNone : region_; }
  void enter_exclusion() override { ++exclusion_depth_; }
  void leave_exclusion() override { --exclusion_depth_; }
  void end_scope(std::string name) override {
    program_.scope_ends.push_back(
        {.name = std::move(name), .ops_before = static_cast<OpId>(program_.ops.size())});
  }

  /// The source of the op that is running. If the front end knows no module, the op gets the name
  /// of its NameScope, or in backward the module of its forward op.
  /// Asking the front end is slow, so the op takes both from `earlier` unless that is null.
  OpSource source_of_op(const FrontEnd& front_end, bool in_backward, const Op* earlier) {
    OpSource source{
        .location = earlier != nullptr ? earlier->source.location : front_end.location(),
        .module = earlier != nullptr ? earlier->source.module : front_end.module(),
        .in_backward = in_backward,
        .recompute_id = in_backward ? kNone : region_,
        .excluded_from_recompute = exclusion_depth_ > 0};
    const auto node = torch::autograd::get_current_node();
    if (node && source.location.empty()) {
      source.location = node->name();
    }
    if (source.module.empty() && !scope_names().empty()) {
      source.module = scope_names().back();
    }
    if (!in_backward) {
      modules_.try_emplace(at::sequence_number::peek(), source.module);
    } else if (node && source.module.empty()) {
      const auto forward = modules_.upper_bound(node->sequence_nr());
      source.module = forward == modules_.end() ? "" : forward->second;
    }
    return source;
  }

 private:
  Program& program_;
  int region_ = kNone;
  int next_region_ = 0;
  int region_depth_ = 0;
  int exclusion_depth_ = 0;
  /// The modules of forward ops, by the sequence number that autograd was to give out next.
  std::map<std::uint64_t, std::string> modules_;
};

}  // namespace refleet::detail
