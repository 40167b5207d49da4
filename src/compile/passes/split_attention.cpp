// Cuts causal attention on the CPU into blocks of positions, leaving out those above the diagonal.
#include <algorithm>
#include <string_view>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kCpuAttention = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::int64_t kSeqBlock = 128;
/// Past this, the kernel's own blocks skip most of the work.
constexpr std::int64_t kLongestSequence = 1024;
/// Tensors are batch x heads x positions x features.
constexpr int kSeqAxis = 2;

bool is_splittable(const Op& op) {
  if (!op.name().starts_with(kCpuAttention) || !is_pure(op) ||
      !argument_named(op, "is_causal").toBool() ||
      op.operands.size() != (op.name() == kCpuAttention ? 3 : 6)) {
    return false;
  }
  const std::int64_t length = op.operands[0].ref.meta.sizes[kSeqAxis];
  return length >= 2 * kSeqBlock && length <= kLongestSequence &&
         std::ranges::all_of(op.operands, [&](const Operand& operand) {
           const TensorMeta& meta = operand.ref.meta;
           return meta.dtype == at::kFloat && meta.sizes[kSeqAxis] == length;
         });
}

TensorRef slice(TensorRef ref, int axis, std::int64_t first, std::int64_t end) {
  TensorMeta& meta = ref.meta;
  meta.sizes[axis] = std::min(end, meta.sizes[axis]) - first;
  meta.offset += first * meta.strides[axis];
  return ref;
}

class AttentionSplitter {
 public:
  AttentionSplitter(Program& program, OpProfiler& profiler, const Op& op, std::vector<Op>& ops)
      : program_(program),
        profiler_(profiler),
        op_(op),
        ops_(ops),
        length_(op.operands[0].ref.meta.sizes[kSeqAxis]),
        parts_(op.results.size()) {}

  void forward() {
    Op& blocked = ops_.emplace_back(make_op(
        program_, op_, "refleet::causal_attention",
        {op_.operands[0].ref, op_.operands[1].ref, op_.operands[2].ref,
         argument_named(op_, "scale"), kSeqBlock, c10::IntArrayRef(op_.results[0].meta.strides),
         c10::IntArrayRef(op_.results[1].meta.strides)}));
    blocked.made = op_.made;
    blocked.results = op_.results;
    profiler_.measure(blocked);
  }

  /// Each block of keys takes the queries from its own start on, so the kernel's causal mask fits.
  void backward() {
    TensorRef queries;
    for (std::int64_t first = 0; first < length_; first += kSeqBlock) {
      const auto rest = [&](int operand) { return positions(operand, first, length_); };
      const auto block = [&](int operand) { return positions(operand, first, first + kSeqBlock); };
      const TensorRef part =
          append(op_.name(), {rest(0), rest(1), block(2), block(3), rest(4), rest(5), 0.0, true,
                              c10::IValue(), argument_named(op_, "scale")});
      for (const int result : {1, 2}) {
        parts_[result].push_back(ops_.back().results[result]);
      }
      if (first == 0) {
        queries = part;
      } else {
        queries.value =
            append("aten::add_.Tensor", {slice(queries, kSeqAxis, first, length_), part}).value;
      }
    }
    parts_[0] = {queries};
    for (const int result : {0, 1, 2}) {
      assemble(result);
    }
  }

 private:
  [[nodiscard]] TensorRef positions(int operand, std::int64_t first, std::int64_t end) const {
    return slice(op_.operands[operand].ref, kSeqAxis, first, end);
  }

  TensorRef append(std::string_view name, const std::vector<NewArgument>& arguments) {
    return profiler_.complete(program_, ops_.emplace_back(make_op(program_, op_, name, arguments)));
  }

  void assemble(int result) {
    const TensorMeta& whole = op_.results[result].meta;
    std::vector<std::int64_t> offsets(parts_[result].size());
    for (std::size_t block = 1; block < offsets.size(); ++block) {
      offsets[block] = offsets[block - 1] + (kSeqBlock * whole.strides[kSeqAxis]);
    }
    take_over(ops_.emplace_back(make_op(program_, op_, "refleet::assemble",
                                        {parts_[result], offsets, c10::IntArrayRef(whole.sizes),
                                         c10::IntArrayRef(whole.strides)})),
              op_.results[result]);
  }

  Program& program_;
  OpProfiler& profiler_;
  const Op& op_;
  std::vector<Op>& ops_;
  std::int64_t length_;
  /// For each result, the blocks so far.
  std::vector<std::vector<TensorRef>> parts_;
};

}  // namespace

void split_causal_attention(Program& program, OpProfiler& profiler) {
  replace_ops(program, [&](const Op& op, std::vector<Op>& ops) {
    if (!is_splittable(op)) {
      return false;
    }
    AttentionSplitter splitter(program, profiler, op, ops);
    if (op.name() == kCpuAttention) {
      splitter.forward();
    } else {
      splitter.backward();
    }
    return true;
  });
}

}  // namespace refleet::detail
