#include "runtime/generators.h"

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
  const at::Tensor state = source.get_state();
  const std::scoped_lock lock(target.mutex());
  target.set_state(state);
}

std::string state_bytes(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace refleet::detail
