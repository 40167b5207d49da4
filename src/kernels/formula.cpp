#include "kernels/formula.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cloned.h"
#include "kernels/mask_packing.h"

namespace refleet::detail {
namespace {

/// Every slot holds one block at a time, so that together they stay in the first cache.
constexpr std::int64_t kBlock = 256;
constexpr std::int64_t kFloat = sizeof(float);

struct alignas(64) Block {
  std::array<float, kBlock> numbers;
};

/// `out` may be an operand.
REFLEET_CLONED void compute(Term term, const float* a, const float* b, const float* c, float* out,
                            std::int64_t count) {
  const auto each = [&](const auto& element) __attribute__((always_inline)) {
#pragma omp simd
    for (std::int64_t index = 0; index < count; ++index) {
      out[index] = element(a[index], b[index], c[index]);
    }
  };
  switch (term) {
    case Term::kCopy:
      return each([](float x, float, float) { return x; });
    case Term::kNegate:
      return each([](float x, float, float) { return -x; });
    case Term::kRelu:
      return each([](float x, float, float) { return x < 0 ? 0 : x; });
    case Term::kAdd:
      return each([](float x, float y, float) { return x + y; });
    case Term::kSubtract:
      return each([](float x, float y, float) { return x - y; });
    case Term::kMultiply:
      return each([](float x, float y, float) { return x * y; });
    case Term::kDivide:
      return each([](float x, float y, float) { return x / y; });
    case Term::kGate:
      return each([](float x, float y, float) { return y <= 0 ? 0 : x; });
    case Term::kMultiplyAdd:
      return each([](float x, float y, float z) { return std::fma(x, y, z); });
  }
}

/// Rows of one operand. Strides are in elements.
struct Patch {
  const float* first;
  std::int64_t columns;
  std::int64_t rows;
  std::int64_t column_stride;
  std::int64_t row_stride;
};

REFLEET_CLONED void gather(Patch patch, float* out) {
  for (std::int64_t row = 0; row < patch.rows; ++row, out += patch.columns) {
    const float* source = patch.first + (row * patch.row_stride);
    if (patch.column_stride == 0) {
      std::fill_n(out, patch.columns, *source);
    } else if (patch.column_stride == 1) {
      std::copy_n(source, patch.columns, out);
    } else {
      for (std::int64_t column = 0; column < patch.columns; ++column) {
        out[column] = source[column * patch.column_stride];
      }
    }
  }
}

struct Formula {
  /// The result is dense and TensorIterator follows its order, so its rows adjoin.
  void operator()(char** data, const std::int64_t* strides, std::int64_t width,
                  std::int64_t height) const {
    thread_local std::vector<Block> scratch;
    scratch.resize(std::max(scratch.size(), slot_count()));
    Block* blocks = scratch.data();
    c10::SmallVector<const float*, 64> slots;
    for (std::size_t slot = 0; slot < slot_count(); ++slot) {
      slots.push_back(blocks[slot].numbers.data());
    }
    for (std::size_t index = 0; index < constants.size(); ++index) {
      blocks[inputs + masks.size() + index].numbers.fill(static_cast<float>(constants[index]));
    }
    const std::int64_t most_rows = std::max<std::int64_t>(kBlock / width, 1);
    for (std::int64_t row = 0; row < height; row += most_rows) {
      for (std::int64_t column = 0; column < width; column += kBlock) {
        Patch patch{.columns = std::min(kBlock, width - column),
                    .rows = std::min(most_rows, height - row)};
        for (std::size_t input = 0; input < inputs; ++input) {
          patch.column_stride = strides[1 + input] / kFloat;
          patch.row_stride = strides[2 + inputs + input] / kFloat;
          patch.first = reinterpret_cast<const float*>(data[1 + input]) + (row * patch.row_stride) +
                        (column * patch.column_stride);
          slots[input] = patch.first;
          if (patch.column_stride != 1 || (patch.rows > 1 && patch.row_stride != width)) {
            gather(patch, blocks[input].numbers.data());
            slots[input] = blocks[input].numbers.data();
          }
        }
        float* out = reinterpret_cast<float*>(data[0]) + (row * width) + column;
        run_block(slots.data(), blocks, out, patch.rows * patch.columns);
      }
    }
  }

