// Ties a cached program to the tensors of one call.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "compile/capture/call_inputs.h"
#include "ir/program.h"

namespace refleet::detail {

/// The call's tensors, then the captured ones. Nothing if one of those, or an op, is gone or has
/// changed.
std::optional<std::vector<at::Tensor>> bind_inputs(const Program& program, const CallInputs& call);

/// Throws CaptureError if the program writes an argument that shares memory with another input. It
/// would treat the two as independent.
void require_separate_writes(const Program& program, const CallInputs& call,
                             const std::vector<at::Tensor>& inputs);

/// After a run: tells autograd about written tensors, and hands windows' gradients to their owners.
void update_originals(const Program& program, const CallInputs& call,
                      const std::vector<at::Tensor>& inputs);

}  // namespace refleet::detail
