// Saving a training run, and resuming it exactly.
#pragma once

#include <ATen/core/ivalue.h>
#include <refleet/detail/models.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <map>
#include <string>

namespace refleet {

/// Your own data to save: numbers, text, tensors, and lists, tuples and dicts of those. Each rank
/// has its own.
using Extra = std::map<std::string, c10::IValue>;

/// Saves all that a run needs to resume bit for bit, and replaces any state in the folder. A
/// failure or a kill leaves the old state intact. Every rank must call it.
void save(const std::filesystem::path& folder, const detail::Models& model,
          const torch::optim::Optimizer& optimizer, const Extra& extra = {});

/// Restores what save() wrote, and returns this rank's `extra`. Every rank must call it. If the
/// state is damaged or does not match, it throws std::invalid_argument and changes nothing.
Extra load(const std::filesystem::path& folder, const detail::Models& model,
           torch::optim::Optimizer& optimizer);
/// Loads only the weights and buffers that rank 0 saved. It works on any number of ranks.
void load(const std::filesystem::path& folder, const detail::Models& model);

}  // namespace refleet
