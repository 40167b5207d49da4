// The core of compile(), shared by C++ and Python. Not a public interface.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/options.h>
#include <refleet/report.h>

#include <cstddef>
#include <memory>
#include <string>

namespace refleet::detail {

/// Threads may share one; their calls take turns.
class CompiledStep {
 public:
  explicit CompiledStep(const CompileOptions& options);
  CompiledStep(const CompiledStep&) = delete;
  CompiledStep& operator=(const CompiledStep&) = delete;
  ~CompiledStep();

  /// `weight` is the micro-batch's, for a step that has an optimizer.
  Returned run(const StepCall& call, StepFunction& function, double weight);
  void prepare(const StepCall& call, StepFunction& function);
  void reset();

  /// After a CaptureError from those. False if it must reach the user; else this has warned.
  bool fall_back(const std::string& cause, const FrontEnd& front_end);
  [[nodiscard]] bool has_fallen_back() const;
  /// In the place of run(), from then on.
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
