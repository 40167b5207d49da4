// Finds what a step does that a program could not repeat. Each check throws a Refusal for it.
#pragma once

#include <ATen/core/stack.h>

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "compile/capture/buffers.h"

namespace refleet::detail {

/// Nothing for the CPU.
std::optional<c10::Stream> current_stream_of(c10::Device device);

/// Refuses all but dense tensors. The two words start the message, as in "aten::mm takes".
void require_plain(const at::Tensor& tensor, std::string_view subject, std::string_view verb);
void require_no_borrowed_write(TracedOperands operands);

/// Call before an op runs. Backs up the operands that the op may write, and returns a checksum of
/// each operand of a custom op, whose schema may hide a write.
std::vector<std::size_t> back_up_operands(const OpInfo& info, TracedOperands operands);
/// Call after the op has run, with those checksums.
void require_declared_writes(const Op& op, TracedOperands operands,
                             std::span<const std::size_t> checksums);

/// A dry run leaves the step's inputs accessible. But its program runs later, and must read what
/// each op would have.
class HostWriteCheck {
 public:
  /// Call whenever an op reads the buffer.
  void note_read(const Buffer& buffer);
  void require_no_writes(const Program& program) const;

 private:
  struct State {
    /// Only of a small tensor.
    std::size_t checksum = 0;
    /// numpy() clears this.
    bool is_resizable = false;
    bool operator==(const State&) const = default;
  };

  static State state_of(const Buffer& buffer);

  std::unordered_map<const Buffer*, State> states_;
};

/// The checks that compare with how the step was called: a program runs with its caller's kernel
/// settings, and on its caller's stream alone.
class CaptureChecks {
 public:
  explicit CaptureChecks(c10::Device device);

  void require_replayable(const Op& op, const OpInfo& info,
                          std::span<const c10::IValue> arguments) const;
  /// Refuses an op whose backward would run on another stream than the caller's.
  void require_callers_stream(std::span<const c10::IValue> arguments) const;
  /// Pops the arguments of record_stream, which need not run since a capture waits for each op.
  /// Refuses the call if a program would need it all the same.
  void skip_record_stream(torch::jit::Stack& stack, Buffers& buffers) const;

 private:
  c10::Device device_;
  KernelSettings settings_;
  std::optional<c10::Stream> callers_stream_;
};

}  // namespace refleet::detail
