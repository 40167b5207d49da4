#include "backend/cpu/bulk_draws.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

// MT19937's parameters, from Matsumoto and Nishimura (1998).
constexpr int kWords = 624;
constexpr int kMiddle = 397;
constexpr int kMantissaBits = 53;

[[gnu::always_inline]] inline std::uint32_t twisted(std::uint32_t own, std::uint32_t next,
                                                    std::uint32_t middle) {
  const std::uint32_t joined = (own & 0x8000'0000U) | (next & 0x7fff'ffffU);
  return middle ^ (joined >> 1U) ^ ((0U - (joined & 1U)) & 0x9908'b0dfU);
}

REFLEET_MULTIVERSION void renew(std::uint32_t* words) {
  for (int index = 0; index < kWords - kMiddle; ++index) {
    words[index] = twisted(words[index], words[index + 1], words[index + kMiddle]);
  }
  for (int index = kWords - kMiddle; index < kWords - 1; ++index) {
    words[index] = twisted(words[index], words[index + 1], words[index + kMiddle - kWords]);
  }
  words[kWords - 1] = twisted(words[kWords - 1], words[0], words[kMiddle - 1]);
}

REFLEET_MULTIVERSION void temper(const std::uint32_t* words, std::span<std::uint32_t> numbers) {
#pragma omp simd
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    std::uint32_t number = words[index] ^ (words[index] >> 11U);
    number ^= (number << 7U) & 0x9d2c'5680U;
    number ^= (number << 15U) & 0xefc6'0000U;
    numbers[index] = number ^ (number >> 18U);
  }
}

/// Two numbers, the high one first, make the mantissa of a uniform double.
REFLEET_MULTIVERSION void compare(const std::uint32_t* numbers, std::int64_t threshold,
                                  std::span<std::uint32_t> outcomes) {
  constexpr std::uint32_t kHighBits = (1U << (kMantissaBits - 32U)) - 1;
  const auto high = static_cast<std::uint32_t>(threshold >> 32);
  const auto low = static_cast<std::uint32_t>(threshold);
#pragma omp simd
  for (std::size_t index = 0; index < outcomes.size(); ++index) {
    const std::uint32_t carry = numbers[(2 * index) + 1] < low ? 1 : 0;
    outcomes[index] = (numbers[2 * index] & kHighBits) < high + carry ? 1 : 0;
  }
}

}  // namespace

BulkDraws::BulkDraws(const std::optional<at::Generator>& generator, double probability)
    : generator_(*at::get_generator_or_default<at::CPUGeneratorImpl>(
          generator, at::detail::getDefaultCPUGenerator())),
      lock_(generator_.mutex_),
      engine_(generator_.engine().data()),
      threshold_(static_cast<std::int64_t>(std::ceil(std::ldexp(probability, kMantissaBits)))) {}

BulkDraws::~BulkDraws() {
  at::mt19937 engine;
  engine.set_data(engine_);
  generator_.set_engine(engine);
}

void BulkDraws::fill(std::span<std::uint32_t> outcomes) {
  std::array<std::uint32_t, 2 * kMaxAtOnce> numbers;
  for (auto rest = std::span(numbers).first(2 * outcomes.size()); !rest.empty();) {
    // ATen's count of the words left is one too high.
    if (engine_.left_ == 1) {
      renew(engine_.state_.data());
      engine_.left_ = kWords + 1;
      engine_.next_ = 0;
    }
    const int count = std::min(engine_.left_ - 1, static_cast<int>(rest.size()));
    temper(engine_.state_.data() + engine_.next_, rest.first(count));
    engine_.left_ -= count;
    engine_.next_ += count;
    rest = rest.subspan(count);
  }
  compare(numbers.data(), threshold_, outcomes);
}

bool BulkDraws::matches_aten() {
  static const bool answer = [] {
    constexpr double kProbability = 0.6;
    constexpr std::int64_t kCount = 64 * kMaxAtOnce;
    const at::Generator ours = at::detail::createCPUGenerator(1);
    const at::Generator theirs = ours.clone();
    const at::Tensor expected = at::detail::empty_cpu({kCount}, at::kFloat);
    expected.bernoulli_(kProbability, theirs);
    std::array<std::uint32_t, kMaxAtOnce> outcomes{};
    for (std::int64_t first = 0; first < kCount; first += kMaxAtOnce) {
      BulkDraws(ours, kProbability).fill(outcomes);
      if (!std::equal(outcomes.begin(), outcomes.end(), expected.const_data_ptr<float>() + first)) {
        return false;
      }
    }
    return ours.get<at::CPUGeneratorImpl>()->random() ==
           theirs.get<at::CPUGeneratorImpl>()->random();
  }();
  return answer;
}

}  // namespace refleet::detail
