// Keeps a capture's memory low. The tensors that autograd saves are evicted, and backward gets
// placeholders (zeros, as a rule) for them. That gives the right ops and shapes. If a placeholder
// affects a guard, the capture is repeated with the real tensor.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/capture/op_runner.h"
#include "interop/autograd/saved_tensors.h"

namespace refleet::detail {

class Placeholders {
 public:
  /// `keep_real` holds the ids of buffers that must not be evicted.
  Placeholders(const Program& program, Buffers& buffers, const OpRunner& runner,
               const std::set<int>& keep_real)
      : program_(program), buffers_(buffers), runner_(runner), keep_real_(keep_real) {}

  /// The saved-tensor hook. The unpackers that it returns may outlive this object.
  [[nodiscard]] Packer packer() const;

  /// Call with each op that joins the program.
  void note_recorded(const Op& op, TracedOperands operands);
  /// Whether the value is not the real one: it comes from a placeholder, or from shape inference.
  [[nodiscard]] bool is_tainted(ValueId value) const;
  /// Whether an error in backward may be due only to a placeholder.
  [[nodiscard]] bool may_have_caused_error() const { return handed_out_ && !saw_modified_save_; }
  /// The ids of the buffers whose placeholders reached a guard.
  [[nodiscard]] std::set<int> behind_guards() const;

 private:
  class SavedTensor;

  const Program& program_;
  Buffers& buffers_;
  const OpRunner& runner_;
  const std::set<int>& keep_real_;
  /// By op: the buffers whose placeholders it read, and whether its results are tainted.
  std::vector<std::vector<int>> read_by_;
  std::vector<bool> tainted_;
  bool handed_out_ = false;
  bool saw_modified_save_ = false;
  /// Owns nothing. Saved tensors hold weak pointers to it, which expire when the capture ends.
  std::shared_ptr<Placeholders> self_{this, [](Placeholders* /*self*/) {}};
};

}  // namespace refleet::detail
