// Runs a fused expression on the CPU without a compiler. It takes a small block of elements at a
// time, and runs one vectorised loop over that block for each node.
#include <ATen/TensorIterator.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/multiversion.h"
#include "backend/ops/mask_packing.h"

namespace refleet::detail {
namespace {

/// Every node holds one block at a time, so that together they stay in the L1 cache.
constexpr std::int64_t kInterpreterBlock = 256;

struct alignas(64) NodeBlock {
  std::array<float, kInterpreterBlock> numbers;
};

/// `out` may be an operand.
REFLEET_MULTIVERSION void compute_node(ScalarOp op, const float* a, const float* b, const float* c,
                                       float* out, std::int64_t count) {
  const auto each = [&](const auto& element) __attribute__((always_inline)) {
#pragma omp simd
    for (std::int64_t index = 0; index < count; ++index) {
      out[index] = element(a[index], b[index], c[index]);
    }
  };
  switch (op) {
    case ScalarOp::kNegate:
      return each([](float x, float, float) { return -x; });
    case ScalarOp::kRelu:
      return each([](float x, float, float) { return x < 0 ? 0 : x; });
    case ScalarOp::kAdd:
      return each([](float x, float y, float) { return x + y; });
    case ScalarOp::kSubtract:
      return each([](float x, float y, float) { return x - y; });
    case ScalarOp::kMultiply:
      return each([](float x, float y, float) { return x * y; });
    case ScalarOp::kDivide:
      return each([](float x, float y, float) { return x / y; });
    case ScalarOp::kGate:
      return each([](float x, float y, float) { return y <= 0 ? 0 : x; });
    case ScalarOp::kMultiplyAdd:
      return each([](float x, float y, float z) { return std::fma(x, y, z); });
    default:
      return each([](float x, float, float) { return x; });
  }
}

/// The nearest bfloat16's bits, in the upper half. Unlike torch's conversion, it has no branch.
[[gnu::always_inline]] inline std::uint32_t bfloat16_bits(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return x != x ? 0x7FC00000 : (bits + 0x7FFF + ((bits >> 16U) & 1U)) & 0xFFFF0000;
}

REFLEET_MULTIVERSION void round_to(c10::ScalarType dtype, float* numbers, std::int64_t count) {
  if (dtype == c10::kHalf) {
    std::transform(numbers, numbers + count, numbers, [](float x) { return c10::Half(x); });
    return;
  }
#pragma omp simd
  for (std::int64_t index = 0; index < count; ++index) {
    numbers[index] = std::bit_cast<float>(bfloat16_bits(numbers[index]));
  }
}

/// Stores numbers that are already rounded to the 16-bit `dtype`.
REFLEET_MULTIVERSION void narrow(c10::ScalarType dtype, const float* numbers, char* out,
                                 std::int64_t count) {
  if (dtype == c10::kHalf) {
    std::copy_n(numbers, count, reinterpret_cast<c10::Half*>(out));
    return;
  }
#pragma omp simd
  for (std::int64_t index = 0; index < count; ++index) {
    reinterpret_cast<std::uint16_t*>(out)[index] =
        std::bit_cast<std::uint32_t>(numbers[index]) >> 16U;
  }
}

/// Rows of one input. Strides are in bytes.
struct Patch {
  const char* first;
  std::int64_t columns;
  std::int64_t rows;
  std::int64_t column_stride;
  std::int64_t row_stride;
};

template <typename Element>
[[gnu::always_inline]] inline void gather_as(Patch patch, float* out) {
  const auto stride = patch.column_stride / static_cast<std::int64_t>(sizeof(Element));
  for (std::int64_t row = 0; row < patch.rows; ++row, out += patch.columns) {
    const auto* source = reinterpret_cast<const Element*>(patch.first + (row * patch.row_stride));
    if (stride == 0) {
      std::fill_n(out, patch.columns, static_cast<float>(*source));
    } else if (stride == 1) {
#pragma omp simd
      for (std::int64_t column = 0; column < patch.columns; ++column) {
        out[column] = source[column];
      }
    } else {
      for (std::int64_t column = 0; column < patch.columns; ++column) {
        out[column] = source[column * stride];
      }
    }
  }
}

REFLEET_MULTIVERSION void gather(c10::ScalarType dtype, Patch patch, float* out) {
  switch (dtype) {
    case c10::kFloat:
      return gather_as<float>(patch, out);
    case c10::kBFloat16:
      return gather_as<c10::BFloat16>(patch, out);
    case c10::kHalf:
      return gather_as<c10::Half>(patch, out);
    default:
      return gather_as<std::uint8_t>(patch, out);
  }
}

/// The loop for TensorIterator. Its operands are the result, then each input that is not a mask.
struct InterpreterLoop {
  /// The result is dense and TensorIterator follows its order, so its rows adjoin.
  void operator()(char** data, const std::int64_t* strides, std::int64_t width,
                  std::int64_t height) const {
    thread_local std::vector<NodeBlock> scratch;
    scratch.resize(std::max(scratch.size(), expr.nodes.size()));
    NodeBlock* blocks = scratch.data();
    c10::SmallVector<const float*, 64> values;
    for (const FusedExpr::Node& node : expr.nodes) {
      std::array<float, kInterpreterBlock>& numbers = blocks[values.size()].numbers;
      values.push_back(numbers.data());
      if (node.op == ScalarOp::kConstant) {
        numbers.fill(expr.constants[node.index]);
      }
    }
    const std::size_t operands = 1 + loading_nodes.size();
    const std::int64_t most_rows = std::max<std::int64_t>(kInterpreterBlock / width, 1);
    for (std::int64_t row = 0; row < height; row += most_rows) {
      for (std::int64_t column = 0; column < width; column += kInterpreterBlock) {
        Patch patch{.columns = std::min(kInterpreterBlock, width - column),
                    .rows = std::min(most_rows, height - row)};
        for (std::size_t operand = 1; const int id : loading_nodes) {
          patch.column_stride = strides[operand];
          patch.row_stride = strides[operands + operand];
          patch.first = data[operand++] + (row * patch.row_stride) + (column * patch.column_stride);
          values[id] = load(expr.nodes[id].dtype, patch, width, blocks[id]);
        }
        run_block(values.data(), blocks, data[0] + (((row * width) + column) * result_bytes),
                  patch.rows * patch.columns);
      }
    }
  }

