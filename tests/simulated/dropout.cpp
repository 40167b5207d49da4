// The CPU's native_dropout takes no generator, so it cannot draw from the device's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>

#include <array>

#include "simulated/generator.h"
#include "simulated/kernels.h"
#include "simulated/launch.h"

namespace refleet::simulated {
namespace {

std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double rate,
                                                  std::optional<bool> train) {
  const at::Tensor output = at::empty_like(input);
  const at::Tensor mask = at::empty_like(input, at::kBool);
  const double kept = train.value_or(true) ? 1 - rate : 1;
  const std::array tensors{input, output, mask};
  submit({.bytes = bytes_of(tensors)}, are_computed(tensors),
         [kept, seed = train.value_or(true) ? draw_seed() : 0, input = on_host(input),
          output = on_host(output), mask = on_host(mask)] {
           mask.bernoulli_(kept, at::detail::createCPUGenerator(seed));
           output.copy_(input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept));
         });
  return {output, mask};
}

}  // namespace

void register_dropout_kernel(torch::Library& library) {
  library.impl("native_dropout", &native_dropout);
}

}  // namespace refleet::simulated