  void run_block(const float* const* slots, Block* blocks, float* out, std::int64_t count) const {
    for (std::size_t index = 0; index < masks.size(); ++index) {
      unpack_floats(masks[index], mask_firsts[index] + (out - result),
                    std::span(blocks[inputs + index].numbers).first(count));
    }
    std::size_t slot = first_term();
    for (const std::int64_t* term = terms.begin(); term != terms.end(); term += kIntegersPerTerm) {
      float* target = term + kIntegersPerTerm == terms.end() ? out : blocks[slot++].numbers.data();
      compute(static_cast<Term>(term[0]), slots[term[1]], slots[term[2]], slots[term[3]], target,
              count);
    }
  }

  [[nodiscard]] std::size_t first_term() const { return inputs + masks.size() + constants.size(); }
  [[nodiscard]] std::size_t slot_count() const {
    return first_term() + (terms.size() / kIntegersPerTerm);
  }

  void check() const {
    TORCH_CHECK(!terms.empty() && terms.size() % kIntegersPerTerm == 0, "the terms are incomplete");
    for (std::size_t index = 0; index < terms.size(); ++index) {
      const std::size_t limit = index % kIntegersPerTerm == 0
                                    ? static_cast<std::size_t>(Term::kMultiplyAdd) + 1
                                    : first_term() + (index / kIntegersPerTerm);
      TORCH_CHECK(terms[index] >= 0 && std::cmp_less(terms[index], limit),
                  "a term is out of range");
    }
  }

  std::size_t inputs;
  std::vector<std::span<const float>> masks;
  c10::IntArrayRef mask_firsts;
  c10::ArrayRef<double> constants;
  c10::IntArrayRef terms;
  const float* result;
};

at::Tensor& fused_out(at::TensorList inputs, at::TensorList masks, c10::IntArrayRef mask_firsts,
                      c10::ArrayRef<double> constants, c10::IntArrayRef terms,
                      c10::IntArrayRef size, c10::IntArrayRef /*stride*/, at::Tensor& out) {
  TORCH_CHECK(out.is_non_overlapping_and_dense() && out.sizes() == size,
              "the result must be dense");
  TORCH_CHECK(masks.size() == mask_firsts.size(), "each mask needs its first element");
  Formula formula{.inputs = inputs.size(),
                  .mask_firsts = mask_firsts,
                  .constants = constants,
                  .terms = terms,
                  .result = out.mutable_data_ptr<float>()};
  for (std::size_t index = 0; const at::Tensor& mask : masks) {
    const std::int64_t first = mask_firsts[index++];
    TORCH_CHECK(mask.is_contiguous() && first >= 0 &&
                    packed_mask_numel(first + out.numel(), at::kFloat) <= mask.numel(),
                "a mask is too short");
    formula.masks.emplace_back(mask.const_data_ptr<float>(), mask.numel());
  }
  formula.check();
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).resize_outputs(false).add_output(out);
  for (const at::Tensor& input : inputs) {
    config.add_owned_const_input(input.sizes() == size ? input : input.expand(size));
  }
  config.build().for_each(at::TensorIteratorBase::loop2d_t(formula));
  return out;
}

at::Tensor fused(at::TensorList inputs, at::TensorList masks, c10::IntArrayRef mask_firsts,
                 c10::ArrayRef<double> constants, c10::IntArrayRef terms, c10::IntArrayRef size,
                 c10::IntArrayRef stride) {
  at::Tensor out = at::detail::empty_strided_cpu(size, stride, at::kFloat);
  return fused_out(inputs, masks, mask_firsts, constants, terms, size, stride, out);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def(
      "fused(Tensor[] inputs, Tensor[] masks, int[] mask_firsts, float[] constants, int[] terms, "
      "int[] size, int[] stride) -> Tensor",
      torch::dispatch(c10::kCPU, &fused));
  library.def(
      "fused.out(Tensor[] inputs, Tensor[] masks, int[] mask_firsts, float[] constants, int[] "
      "terms, int[] size, int[] stride, *, Tensor(a!) out) -> Tensor(a!)",
      torch::dispatch(c10::kCPU, &fused_out));
}

}  // namespace refleet::detail
