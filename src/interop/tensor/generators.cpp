#include "interop/tensor/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <utility>

namespace refleet::detail {
namespace {

/// Several times quicker than by way of a tensor, which a small recomputed region feels.
void assign_cpu_state(const at::Generator& target, const at::Generator& source) {
  auto& from = *source.get<at::CPUGeneratorImpl>();
  auto& to = *target.get<at::CPUGeneratorImpl>();
  to.set_engine(from.engine());
  to.set_next_float_normal_sample(from.next_float_normal_sample());
  to.set_next_double_normal_sample(from.next_double_normal_sample());
}

}  // namespace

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
  assign_cpu_state(target, source);
}

std::string state_bytes(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

BorrowedGenerator::BorrowedGenerator(at::Generator lender) : lender_(std::move(lender)) {
  const std::scoped_lock lock(lender_.mutex());
  own_ = lender_.clone();
  auto& impl = *lender_.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl.engine();
  substitute_ = engine.data();
  // Mixing each word one to one keeps all of the state's entropy, which a new seed would not.
  for (std::uint32_t& word : substitute_.state_) {
    word = (word + 1) * 0x9E3779B1U;
    word ^= word >> 15U;
  }
  engine.set_data(substitute_);
  impl.set_engine(engine);
  impl.set_next_float_normal_sample(std::nullopt);
  impl.set_next_double_normal_sample(std::nullopt);
}

// NOLINTNEXTLINE(bugprone-exception-escape): it only copies numbers
BorrowedGenerator::~BorrowedGenerator() {
  const std::scoped_lock lock(lender_.mutex());
  const at::mt19937_data_pod present = lender_.get<at::CPUGeneratorImpl>()->engine().data();
  if (present.left_ == substitute_.left_ && present.state_ == substitute_.state_) {
    assign_cpu_state(lender_, own_);
  }
}

}  // namespace refleet::detail
