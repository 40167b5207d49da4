#include "backend/ops/mask_packing.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <functional>
#include <mutex>
#include <numeric>

#include "backend/backend.h"
#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

// A block is kLanes words of the elements' width. Bit r of word l stands for the block's element
// r * kLanes + l, so both loops are vertical and the compiler vectorises them for any target. After
// the last block comes one word with the non-zero value's bits.
constexpr std::int64_t kLanes = 32;
constexpr std::int64_t kElementsPerTask = 1 << 16;

template <typename Word>
constexpr std::int64_t kBlockElements = kLanes * 8 * sizeof(Word);

/// Returns the bitwise or of the elements, which for a mask is its non-zero value.
template <typename Word, typename IsSet>
[[gnu::always_inline]] inline Word pack_block(std::span<const Word> elements, Word* words,
                                              const IsSet& is_set) {
  std::array<Word, kLanes> bits{};
  std::array<Word, kLanes> seen{};
  const auto add_row = [&](std::int64_t row, std::int64_t width) {
    const auto bit = static_cast<Word>(Word{1} << row);
    const Word* first = elements.data() + (row * kLanes);
#pragma omp simd
    for (std::int64_t lane = 0; lane < width; ++lane) {
      bits[lane] |= bit & (Word{0} - static_cast<Word>(is_set(first[lane])));
      seen[lane] |= first[lane];
    }
  };
  const std::int64_t whole_rows = std::ssize(elements) / kLanes;
  for (std::int64_t row = 0; row < whole_rows; ++row) {
    add_row(row, kLanes);
  }
  if (const std::int64_t rest = std::ssize(elements) % kLanes; rest > 0) {
    add_row(whole_rows, rest);
  }
  std::ranges::copy(bits, words);
  return std::reduce(seen.begin(), seen.end(), Word{0}, std::bit_or<Word>());
}

template <typename Word>
Word pack_non_zero(std::span<const Word> elements, Word* words) {
  return pack_block(elements, words, [](Word element) { return element != 0; });
}

REFLEET_MULTIVERSION std::uint32_t pack_drawn(std::span<const std::uint32_t> elements,
                                              std::uint32_t* words) {
  return pack_block(elements, words, [](std::uint32_t element) { return element != 0; });
}

REFLEET_MULTIVERSION std::uint32_t pack_positive_block(std::span<const std::uint32_t> elements,
                                                       std::uint32_t* words) {
  return pack_block(elements, words,
                    [](std::uint32_t element) { return !(std::bit_cast<float>(element) <= 0); });
}

template <typename Word, typename Element>
[[gnu::always_inline]] inline void unpack(std::span<const Element> packed, std::int64_t first,
                                          std::span<Element> elements) {
  const auto value = std::bit_cast<Word>(packed.back());
  for (std::int64_t done = 0; done < std::ssize(elements);) {
    const std::int64_t place = first + done;
    const Element* words = &packed[(place / kBlockElements<Word> * kLanes) + (place % kLanes)];
    const auto bit = static_cast<Word>(Word{1} << (place % kBlockElements<Word> / kLanes));
    const auto expand = [&, out = &elements[done]](std::int64_t width) {
#pragma omp simd
      for (std::int64_t lane = 0; lane < width; ++lane) {
        const Word bits = (std::bit_cast<Word>(words[lane]) & bit) != 0 ? value : 0;
        out[lane] = std::bit_cast<Element>(bits);
      }
      done += width;
    };
    const std::int64_t width = std::min(kLanes - (place % kLanes), std::ssize(elements) - done);
    // With a constant width the loop is unrolled.
    if (width == kLanes) {
      expand(kLanes);
    } else {
      expand(width);
    }
  }
}

/// Calls `action` with a zero of the unsigned type that is as wide as `dtype`.
template <typename Action>
void with_word_type(c10::ScalarType dtype, const Action& action) {
  switch (c10::elementSize(dtype)) {
    case 2:
      return action(std::uint16_t{});
    case 4:
      return action(std::uint32_t{});
    case 8:
      return action(std::uint64_t{});
    default:
      TORCH_CHECK(false, "cannot pack a mask of type ", dtype);
  }
}

