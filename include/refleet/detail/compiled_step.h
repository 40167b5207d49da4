// The implementation of compile(), shared by C++ and Python. Not a public interface.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/options.h>
#include <refleet/report.h>

#include <cstddef>
#include <memory>
#include <string>

namespace refleet::detail {

/// Captures, plans and runs programs. Calls from several threads run one at a time.
class CompiledStep {
 public:
  explicit CompiledStep(const CompileOptions& options);
  CompiledStep(const CompiledStep&) = delete;
  CompiledStep& operator=(const CompiledStep&) = delete;
  ~CompiledStep();

  /// Runs one step. `weight` is the micro-batch's weight, if the step has an optimizer.
  Returned run(const StepCall& call, StepFunction& function, double weight);
  void prepare(const StepCall& call, StepFunction& function);
  void reset();

  /// Call after a CaptureError. Warns and switches to eager mode, or returns false to rethrow.
  bool fall_back(const std::string& cause, const FrontEnd& front_end);
  [[nodiscard]] bool has_fallen_back() const;
  /// Replaces run() after a fallback.
  Returned run_eagerly(const std::vector<at::Tensor>& arguments, StepFunction& function,
                       double weight);

  /// Both throw std::runtime_error while there is no program.
  [[nodiscard]] Report report() const;
  [[nodiscard]] std::string program() const;

 private:
  class Core;
  std::unique_ptr<Core> core_;
};

}  // namespace refleet::detail
