// Follows FSDP2's hooks, which gather a block's weights for its forward, free them, and gather them
// again for its backward. A budget is given no model, but the hooks label themselves for the
// profiler.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <cstdint>
#include <vector>

namespace refleet::detail {

class FsdpHooks {
 public:
  enum class Hook : std::uint8_t {
    kNone,
    kPreForward,
    /// These two may free weights.
    kPostForward,
    kPostBackward,
    /// It gives the gathered weights their memory, with no op.
    kCopyOut,
    kOther,
  };

  /// The hook that a profiler's op begins or ends. Other labels give kNone.
  struct Mark {
    Hook hook = Hook::kNone;
    bool begins = false;
  };

  /// Call with each op that only informs the profiler. Throws for the first version of FSDP.
  Mark note(const c10::FunctionSchema& schema, const torch::jit::Stack& stack);
  /// Whether ops are FSDP2's own, which only move weights and gradients.
  [[nodiscard]] bool is_inside() const { return depth_ > 0; }
  /// Whether the forward of a sharded module is running.
  [[nodiscard]] bool is_in_module() const { return modules_ > 0; }
  void reset() { *this = {}; }

 private:
  std::vector<Hook> open_;
  int depth_ = 0;
  int modules_ = 0;
};

/// Throws the std::invalid_argument for a program, a memory limit or FSDP's first version.
[[noreturn]] void refuse_fsdp();

}  // namespace refleet::detail
