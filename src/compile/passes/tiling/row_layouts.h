// Tiling cuts a value in storage order, which needs the classes of a softmax to be innermost. With
// `cross_entropy(logits.transpose(1, 2), ...)` they are not: ATen makes tensors of [batch, classes,
// length]. So tiles are chosen as if such values had their classes last. The tiles themselves keep
// ATen's layout.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "ir/editing.h"
#include "ir/program.h"

namespace refleet::detail {

class RowLayouts {
 public:
  /// Considers the values of more than `large_bytes`.
  RowLayouts(const Program& program, const Uses& uses, std::int64_t large_bytes);

  /// The tensor, with the strides and offset that it would have if the classes were last.
  [[nodiscard]] TensorMeta of(const TensorRef& ref) const;

 private:
  /// A storage as [outer, classes, inner].
  struct Classes {
    [[nodiscard]] std::optional<TensorMeta> moved_last(const TensorMeta& view) const;

    std::int64_t outer;
    std::int64_t count;
    std::int64_t inner;
  };
  class Finder;

  std::unordered_map<ValueId, Classes> classes_;
};

}  // namespace refleet::detail
