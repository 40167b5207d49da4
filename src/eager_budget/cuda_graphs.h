#include "eager_budget/eager_budget.h"
