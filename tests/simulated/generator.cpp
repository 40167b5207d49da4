#include "simulated/generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>
#include <random>

#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {.seed = seed}; }
  void set_offset(std::uint64_t offset) override { state_.offset = offset; }
  [[nodiscard]] std::uint64_t get_offset() const override { return state_.offset; }
  [[nodiscard]] std::uint64_t current_seed() const override { return state_.seed; }

  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    std::uint64_t seed;
    std::uint64_t offset;
  };

  [[nodiscard]] GeneratorImpl* clone_impl() const override {
    auto copy = std::make_unique<Generator>();
    copy->state_ = state_;
    return copy.release();
  }

  State state_{.seed = c10::default_rng_seed_val};
};

}  // namespace

at::Generator new_generator() {
  return at::make_generator<Generator>();
}

const at::Generator& default_device_generator() {
  static const auto& generator = *std::make_unique<at::Generator>(new_generator()).release();
  return generator;
}

std::uint64_t draw_seed(const std::optional<at::Generator>& generator) {
  at::Generator source =
      generator && generator->defined() ? *generator : default_device_generator();
  TORCH_CHECK(source.device() == kDevice, "Expected a 'sim' device type for generator but found '",
              source.device().type(), "'");
  const std::scoped_lock lock(source.mutex());
  const std::uint64_t seed = source.current_seed();
  const std::uint64_t offset = source.get_offset();
  source.set_offset(offset + 4);
  std::array<std::uint32_t, 1> mixed{};
  std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(mixed.begin(), mixed.end());
  return mixed[0];
}

}  // namespace refleet::simulated
