// What passes need to read and to rewrite a program.
#pragma once

#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "ir/program.h"

namespace refleet::detail {

using NewArgument = std::variant<TensorRef, std::vector<TensorRef>, c10::IValue>;

/// The operator with a name such as "aten::add.Tensor", if there is one.
std::optional<c10::OperatorHandle> find_operator(std::string_view name);

/// A call of `name`, with the source of `like`. Missing arguments take their defaults. The op has
/// no results or cost yet.
Op make_op(const Program& program, const Op& like, std::string_view name,
           const std::vector<NewArgument>& arguments);

/// Gives the op one more result, in a new value of just that size.
TensorRef add_result(Program& program, Op& op, const TensorMeta& meta, c10::Device device);

/// Makes `existing` the op's only result. The caller removes the op that made it until now.
void take_over(Op& op, const TensorRef& existing);

/// The tensor or the literal at a position that holds no list of tensors.
NewArgument argument_of(const Op& op, int position);

/// Whatever uses a value v then uses replacements[v], unless that is kNone.
void replace_values(Program& program, std::span<const ValueId> replacements);

/// How each value is used. The vectors are indexed by value.
struct Uses {
  explicit Uses(const Program& program);

  /// The ops that read the value, in ascending order and each once.
  std::vector<std::vector<OpId>> readers;
  /// Whether the value outlasts the step, which returns it or leaves it in an input.
  std::vector<bool> lasts;
  std::vector<bool> is_overwritten;
};

/// Whether the op only computes its results: it draws no random numbers, and has no guard or
/// effect.
inline bool is_pure(const Op& op) {
  return op.is_call() && !op.has_side_effect && !op.guard && !op.rng() && !op.made.empty();
}

/// Whether the op's results can be used in place of equal ones: nothing writes them or takes them
/// out of the step.
bool makes_shareable_values(const Op& op, const Uses& uses);

/// Whether an op has made the value, and the tensor covers it.
bool is_whole_intermediate(const Program& program, const TensorRef& ref);

/// The op that has made the value, or null.
const Op* producer_of(const Program& program, ValueId value);

/// The kernel that a `refleet::fused` op runs, or null for any other op.
FusedKernel* fused_kernel_of(const Op& op);

TensorMeta contiguous_meta(c10::ScalarType dtype, c10::IntArrayRef sizes);

/// Equal but for the offset, and for the strides of dimensions of size 1.
bool same_layout(const TensorMeta& left, const TensorMeta& right);

inline bool is_contiguous(const TensorMeta& meta) {
  return same_layout(meta, contiguous_meta(meta.dtype, meta.sizes));
}

/// The op's schema must have an argument of this name.
inline const c10::IValue& argument_named(const Op& op, std::string_view name) {
  return op.call().arguments[op.call().handle.schema().argumentIndexWithName(name).value()];
}

}  // namespace refleet::detail
