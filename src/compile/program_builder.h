// Applies a compiled step's options: how much memory a capture may take, which passes run on the
// captured program, and the budget that its plan must fit.
#pragma once

#include <refleet/options.h>

#include <memory>
#include <span>

#include "compile/capture/capture.h"
#include "compile/program_training.h"
#include "compile/schedule/plan_program.h"

namespace refleet::detail {

/// The options with their two sizes set from the budget.
CaptureOptions capture_options(const CompileOptions& options);

/// Rewrites and schedules the captured program. `earlier` is as for plan_program(). Raises the
/// capture's peak to what the passes took. Throws BudgetError if no plan fits.
std::shared_ptr<const PlannedProgram> build_program(Capture& capture,
                                                    std::span<const at::Tensor> inputs,
                                                    const CompileOptions& options,
                                                    const ProgramTraining& training,
                                                    std::span<const PlannedProgram* const> earlier);

}  // namespace refleet::detail
