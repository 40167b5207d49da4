// Finds the tensors among a boxed op's arguments or results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace refleet::detail {

/// Calls `visit(tensor, position, element)` for each. Outside a list, `element` is -1.
template <typename Visit>
void for_each_tensor(std::span<const c10::IValue> items, const Visit& visit) {
  for (int position = 0; position < std::ssize(items); ++position) {
    if (items[position].isTensor()) {
      visit(items[position].toTensor(), position, -1);
    } else if (items[position].isList()) {
      const c10::ArrayRef<c10::IValue> elements = items[position].toListRef();
      for (int element = 0; element < std::ssize(elements); ++element) {
        if (elements[element].isTensor()) {
          visit(elements[element].toTensor(), position, element);
        }
      }
    }
  }
}

}  // namespace refleet::detail
