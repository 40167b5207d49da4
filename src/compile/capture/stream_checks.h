// A program runs on its caller's stream alone, and the step that it is captured from need not.
#pragma once

#include <ATen/core/stack.h>

#include <optional>
#include <span>

#include "compile/capture/buffers.h"

namespace refleet::detail {

class StreamChecks {
 public:
  explicit StreamChecks(c10::Device device);

  /// Throws a Refusal for an op whose backward would run on another stream than the caller's.
  void before_op(std::span<const c10::IValue> arguments) const;
  /// Takes the place of a call of record_stream, which is needless as a capture waits for each op.
  /// Throws a Refusal if a program would need it all the same.
  void absorb_record_stream(torch::jit::Stack& stack, Buffers& buffers) const;

 private:
  c10::Device device_;
  std::optional<c10::Stream> callers_;
};

/// Only the executor waits for such a copy, so no pass may run it by itself.
bool copies_to_host_in_background(const Op& op);

}  // namespace refleet::detail
