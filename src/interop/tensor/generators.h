// Reads and sets the state of random number generators, under their locks.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <string>

namespace refleet::detail {

at::Generator default_generator(c10::Device device);

/// An independent generator in the same state.
at::Generator copy_of(at::Generator generator);
void assign_state(at::Generator target, const at::Generator& source);
/// Equal for two generators exactly if they will draw alike.
std::string state_bytes(at::Generator generator);

}  // namespace refleet::detail
