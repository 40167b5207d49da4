#pragma once

#include <refleet/budget.h>
#include <refleet/report.h>

#include <memory>

namespace refleet {

namespace detail {
class BudgetCore;
}

/// A budget for code that runs as it is written, made by memory_budget(). Keep it between steps,
/// since it learns from them. One thread may be inside it at a time.
class MemoryBudget {
 public:
  /// While it lives, saved tensors are dropped as the budget needs, and made again in backward.
  class Scope {
   public:
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    /// Throws BudgetError if the step could not keep the budget, unless it is being unwound.
    ~Scope() noexcept(false);

   private:
    friend class MemoryBudget;
    explicit Scope(std::shared_ptr<detail::BudgetCore> core);

    std::shared_ptr<detail::BudgetCore> core_;
    int exceptions_;
  };

  explicit MemoryBudget(const Budget& budget);

  /// Run forward and backward while the result lives.
  [[nodiscard]] Scope enter() const { return Scope(core_); }
  /// Of the latest step. Throws std::runtime_error before the first.
  [[nodiscard]] Report report() const;

 private:
  std::shared_ptr<detail::BudgetCore> core_;
};

/// Limits any code's forward and backward, with the plain results bit for bit and no compiling.
inline MemoryBudget memory_budget(const Budget& budget) {
  return MemoryBudget(budget);
}

}  // namespace refleet
