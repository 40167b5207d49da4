#include "compile/capture/marks.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <utility>

#include "base/scope_names.h"

namespace refleet::detail {

void Marks::end_scope(std::string name) {
  program_.scope_ends.push_back(
      {.name = std::move(name), .ops_before = static_cast<OpId>(program_.ops.size())});
}

void Marks::stamp(Op& op) {
  if (op.source.module.empty() && !scope_names().empty()) {
    op.source.module = scope_names().back();
  }
  if (!op.source.in_backward) {
    modules_.try_emplace(at::sequence_number::peek(), op.source.module);
  } else if (const auto node = torch::autograd::get_current_node();
             node && op.source.module.empty()) {
    const auto forward = modules_.upper_bound(node->sequence_nr());
    op.source.module = forward == modules_.end() ? "" : forward->second;
  }
  op.source.recompute_id = op.source.in_backward ? kNone : region_;
  op.source.excluded_from_recompute = exclusion_depth_ > 0;
}

}  // namespace refleet::detail
