// A program runs on its caller's stream alone, and the step that it is captured from need not.
#pragma once

#include <ATen/core/stack.h>

#include <optional>
#include <span>

#include "capture/buffers.h"
#include "runtime/used_streams.h"

namespace refleet::detail {

class StreamChecks {
 public:
  explicit StreamChecks(c10::Device device);
  StreamChecks(const StreamChecks&) = delete;
  StreamChecks& operator=(const StreamChecks&) = delete;
  ~StreamChecks();

  /// A capture frees saved tensors early, so its ops must keep their order across streams. Throws a
  /// Refusal for an op whose backward would run on another stream than the caller's.
  void before_op(std::span<const c10::IValue> arguments);
  /// Takes the place of a call of record_stream, which that order makes needless. Throws a Refusal
  /// if a program would need it all the same.
  void absorb_record_stream(torch::jit::Stack& stack, Buffers& buffers) const;

 private:
  c10::Device device_;
  std::optional<c10::Stream> callers_;
  UsedStreams streams_;
};

/// Only the executor waits for such a copy, so no pass may run it by itself.
bool copies_to_host_in_background(const Op& op);

}  // namespace refleet::detail