  static const float* load(c10::ScalarType dtype, Patch patch, std::int64_t width,
                           NodeBlock& block) {
    if (dtype == c10::kFloat && patch.column_stride == sizeof(float) &&
        (patch.rows == 1 || patch.row_stride == width * patch.column_stride)) {
      return reinterpret_cast<const float*>(patch.first);
    }
    gather(dtype, patch, block.numbers.data());
    return block.numbers.data();
  }

  void run_block(const float* const* values, NodeBlock* blocks, char* out,
                 std::int64_t count) const {
    const int last = expr.results[0].node;
    const c10::ScalarType result_dtype = expr.results[0].meta.dtype;
    for (int id = 0; const auto& [op, dtype, operands, index] : expr.nodes) {
      float* target = id == last && result_dtype == c10::kFloat ? reinterpret_cast<float*>(out)
                                                                : blocks[id].numbers.data();
      ++id;
      if (op == ScalarOp::kMask) {
        unpack_floats(
            {inputs[index].const_data_ptr<float>(), inputs[index].nbytes() / sizeof(float)},
            expr.loads[index].mask_first + ((out - result) / result_bytes),
            std::span(target, count));
      } else if (!operands.empty()) {
        compute_node(op, values[operands[0]], values[operands[operands.size() / 2]],
                     values[operands.back()], target, count);
        if (dtype != c10::kFloat) {
          round_to(dtype, target, count);
        }
      }
    }
    if (result_dtype != c10::kFloat) {
      narrow(result_dtype, values[last], out, count);
    }
  }

  const FusedExpr& expr;
  std::span<const at::Tensor> inputs;
  const char* result;
  std::int64_t result_bytes;
  c10::SmallVector<int, 8> loading_nodes;
};

class InterpretedKernel final : public FusedKernel {
 public:
  using FusedKernel::FusedKernel;

  void run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> results) override {
    const at::Tensor out =
        make_tensor(results[0].storage(), {.dtype = results[0].scalar_type(),
                                           .sizes = expr().sizes,
                                           .strides = c10::contiguous_strides(expr().sizes)});
    InterpreterLoop loop{.expr = expr(),
                         .inputs = inputs,
                         .result = static_cast<const char*>(out.const_data_ptr()),
                         .result_bytes = out.element_size()};
    at::TensorIteratorConfig config;
    config.set_check_mem_overlap(false).resize_outputs(false).check_all_same_dtype(false);
    config.add_output(out);
    for (int id = 0; id < std::ssize(expr().nodes); ++id) {
      if (const FusedExpr::Node& node = expr().nodes[id]; node.op == ScalarOp::kLoad) {
        loop.loading_nodes.push_back(id);
        config.add_const_input(inputs[node.index]);
      }
    }
    config.build().for_each(at::TensorIteratorBase::loop2d_t(loop));
  }
};

}  // namespace

c10::intrusive_ptr<FusedKernel> CpuBackend::make_kernel(FusedExpr expr,
                                                        c10::Device /*device*/) const {
  return c10::make_intrusive<InterpretedKernel>(std::move(expr), c10::kCPU);
}

}  // namespace refleet::detail