template <typename Word>
at::Tensor pack(const at::Tensor& mask, c10::ScalarType dtype,
                Word (*pack_one)(std::span<const Word>, Word*)) {
  TORCH_CHECK(mask.is_non_overlapping_and_dense() && mask.element_size() == sizeof(Word),
              "only a dense mask can be packed");
  const at::Tensor packed = at::detail::empty_cpu({packed_mask_numel(mask.numel(), dtype)}, dtype);
  const std::span elements(static_cast<const Word*>(mask.const_data_ptr()), mask.numel());
  auto* words = static_cast<Word*>(packed.mutable_data_ptr());
  std::atomic<Word> value = 0;
  const auto pack_blocks = [&](std::int64_t first, std::int64_t end) {
    Word seen = 0;
    for (std::int64_t block = first; block < end; ++block) {
      const auto rest = elements.subspan(block * kBlockElements<Word>);
      seen |= pack_one(rest.first(std::min(kBlockElements<Word>, std::ssize(rest))),
                       words + (block * kLanes));
    }
    value |= seen;
  };
  at::parallel_for(0, packed.numel() / kLanes, kElementsPerTask / kBlockElements<Word>,
                   pack_blocks);
  words[packed.numel() - 1] = value;
  return packed;
}

at::Tensor with_value(at::Tensor packed, float value) {
  packed.mutable_data_ptr<float>()[packed.numel() - 1] = value;
  return packed;
}

at::Tensor pack_mask(const at::Tensor& mask) {
  at::Tensor packed;
  with_word_type(mask.scalar_type(), [&]<typename Word>(Word /*zero*/) {
    packed = pack<Word>(mask, mask.scalar_type(), &pack_non_zero<Word>);
  });
  return packed;
}

at::Tensor pack_positive(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "the tensor must be float32");
  return with_value(pack<std::uint32_t>(tensor, at::kFloat, &pack_positive_block), 1);
}

// MT19937's parameters, from Matsumoto and Nishimura (1998).
constexpr int kMtWords = 624;
constexpr int kMtMiddle = 397;
constexpr int kMantissaBits = 53;

