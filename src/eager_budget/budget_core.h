#pragma once

#include "eager_budget/eager_budget.h"

namespace refleet::detail {

class BudgetCore final : public EagerBudget {
  using EagerBudget::EagerBudget;
};

}  // namespace refleet::detail
