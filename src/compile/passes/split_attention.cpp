#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kForward = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::int64_t kBlock = 128;
/// Past this, the kernel's own blocks skip most of the work.
constexpr std::int64_t kLongestSequence = 1024;
constexpr int kPositions = 2;

bool is_splittable(const Op& op) {
  if (!op.name().starts_with(kForward) || !is_pure(op) ||
      !argument_named(op, "is_causal").toBool() ||
      op.operands.size() != (op.name() == kForward ? 3 : 6)) {
    return false;
  }
  const std::int64_t length = op.operands[0].ref.meta.sizes[kPositions];
  return length >= 2 * kBlock && length <= kLongestSequence &&
         std::ranges::all_of(op.operands, [&](const Operand& operand) {
           const TensorMeta& meta = operand.ref.meta;
           return meta.dtype == at::kFloat && meta.sizes[kPositions] == length;
         });
}

TensorRef slice(TensorRef ref, int axis, std::int64_t first, std::int64_t end) {
  TensorMeta& meta = ref.meta;
  meta.sizes[axis] = std::min(end, meta.sizes[axis]) - first;
  meta.offset += first * meta.strides[axis];
  return ref;
}

class Splitter {
 public:
  Splitter(Program& program, OpProfiler& profiler, const Op& op, std::vector<Op>& ops)
      : program_(program),
        profiler_(profiler),
        op_(op),
        ops_(ops),
        length_(op.operands[0].ref.meta.sizes[kPositions]),
        parts_(op.results.size()) {}

  /// Each block of queries meets the keys up to its own.
  void forward() {
    const std::int64_t width = (length_ + kBlock - 1) / kBlock * kBlock;
    const TensorRef hidden =
        append("aten::full",
               {std::vector{kBlock, width}, -std::numeric_limits<double>::infinity(), at::kFloat});
    const TensorRef mask = append("aten::triu", {hidden, width - kBlock + 1});
    for (std::int64_t first = 0; first < length_; first += kBlock) {
      const std::int64_t end = std::min(first + kBlock, length_);
      const std::int64_t shift = width - kBlock - first;
      append(kForward, {positions(0, first, end), positions(1, 0, end), positions(2, 0, end), 0.0,
                        false, slice(slice(mask, 0, 0, end - first), 1, shift, shift + end),
                        argument_named(op_, "scale")});
      keep_parts(0);
    }
    assemble(0);
    assemble(1);
  }

  /// Each block of keys meets the queries from its own on, so the kernel's own mask suits it.
  void backward() {
    TensorRef queries;
    for (std::int64_t first = 0; first < length_; first += kBlock) {
      const auto rest = [&](int operand) { return positions(operand, first, length_); };
      const auto block = [&](int operand) { return positions(operand, first, first + kBlock); };
      const TensorRef part =
          append(op_.name(), {rest(0), rest(1), block(2), block(3), rest(4), rest(5), 0.0, true,
                              c10::IValue(), argument_named(op_, "scale")});
      keep_parts(1);
      if (first == 0) {
        queries = part;
      } else {
        queries.value =
            append("aten::add_.Tensor", {slice(queries, kPositions, first, length_), part}).value;
      }
    }
    parts_[0] = {queries};
    for (const int result : {0, 1, 2}) {
      assemble(result);
    }
  }

 private:
  [[nodiscard]] TensorRef positions(int operand, std::int64_t first, std::int64_t end) const {
    return slice(op_.operands[operand].ref, kPositions, first, end);
  }

  TensorRef append(std::string_view name, const std::vector<NewArgument>& arguments) {
    return profiler_.complete(program_, ops_.emplace_back(make_op(program_, op_, name, arguments)));
  }

  void keep_parts(std::size_t first_result) {
    for (std::size_t result = first_result; result < parts_.size(); ++result) {
      parts_[result].push_back(ops_.back().results[result]);
    }
  }

  void assemble(int result) {
    const TensorMeta& whole = op_.results[result].meta;
    std::vector<std::int64_t> offsets(parts_[result].size());
    for (std::size_t block = 1; block < offsets.size(); ++block) {
      offsets[block] = offsets[block - 1] + (kBlock * whole.strides[kPositions]);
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
  /// By result.
  std::vector<std::vector<TensorRef>> parts_;
};

}  // namespace

void split_causal_attention(Program& program, OpProfiler& profiler) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (!is_splittable(op)) {
      ops.push_back(op);
    } else if (op.name() == kForward) {
      Splitter(program, profiler, op, ops).forward();
    } else {
      Splitter(program, profiler, op, ops).backward();
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
