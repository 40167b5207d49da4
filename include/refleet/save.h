#pragma once

#include <ATen/core/ivalue.h>
#include <refleet/detail/models.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <map>
#include <string>

namespace refleet {

/// Numbers, text, tensors, and lists, tuples and dicts of those. Each rank has its own.
using Extra = std::map<std::string, c10::IValue>;

/// Writes all that a run needs to go on bit for bit into the folder, in place of the state there. A
/// failure or a kill leaves the old state whole. Every rank must call it.
void save(const std::filesystem::path& folder, const detail::Models& model,
          const torch::optim::Optimizer& optimizer, const Extra& extra = {});

/// Restores that, and returns this rank's `extra`. Every rank must call it. Throws
/// std::invalid_argument, with nothing changed, for a state that is damaged or does not fit.
Extra load(const std::filesystem::path& folder, const detail::Models& model,
           torch::optim::Optimizer& optimizer);
/// Only the weights and buffers, those of rank 0, on any number of ranks.
void load(const std::filesystem::path& folder, const detail::Models& model);

}  // namespace refleet
