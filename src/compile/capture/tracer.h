// Turns the ops that a step runs into a program, and leaves no trace of them when it is destroyed.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/errors.h>

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/capture/buffers.h"
#include "compile/capture/dry_run.h"
#include "compile/capture/input_states.h"
#include "compile/capture/leaves.h"
#include "compile/capture/marks.h"
#include "compile/capture/placeholders.h"
#include "compile/capture/plain_memory.h"
#include "compile/capture/rng_states.h"
#include "compile/capture/shape_inference.h"
#include "compile/capture/stream_checks.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/dispatch/op_info.h"
#include "ir/program.h"

namespace refleet::detail {

class Tracer final : public OpObserver {
 public:
  Tracer(Program& program, const StepFunction& function, MemoryMeter& meter,
         const std::set<int>& keep_real, const Program* earlier, std::int64_t large_bytes);

  void add_input(const at::Tensor& tensor, bool is_rebased);
  void add_generator(const at::Generator& generator) { rng_states_.watch(generator); }

  void observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
               torch::jit::Stack& stack) override;
  void before_backward(const at::Tensor& loss);
  /// Takes the step's last references to its tensors, and completes the program.
  void finish(std::vector<at::Tensor> outputs);

  [[nodiscard]] const Placeholders& placeholders() const { return placeholders_; }
  [[nodiscard]] bool has_sketched() const { return shape_inference_.has_sketched(); }
  [[nodiscard]] std::int64_t plain_peak_bytes() const { return plain_memory_.peak(); }
  /// The first refusal, which the step's code may have caught or disguised.
  [[nodiscard]] const std::optional<CaptureError>& refusal() const { return refusal_; }

 private:
  /// An operand while its op runs.
  struct Met {
    at::Tensor tensor;
    Buffer* buffer = nullptr;
    bool written = false;
  };

  template <typename Action>
  void noting_refusal(const Action& action);
  const OpInfo& traits_of(const c10::OperatorHandle& handle);
  Buffer& meet(const at::Tensor& tensor);
  std::vector<Met> read_operands(Op& op, const OpInfo& traits,
                                 std::span<const c10::IValue> arguments);
  void record(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
              torch::jit::Stack& stack);
  void run_view(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                torch::jit::Stack& stack);
  static std::vector<std::size_t> protect(const std::vector<Met>& operands, const OpInfo& traits);
  static void require_declared_writes(const Op& op, const std::vector<Met>& operands,
                                      const std::vector<std::size_t>& checksums);
  static void warm_up(const Op& op, const std::vector<Met>& operands,
                      const at::Generator& generator, c10::DispatchKeySet keys);
  void run(Op& op, const std::vector<Met>& operands, c10::Device device, c10::DispatchKeySet keys,
           torch::jit::Stack& stack);
  void run_measured(Op& op, const std::vector<Met>& operands, c10::Device device,
                    c10::DispatchKeySet keys, torch::jit::Stack& stack);
  [[nodiscard]] bool reads_stand_ins(const std::vector<Met>& operands) const;
  void record_writes(Op& op, const std::vector<Met>& operands);
  void record_results(Op& op, const OpInfo& traits, std::span<const c10::IValue> results);
  void record_gradient(const at::Tensor& leaf, const at::Tensor& gradient);
  void append(Op op, const std::vector<Met>& operands);
  int input_index(const at::Tensor& leaf);
  [[nodiscard]] std::int64_t counted_bytes(ValueId value) const;

  Program& program_;
  const StepFunction& function_;
  MemoryMeter& meter_;
  KernelSettings settings_;
  InputStates input_states_;
  Buffers buffers_;
  RngStates rng_states_;
  DryRun dry_run_;
  ShapeInference shape_inference_;
  Placeholders placeholders_;
  Leaves leaves_;
  Marks marks_{program_};
  PlainMemory plain_memory_;
  StreamChecks streams_{program_.device};
  std::unordered_map<c10::OperatorHandle, OpInfo> traits_;
  std::vector<const Buffer*> input_buffers_;
  std::unordered_map<const c10::TensorImpl*, int> input_indices_;
  std::unordered_set<int> has_gradient_;
  bool in_backward_ = false;
  std::optional<CaptureError> refusal_;
};

}  // namespace refleet::detail
