// The device's own kernels. Every other op runs the CPU's.
#pragma once

#include <torch/library.h>

namespace refleet::simulated {

void register_tensor_kernels(torch::Library& library);
void register_dropout_kernel(torch::Library& library);
void register_product_kernels(torch::Library& library);
void register_attention_kernels(torch::Library& library);

}  // namespace refleet::simulated
