// Which ops are worth deferring. These rules decide time, memory and rounding.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <span>

#include "deferred/deferred_tensor.h"

namespace refleet::detail {

/// The sizes of a call of mm, addmm, bmm or baddbmm.
struct MatrixProduct {
  static std::optional<MatrixProduct> of(const c10::OperatorHandle& op,
                                         std::span<const c10::IValue> arguments);

  /// Whether the result is so large beside the limit that it should exist only in tiles.
  [[nodiscard]] bool needs_tiles(std::int64_t limit, bool limit_grows) const;

  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t inner = 0;
  std::int64_t bytes = 0;
  /// All rows are multiplied by the same matrix, as in a linear layer.
  bool shares_weight = false;
};

/// How many elements the call would make from far smaller operands, by a product, by broadcasting
/// or as its argument `size` says. 0 for any other call.
std::int64_t elements_expanded_to(const c10::OperatorHandle& op, const OpInfo& info,
                                  std::span<const c10::IValue> arguments);

/// The number of elements of the op's largest operand that is a large deferred value, or 0.
std::int64_t large_operand_elements(const DeferredOp& deferred);

/// Whether the op's result repeats some of its operand's elements, as a maximum does.
bool selects_elements(const Op& op);

/// Whether the op can wait for a later tile loop: it can be tiled, or it works on at most a number
/// for each row, as the arithmetic on a loss does.
bool can_wait(const DeferredOp& deferred, bool is_large);

}  // namespace refleet::detail
