// Notices and undoes what a step's code changes about its inputs without any op, as by assigning to
// `.data`, `.grad` or `.requires_grad`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "interop/tensor/storages.h"

namespace refleet::detail {

class InputStates {
 public:
  InputStates() = default;
  InputStates(const InputStates&) = delete;
  InputStates& operator=(const InputStates&) = delete;
  /// Puts back each input's storage, metadata, version, gradient and requires_grad.
  ~InputStates();

  /// A rebased input is our own tensor, so the step may call requires_grad_() on it.
  void add(const at::Tensor& tensor, bool is_rebased);
  /// Refuses a change that a program would not repeat.
  void check() const;
  [[nodiscard]] bool version_moved(std::size_t input) const;
  /// Whether the tensor shares memory with an input's `.grad`.
  [[nodiscard]] bool is_gradient(const at::Tensor& tensor) const;

 private:
  struct State {
    [[nodiscard]] bool was_rebound() const;
    [[nodiscard]] bool gained_history() const;

    at::Tensor tensor;
    /// Another tensor on the same storage.
    at::Tensor data;
    at::Tensor gradient;
    std::int64_t version = 0;
    bool is_leaf = false;
    bool requires_grad = false;
    bool is_rebased = false;
  };

  std::vector<State> states_;
  std::unordered_set<const c10::StorageImpl*> gradient_storages_;
};

}  // namespace refleet::detail
