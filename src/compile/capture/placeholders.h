// Lets a capture drop the tensors that autograd saves, and gives backward zeros in their place.
// Backward's ops and shapes are all that we need from it, unless its values reach a guard.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <set>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/capture/dry_run.h"
#include "compile/capture/shape_inference.h"
#include "interop/autograd/saved_tensors.h"
#include "ir/program.h"

namespace refleet::detail {

class Placeholders {
 public:
  /// `keep_real` holds the ids of buffers that must not be dropped.
  Placeholders(const Program& program, Buffers& buffers, const std::set<int>& keep_real,
               const DryRun& dry_run, const ShapeInference& shape_inference);

  /// Its unpackers may outlive this object.
  [[nodiscard]] Packer packer() const;

  /// Notes which of the newest op's operands were stand-ins, by their buffers' ids.
  void note_op(std::vector<int> stand_in_buffers);
  /// Whether the value was computed from a stand-in or by a sketched op, and so holds nonsense.
  [[nodiscard]] bool is_tainted(ValueId value) const;
  /// Whether something may have gone wrong only because of a stand-in.
  [[nodiscard]] bool may_have_misled() const { return handed_out_ && !found_real_fault_; }
  /// The buffers whose stand-ins reached a guard.
  [[nodiscard]] std::set<int> behind_guards() const;

 private:
  class Pack;

  const Program& program_;
  Buffers& buffers_;
  const std::set<int>& keep_real_;
  const DryRun& dry_run_;
  const ShapeInference& shape_inference_;
  /// By op.
  std::vector<std::vector<int>> read_by_;
  std::vector<bool> tainted_;
  bool handed_out_ = false;
  bool found_real_fault_ = false;
  /// Owns nothing. Packs watch it to learn when the capture has ended.
  std::shared_ptr<Placeholders> self_{this, [](Placeholders* /*self*/) {}};
};

}  // namespace refleet::detail
