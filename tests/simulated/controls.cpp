// What simulated_device.py calls through ctypes. Ops would show in a capture.
#include "simulated/allocator.h"
#include "simulated/counts.h"
#include "simulated/generator.h"
#include "simulated/memory.h"
#include "simulated/streams.h"

namespace refleet::simulated {

extern "C" {

void sim_read_counts(Counts* copy) {
  const auto lock = lock_device();
  *copy = counts;
}

void sim_set_counting(bool is_on) {
  set_counting(is_on);
}

std::int64_t sim_exchange_capacity(std::int64_t bytes) {
  return exchange_capacity(bytes);
}

void sim_read_generator(std::uint64_t* seed_and_offset) {
  at::Generator generator = default_device_generator();
  const std::scoped_lock lock(generator.mutex());
  seed_and_offset[0] = generator.current_seed();
  seed_and_offset[1] = generator.get_offset();
}

void sim_set_generator(std::uint64_t seed, std::uint64_t offset) {
  at::Generator generator = default_device_generator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
  generator.set_offset(offset);
}

}  // extern "C"

}  // namespace refleet::simulated
