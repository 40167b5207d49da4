#include <refleet/memory_budget.h>

#include <exception>
#include <utility>

#include "eager_budget/eager_budget.h"

namespace refleet {

MemoryBudget::MemoryBudget(const Budget& budget) : MemoryBudget(budget, {}) {}

MemoryBudget::MemoryBudget(const Budget& budget, MemoryBudgetOptions options)
    : core_(std::make_shared<detail::EagerBudget>(budget, options.exact)) {}

Report MemoryBudget::report() const {
  return core_->report();
}

MemoryBudget::Scope::Scope(std::shared_ptr<detail::EagerBudget> core)
    : core_(std::move(core)), exceptions_(std::uncaught_exceptions()) {
  static detail::FrontEnd cpp;
  core_->enter(cpp);
}

MemoryBudget::Scope::~Scope() noexcept(false) {
  using Leaving = detail::EagerBudget::Leaving;
  core_->leave(std::uncaught_exceptions() > exceptions_ ? Leaving::kByError : Leaving::kDone);
}

}  // namespace refleet
