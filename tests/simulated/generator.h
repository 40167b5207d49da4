// Generators whose state is a seed and an offset, as CUDA's is. A launch moves the offset at once.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace refleet::simulated {

at::Generator new_generator();
const at::Generator& default_device_generator();

/// Moves the generator, or else the default one, and returns the seed for one kernel's numbers.
std::uint64_t draw_seed(const std::optional<at::Generator>& generator = std::nullopt);

}  // namespace refleet::simulated
