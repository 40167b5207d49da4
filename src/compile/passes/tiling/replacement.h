// Writes the ops that replace one op before tiling. Their tensors may be too large to allocate, so
// none of them is run at its full size.
#pragma once

#include <string_view>
#include <vector>

#include "compile/cost/op_profiler.h"
#include "ir/editing.h"

namespace refleet::detail {

class Replacement {
 public:
  /// Appends to `ops`. The new ops' results are on the device of the replaced op's first one.
  Replacement(Program& program, const Op& replaced, std::vector<Op>& ops);

  [[nodiscard]] Op call(std::string_view name, const std::vector<NewArgument>& arguments) const {
    return make_op(program_, replaced_, name, arguments);
  }
  [[nodiscard]] c10::Device device() const { return device_; }

  /// Each appends an op with one result. The last learns the result's layout from a small sample.
  TensorRef append(const TensorMeta& result, Op op);
  TensorRef append(const TensorMeta& result, std::string_view name,
                   const std::vector<NewArgument>& arguments) {
    return append(result, call(name, arguments));
  }
  TensorRef append(OpProfiler& profiler, Op op);

  /// Appends an op that makes a tensor with this layout: of zeros, or else with no contents yet.
  TensorRef allocate(const TensorMeta& meta, bool has_zeros);
  /// Appends the in-place op `name(part, source)`, and returns the new version of the part's value.
  ValueId write(std::string_view name, const TensorRef& part, const TensorRef& source);

  /// Makes the latest op's value take the place of `existing`, which it must fill in the same way.
  void rename(const TensorRef& existing);
  /// The same for its result, which is first cast or copied to the dtype and strides of `existing`
  /// if needed. Returns the result before that.
  TensorRef finish(const TensorRef& existing);

 private:
  Program& program_;
  const Op& replaced_;
  std::vector<Op>& ops_;
  c10::Device device_;
};

}  // namespace refleet::detail
