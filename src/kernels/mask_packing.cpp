#include "kernels/mask_packing.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <numeric>
#include <span>

namespace refleet::detail {
namespace {

// A block is kLanes words of the elements' width. Bit r of word l stands for the block's element
// r * kLanes + l, so both loops are vertical and the compiler vectorises them for any target. After
// the last block comes one word with the non-zero value's bits.
constexpr std::int64_t kLanes = 32;
constexpr std::int64_t kBlocksPerTask = 64;

template <typename Word>
constexpr std::int64_t kBlockElements = kLanes * 8 * sizeof(Word);

template <typename Word>
Word pack_block(std::span<const Word> elements, Word* words) {
  std::array<Word, kLanes> bits{};
  std::array<Word, kLanes> seen{};
  for (std::int64_t row = 0; row * kLanes < std::ssize(elements); ++row) {
    const auto bit = static_cast<Word>(Word{1} << row);
    const std::int64_t width = std::min(kLanes, std::ssize(elements) - (row * kLanes));
    for (std::int64_t lane = 0; lane < width; ++lane) {
      const Word element = elements[(row * kLanes) + lane];
      bits[lane] |= element != 0 ? bit : 0;
      seen[lane] |= element;
    }
  }
  std::ranges::copy(bits, words);
  return std::reduce(seen.begin(), seen.end(), Word{0}, std::bit_or<Word>());
}

template <typename Word>
void unpack_block(const Word* words, Word value, std::span<Word> elements) {
  std::array<Word, kLanes> bits{};
  std::copy_n(words, kLanes, bits.begin());
  for (std::int64_t row = 0; row * kLanes < std::ssize(elements); ++row) {
    const auto bit = static_cast<Word>(Word{1} << row);
    const std::int64_t width = std::min(kLanes, std::ssize(elements) - (row * kLanes));
    for (std::int64_t lane = 0; lane < width; ++lane) {
      elements[(row * kLanes) + lane] = (bits[lane] & bit) != 0 ? value : 0;
    }
  }
}

template <typename Word>
std::span<Word> block_of(std::span<Word> elements, std::int64_t block) {
  const std::span<Word> rest = elements.subspan(block * kBlockElements<Word>);
  return rest.first(std::min(kBlockElements<Word>, std::ssize(rest)));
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

at::Tensor pack_mask(const at::Tensor& mask) {
  TORCH_CHECK(mask.is_non_overlapping_and_dense(), "only a dense mask can be packed");
  const at::Tensor packed = at::detail::empty_cpu(
      {packed_mask_numel(mask.numel(), mask.scalar_type())}, mask.scalar_type());
  with_word_type(mask.scalar_type(), [&]<typename Word>(Word /*zero*/) {
    const std::span elements(static_cast<const Word*>(mask.const_data_ptr()), mask.numel());
    auto* words = static_cast<Word*>(packed.mutable_data_ptr());
    std::atomic<Word> value = 0;
    at::parallel_for(0, packed.numel() / kLanes, kBlocksPerTask, [&](auto first, auto end) {
      Word seen = 0;
      for (std::int64_t block = first; block < end; ++block) {
        seen |= pack_block(block_of(elements, block), words + (block * kLanes));
      }
      value |= seen;
    });
    words[packed.numel() - 1] = value;
  });
  return packed;
}

at::Tensor unpack_mask(const at::Tensor& packed, std::int64_t numel) {
  TORCH_CHECK(packed.is_contiguous() && numel >= 0 &&
                  packed.numel() == packed_mask_numel(numel, packed.scalar_type()),
              "this is not a packed mask of ", numel, " elements");
  const at::Tensor mask = at::detail::empty_cpu({numel}, packed.scalar_type());
  with_word_type(packed.scalar_type(), [&]<typename Word>(Word /*zero*/) {
    const std::span elements(static_cast<Word*>(mask.mutable_data_ptr()), numel);
    const auto* words = static_cast<const Word*>(packed.const_data_ptr());
    const Word value = words[packed.numel() - 1];
    at::parallel_for(0, packed.numel() / kLanes, kBlocksPerTask, [&](auto first, auto end) {
      for (std::int64_t block = first; block < end; ++block) {
        unpack_block(words + (block * kLanes), value, block_of(elements, block));
      }
    });
  });
  return mask;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def("pack_mask(Tensor mask) -> Tensor", torch::dispatch(c10::kCPU, &pack_mask));
  library.def("unpack_mask(Tensor packed, int numel) -> Tensor",
              torch::dispatch(c10::kCPU, &unpack_mask));
}

c10::OperatorHandle pack_mask_op() {
  return c10::Dispatcher::singleton().findSchemaOrThrow("refleet::pack_mask", "");
}

c10::OperatorHandle unpack_mask_op() {
  return c10::Dispatcher::singleton().findSchemaOrThrow("refleet::unpack_mask", "");
}

std::int64_t packed_mask_numel(std::int64_t numel, c10::ScalarType dtype) {
  const auto block = kLanes * 8 * static_cast<std::int64_t>(c10::elementSize(dtype));
  return ((numel + block - 1) / block * kLanes) + 1;
}

}  // namespace refleet::detail
