// memory_budget(): a memory limit for eager code, with no capture or compilation.
#pragma once

#include <refleet/budget.h>
#include <refleet/report.h>

#include <memory>

namespace refleet {

namespace detail {
class EagerBudget;
}

/// Options of memory_budget().
struct MemoryBudgetOptions {
  /// True keeps results bit-equal to the plain step's. False lets large results of linear layers,
  /// such as logits, be computed a few rows at a time and never exist whole. Rounding may then
  /// differ.
  bool exact = true;
};

/// A budget for eager code, made by memory_budget(). Reuse it across steps, since it plans each
/// step from the earlier ones. One thread may be inside it at a time.
class MemoryBudget {
 public:
  /// While a Scope lives, saved tensors are freed as the budget needs, and recomputed in backward.
  class Scope {
   public:
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    /// Throws BudgetError if the step exceeded the budget, unless another exception is in flight.
    ~Scope() noexcept(false);

   private:
    friend class MemoryBudget;
    explicit Scope(std::shared_ptr<detail::EagerBudget> core);

    std::shared_ptr<detail::EagerBudget> core_;
    int exceptions_;
  };

  /// The same as memory_budget().
  explicit MemoryBudget(const Budget& budget);
  /// The same, with options.
  MemoryBudget(const Budget& budget, MemoryBudgetOptions options);

  /// Returns a Scope to hold during the forward and backward of one step.
  [[nodiscard]] Scope enter() const { return Scope(core_); }
  /// Describes the latest step. Throws std::runtime_error before the first.
  [[nodiscard]] Report report() const;

 private:
  std::shared_ptr<detail::EagerBudget> core_;
};

/// Limits the memory of any forward and backward. Results stay the same, bit for bit.
inline MemoryBudget memory_budget(const Budget& budget) {
  return MemoryBudget(budget);
}

/// The same, with options.
inline MemoryBudget memory_budget(const Budget& budget, MemoryBudgetOptions options) {
  return {budget, options};
}

}  // namespace refleet