[[gnu::always_inline]] inline std::uint32_t twisted(std::uint32_t own, std::uint32_t next,
                                                    std::uint32_t middle) {
  const std::uint32_t joined = (own & 0x8000'0000U) | (next & 0x7fff'ffffU);
  return middle ^ (joined >> 1U) ^ ((0U - (joined & 1U)) & 0x9908'b0dfU);
}

REFLEET_MULTIVERSION void renew(std::uint32_t* words) {
  for (int index = 0; index < kMtWords - kMtMiddle; ++index) {
    words[index] = twisted(words[index], words[index + 1], words[index + kMtMiddle]);
  }
  for (int index = kMtWords - kMtMiddle; index < kMtWords - 1; ++index) {
    words[index] = twisted(words[index], words[index + 1], words[index + kMtMiddle - kMtWords]);
  }
  words[kMtWords - 1] = twisted(words[kMtWords - 1], words[0], words[kMtMiddle - 1]);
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
REFLEET_MULTIVERSION void compare_to_threshold(const std::uint32_t* numbers, std::int64_t threshold,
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

/// Draws the outcomes of ATen's serial Bernoulli kernel faster, by running the generator's Mersenne
/// twister on whole vectors. Locks the generator, and leaves it in the state that ATen would.
class BulkDraws {
 public:
  static constexpr std::size_t kMaxAtOnce = 1024;

  BulkDraws(const std::optional<at::Generator>& generator, double probability)
      : generator_(*at::get_generator_or_default<at::CPUGeneratorImpl>(
            generator, at::detail::getDefaultCPUGenerator())),
        lock_(generator_.mutex_),
        engine_(generator_.engine().data()),
        threshold_(static_cast<std::int64_t>(std::ceil(std::ldexp(probability, kMantissaBits)))) {}
  BulkDraws(const BulkDraws&) = delete;
  BulkDraws& operator=(const BulkDraws&) = delete;

  ~BulkDraws() {
    at::mt19937 engine;
    engine.set_data(engine_);
    generator_.set_engine(engine);
  }

  /// Fills at most kMaxAtOnce outcomes with ones and zeros.
  void fill(std::span<std::uint32_t> outcomes) {
    std::array<std::uint32_t, 2 * kMaxAtOnce> numbers;
    for (auto rest = std::span(numbers).first(2 * outcomes.size()); !rest.empty();) {
      // ATen's count of the words left is one too high.
      if (engine_.left_ == 1) {
        renew(engine_.state_.data());
        engine_.left_ = kMtWords + 1;
        engine_.next_ = 0;
      }
      const int count = std::min(engine_.left_ - 1, static_cast<int>(rest.size()));
      temper(engine_.state_.data() + engine_.next_, rest.first(count));
      engine_.left_ -= count;
      engine_.next_ += count;
      rest = rest.subspan(count);
    }
    compare_to_threshold(numbers.data(), threshold_, outcomes);
  }

 private:
  at::CPUGeneratorImpl& generator_;
  std::scoped_lock<std::mutex> lock_;
  at::mt19937_data_pod engine_;
  std::int64_t threshold_;
};

/// ATen draws the same bits for every dtype, and integers without a second buffer.
at::Tensor draw_mask(std::int64_t numel, double keep, double divisor,
                     const std::optional<at::Generator>& generator) {
  TORCH_CHECK(numel >= 0 && keep >= 0 && keep <= 1, "cannot keep a share of ", keep);
  const float value = 1 / static_cast<float>(divisor);
  if (!can_draw_in_bulk()) {
    const at::Tensor drawn = at::detail::empty_cpu({numel}, at::kInt);
    drawn.bernoulli_(keep, generator);
    return with_value(pack<std::uint32_t>(drawn, at::kFloat, &pack_drawn), value);
  }
  const at::Tensor packed =
      at::detail::empty_cpu({packed_mask_numel(numel, at::kFloat)}, at::kFloat);
  auto* words = static_cast<std::uint32_t*>(packed.mutable_data_ptr());
  BulkDraws draws(generator, keep);
  std::array<std::uint32_t, kBlockElements<std::uint32_t>> block{};
  static_assert(block.size() <= BulkDraws::kMaxAtOnce);
  for (; numel > 0; numel -= std::ssize(block), words += kLanes) {
    const auto outcomes = std::span(block).first(std::min(std::ssize(block), numel));
    draws.fill(outcomes);
    pack_drawn(outcomes, words);
  }
  return with_value(packed, value);
}

at::Tensor unpack_mask(const at::Tensor& packed, std::int64_t first, std::int64_t numel) {
  const auto capacity = static_cast<std::int64_t>(packed.nbytes() - packed.element_size()) * 8;
  TORCH_CHECK(packed.is_contiguous() && packed.numel() % kLanes == 1 && first >= 0 && numel >= 0 &&
                  first <= capacity - numel,
              "this packed mask has no ", numel, " elements from ", first, " on");
  const at::Tensor mask = at::detail::empty_cpu({numel}, packed.scalar_type());
  with_word_type(packed.scalar_type(), [&]<typename Word>(Word /*zero*/) {
    const std::span elements(static_cast<Word*>(mask.mutable_data_ptr()), numel);
    const std::span words(static_cast<const Word*>(packed.const_data_ptr()), packed.numel());
    at::parallel_for(0, numel, kElementsPerTask, [&](std::int64_t begin, std::int64_t end) {
      unpack<Word>(words, first + begin, elements.subspan(begin, end - begin));
    });
  });
  return mask;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def("pack_mask(Tensor mask) -> Tensor", torch::dispatch(c10::kCPU, &pack_mask));
  library.def("pack_positive(Tensor tensor) -> Tensor", torch::dispatch(c10::kCPU, &pack_positive));
  library.def(
      "draw_mask(int numel, float keep, float divisor, Generator? generator=None) -> Tensor",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &draw_mask));
  library.def("unpack_mask(Tensor packed, int first, int numel) -> Tensor",
              torch::dispatch(c10::kCPU, &unpack_mask));
}

bool can_draw_in_bulk() {
  static const bool answer = [] {
    constexpr double kProbability = 0.6;
    constexpr std::int64_t kCount = 64 * BulkDraws::kMaxAtOnce;
    const at::Generator ours = at::detail::createCPUGenerator(1);
    const at::Generator theirs = ours.clone();
    const at::Tensor expected = at::detail::empty_cpu({kCount}, at::kFloat);
    expected.bernoulli_(kProbability, theirs);
    std::array<std::uint32_t, BulkDraws::kMaxAtOnce> outcomes{};
    for (std::int64_t first = 0; first < kCount; first += BulkDraws::kMaxAtOnce) {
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

bool is_packable_mask(const TensorMeta& meta, c10::Device device, std::int64_t storage_bytes) {
  return supports(device, Feature::kHandWrittenOps) && c10::isFloatingType(meta.dtype) &&
         c10::elementSize(meta.dtype) > 1 && storage_bytes >= kMinPackedBytes &&
         meta.covers(storage_bytes);
}

std::int64_t packed_mask_numel(std::int64_t numel, c10::ScalarType dtype) {
  const auto block = kLanes * 8 * static_cast<std::int64_t>(c10::elementSize(dtype));
  return ((numel + block - 1) / block * kLanes) + 1;
}

// Clang refuses a multiversioned function that has already been called, as the header allows.
REFLEET_MULTIVERSION static void unpack_words(std::span<const float> packed, std::int64_t first,
                                              std::span<float> elements) {
  unpack<std::uint32_t>(packed, first, elements);
}

void unpack_floats(std::span<const float> packed, std::int64_t first, std::span<float> elements) {
  unpack_words(packed, first, elements);
}

}  // namespace refleet::detail
