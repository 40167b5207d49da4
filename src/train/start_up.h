// What an optimizer's ranks do once, before they train.
#pragma once

#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <optional>
#include <string>
#include <vector>

#include "train/gradients/reducer.h"

namespace refleet::detail {

/// The model's parameters and buffers, and those of the optimizer's that the model lacks.
std::vector<NamedTensor> shared_tensors(const OptimizerAdapter& adapter,
                                        const std::vector<ParameterGroup>& groups);

/// One line for each thing that all ranks must have alike.
std::string describe_tensors(const std::vector<NamedTensor>& tensors);
std::string describe_set_up(DistributedStrategy strategy, std::optional<double> max_grad_norm,
                            const OptimizerAdapter& adapter,
                            const std::vector<ParameterGroup>& groups);

/// Gives every rank the tensors of rank 0, and returns the ops that did so, as a program's text.
std::string run_start_up(const std::vector<NamedTensor>& tensors, const Reducer& reducer);

}  // namespace refleet::detail
