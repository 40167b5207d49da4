// Runs a compiled step that cannot be captured, under the eager budget.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/options.h>
#include <refleet/report.h>

#include <memory>
#include <string>
#include <vector>

namespace refleet::detail {

class BudgetCore;

class Fallback {
 public:
  /// Whether running eagerly here and now would do all that the options ask.
  static bool can_serve(const CompileOptions& options);

  Fallback(const CompileOptions& options, std::string cause);

  Returned run(const std::vector<at::Tensor>& arguments, StepFunction& function, double weight);
  [[nodiscard]] Report report() const;
  [[nodiscard]] const std::string& cause() const { return cause_; }

 private:
  std::shared_ptr<BudgetCore> budget_;
  std::shared_ptr<OptimizerCore> optimizer_;
  std::string cause_;
};

}  // namespace refleet::detail
