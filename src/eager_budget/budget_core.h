// The eager budget, as memory_budget(), a strategy and compile()'s fallback all share it.
#pragma once

#include <refleet/budget.h>
#include <refleet/errors.h>
#include <refleet/report.h>

#include <functional>
#include <memory>

#include "eager_budget/eager_budget.h"

namespace refleet::detail {

/// leave() throws BudgetError for a step that could not keep the budget.
class BudgetCore final : public EagerBudget {
 public:
  explicit BudgetCore(const Budget& budget);

  /// A scope for forward alone, until the result is dropped. Backward's scope ends the step.
  [[nodiscard]] std::shared_ptr<void> enter_forward(FrontEnd& front_end);
  /// In a scope, unless this thread is inside already.
  void run(FrontEnd& front_end, const std::function<void()>& action);
  /// Throws std::runtime_error before the first step.
  [[nodiscard]] Report report() const;
  /// An overrun also shows at the next op in a scope, where torch's Python turns the BudgetError
  /// into a plain RuntimeError with this message.
  void rethrow_if_own(std::string_view message) const;

 private:
  [[nodiscard]] std::optional<MemoryLimit> limit_on(c10::Device device) const override;
  void on_overrun(const std::shared_ptr<const StepLog>& log, const FrontEnd& front_end) override;

  BudgetRule rule_;
  std::optional<BudgetError> latest_error_;
  bool has_warned_ = false;
};

}  // namespace refleet::detail
