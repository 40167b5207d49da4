// Chooses the order of a program's ops, and which of them run again, to fit a budget.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/graph.h"
#include "program/program.h"
#include "program/schedule.h"

namespace refleet::detail {

struct PlannedProgram {
  Schedule schedule;
  /// The planner's view, from which a like program's search can start.
  plan::Graph graph;
  plan::Plan plan;
  double plain_seconds = 0;
  /// By input: whether the plan has room for making its gradient.
  std::vector<bool> room_for_gradient;

  /// What the peak consists of. The op is kNone if the peak is the step's end.
  OpId peak_op = kNone;
  std::vector<ValueId> values_at_peak;
  std::int64_t gradient_bytes_at_peak = 0;
  std::int64_t temporary_bytes_at_peak = 0;

  /// Predicted, as a share of the plain step's time.
  [[nodiscard]] double overhead() const {
    return plan.schedule.size() == graph.nodes.size() ? 0 : (plan.cost / plain_seconds) - 1;
  }
  /// False if a gradient that existed when it was planned is gone.
  [[nodiscard]] bool suits(std::span<const at::Tensor> inputs) const;
};

/// With no `budget`, finds the smallest peak that at most doubles the time. A plan over the budget
/// means that none fits. `earlier` are other plans of the same step, the latest first.
PlannedProgram plan_program(const Program& program, std::span<const at::Tensor> inputs,
                            std::optional<std::int64_t> budget,
                            std::span<const PlannedProgram* const> earlier);

}  // namespace refleet::detail
