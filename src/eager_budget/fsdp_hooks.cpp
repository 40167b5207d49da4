#include "eager_budget/fsdp_hooks.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>

namespace refleet::detail {
namespace {

FsdpHooks::Hook fsdp_hook_named(std::string_view label) {
  using Hook = FsdpHooks::Hook;
  if (label.starts_with("FullyShardedDataParallel.")) {
    refuse_fsdp();
  }
  // Casting and moving a block's inputs and results is part of the model's own work.
  if (!label.starts_with("FSDP::") || label.starts_with("FSDP::cast_") ||
      label == "FSDP::root_pre_forward" || label == "FSDP::inputs_to_device") {
    return Hook::kNone;
  }
  label = label.substr(0, label.find(' '));
  if (label == "FSDP::pre_forward" || label == "FSDP::post_forward") {
    return label == "FSDP::pre_forward" ? Hook::kPreForward : Hook::kPostForward;
  }
  if (label == "FSDP::post_backward_reshard") {
    return Hook::kPostBackward;
  }
  return label == "FSDP::all_gather_copy_out" ? Hook::kCopyOut : Hook::kOther;
}

}  // namespace

FsdpHooks::Mark FsdpHooks::note(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  Mark mark;
  if (schema.name().starts_with("profiler::_record_function_enter")) {
    const std::string_view label = stack[stack.size() - schema.arguments().size()].toStringView();
    mark = {.hook = open_.emplace_back(fsdp_hook_named(label)), .begins = true};
  } else if (schema.name().starts_with("profiler::_record_function_exit") && !open_.empty()) {
    mark.hook = open_.back();
    open_.pop_back();
  }
  if (mark.hook != Hook::kNone) {
    depth_ += mark.begins ? 1 : -1;
  }
  if (mark.begins && (mark.hook == Hook::kPreForward || mark.hook == Hook::kPostForward)) {
    modules_ = mark.hook == Hook::kPreForward ? modules_ + 1 : std::max(modules_ - 1, 0);
  }
  return mark;
}

void refuse_fsdp() {
  throw std::invalid_argument(
      "compile and memory limits do not support FSDP, and memory budgets support only its second "
      "version, fully_shard. Shard the model with that, and use memory_budget(), attach() with a "
      "memory_budget, or recompute().");
}

}  // namespace refleet::detail
