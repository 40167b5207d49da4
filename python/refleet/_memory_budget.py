"""memory_budget(), and the budget that it returns."""

import functools
from typing import Any, Self

from refleet import _native
from refleet._attach.running import pause_waiting_step
from refleet._strategy import budget_text
from refleet._support.arguments import require_type
from refleet._support.front_end import FrontEnd
from refleet._support.raw_access import hook_raw_access


class MemoryBudget:
    """A budget for code that runs as it is written, made by `memory_budget`.

    Run forward and backward inside `with budget:`. Keep it between steps, since it learns from
    them. One thread may be inside it at a time. A copy or a pickle is a new budget of equal size.
    """

    def __init__(self, core: _native.EagerBudget) -> None:
        self._core = core

    def __enter__(self) -> Self:
        pause_waiting_step()
        self._core.enter()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        """Raises BudgetError if the step, which has run to its end, could not keep the budget."""
        self._core.leave(kind is not None)
        if kind is RuntimeError:
            self._core.rethrow_if_own(str(error).encode(errors="replace"))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(memory_budget, exact=self._core.exact), (self._core.text,)

    def report(self) -> _native.Report:
        """The latest step's report. Print it to see what was recomputed and what held the peak."""
        return self._core.report()


def memory_budget(memory_budget: float | str | None, *, exact: bool = True) -> MemoryBudget:
    """Limits the memory of any forward and backward, with the same results and no compiling.

    It evicts tensors saved for backward as the budget needs, and recomputes them on demand.

    Args:
        memory_budget: Limits the tensor bytes that are allocated inside `with` and still live. It
            takes the same forms as in `compile`.
        exact: True keeps results bit-equal to the plain step's. False lets large results of linear
            layers, such as logits, be computed a few rows at a time and never exist whole.
            Rounding may then differ.
    """
    require_type(exact, bool, "exact must be True or False")
    if not exact:
        hook_raw_access()
    return MemoryBudget(_native.EagerBudget(budget_text(memory_budget), FrontEnd(), exact))
