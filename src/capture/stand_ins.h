// Lets a capture drop the tensors that autograd saves, and gives backward zeros in their place.
// Backward's ops and shapes are all that we need from it, unless its values reach a guard.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <set>
#include <vector>

#include "capture/buffers.h"
#include "capture/rehearsal.h"
#include "capture/sketcher.h"
#include "program/program.h"
#include "runtime/saved_tensors.h"

namespace refleet::detail {

class StandIns {
 public:
  /// `keep_real` holds the ids of buffers that must not be dropped.
  StandIns(const Program& program, Buffers& buffers, const std::set<int>& keep_real,
           const Rehearsal& rehearsal, const Sketcher& sketcher);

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
  const Rehearsal& rehearsal_;
  const Sketcher& sketcher_;
  /// By op.
  std::vector<std::vector<int>> read_by_;
  std::vector<bool> tainted_;
  bool handed_out_ = false;
  bool found_real_fault_ = false;
  /// Owns nothing. Packs watch it to learn when the capture has ended.
  std::shared_ptr<StandIns> self_{this, [](StandIns* /*self*/) {}};
};

}  // namespace refleet::detail
