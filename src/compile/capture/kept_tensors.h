// Tensors that the step's code has made in a capture and still holds at its end, such as a loss in
// a list. They become outputs of the program, and get their values when it has run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/capture/inference_rule.h"
#include "compile/capture/real_values.h"

namespace refleet::detail {

/// A tensor that never gets its value has no memory, and any use of it is an error that says so.
class KeptTensors {
 public:
  KeptTensors() = default;
  /// Takes the memory of those that `is_dummy`.
  KeptTensors(const Program& program, const Buffers& buffers,
              c10::function_ref<bool(const Buffer&)> is_dummy);

  /// Appends an output for each tensor.
  void add_outputs(Program& program) const;
  /// Whether these outputs hold each tensor.
  [[nodiscard]] bool are_among(std::span<const TensorRef> outputs) const;
  /// Call before a run, which would else hold a second copy of each.
  void free_memory() const;
  /// Moves the memory of a run's outputs into the tensors. The outputs then share their storages.
  void fill(std::span<const TensorRef> refs, std::span<at::Tensor> outputs);
  /// For a step that will not run. Computes the tensors that depend on no trainable weight, since
  /// a cache that we cannot see may hold them for good. Never throws.
  void fill_caches(const Program& program, const Evaluator& evaluate, const InferenceRule& rule);

 private:
  struct Kept {
    ValueId value = kNone;
    WeakStorage storage;
  };

  std::vector<Kept> tensors_;
  std::vector<Source> sources_;
};

}  // namespace refleet::detail
