// Matches the entries of `exclude_from_weight_decay` to parameters. An entry may mean a parameter's
// path in the model, such as "blocks.0.ln.bias", or the name that Paddle would give it, which is
// made from its layer's class: "layer_norm_0.b_0".
#pragma once

#include <refleet/detail/optimizer_adapter.h>

#include <string>
#include <vector>

namespace refleet::detail {

/// By parameter: whether the entry excludes it. `parameters` must be in the model's order.
std::vector<bool> excluded_by(const std::string& entry, const std::vector<NamedTensor>& parameters);

}  // namespace refleet::detail
