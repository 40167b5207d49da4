#include "interop/tensor/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <mutex>

namespace refleet::detail {

at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

void assign_state(at::Generator target, const at::Generator& source) {
  const std::scoped_lock lock(target.mutex());
  if (!target.device().is_cpu()) {
    // Setting a CUDA generator itself makes cuDNN's recurrent layers draw a new seed from it.
    // Setting another that shares its state does not.
    (target.device().is_cuda() ? target.graphsafe_get_state() : target)
        .set_state(source.get_state());
    return;
  }
  // Several times quicker than by way of a tensor, which a small recomputed region feels.
  auto& from = *source.get<at::CPUGeneratorImpl>();
  auto& to = *target.get<at::CPUGeneratorImpl>();
  to.set_engine(from.engine());
  to.set_next_float_normal_sample(from.next_float_normal_sample());
  to.set_next_double_normal_sample(from.next_double_normal_sample());
}

std::string state_bytes(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace refleet::detail
