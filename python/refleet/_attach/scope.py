"""A scope of the eager budget that no `with` block holds, so that it can outlast forward."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from refleet._memory_budget import MemoryBudget

# A forward that this many backward passes have not reached is taken to get none.
_MOST_BACKWARDS = 8


class _Forward:
    """A hook on a forward's results. Only their graph holds it, so it dies with that graph."""

    def __init__(self, models: Sequence[object]) -> None:
        self.models = models
        self.is_reached = False
        self.is_updated = False

    def __call__(self, gradients: object) -> None:
        self.is_reached = True


class Scope:
    """One step of a budget on one thread. It may be closed and opened again in between."""

    def __init__(self, budget: "MemoryBudget", owner: object) -> None:
        self.owner = owner
        self.is_open = False
        self.has_run_backward = False
        # Whether an optimizer has stepped since the first forward.
        self.is_updated = False
        self._budget = budget
        self._core = budget._core
        self._thread = threading.get_ident()
        self._own_hook: object = None
        self._forwards: weakref.WeakSet[_Forward] = weakref.WeakSet()
        self._forwards_since_opening = 0
        self._backwards = 0

    def __del__(self) -> None:
        # A thread may end after a forward that got no backward.
        if self.is_open and self._thread == threading.get_ident():
            self.discard()

    def open(self) -> None:
        if self.is_open:
            return
        self.has_run_backward &= self._core.awaits_backward()
        with _hooks_set_aside(above=None):
            self._budget.__enter__()
            self.is_open, self._own_hook = True, _top_hook()
        self._forwards_since_opening = 0

    def awaits_backward(self) -> bool:
        return bool(self._forwards) or self._core.awaits_backward()

    def note_forward(self, models: Sequence[object], results: list[torch.Tensor]) -> bool:
        """Returns whether any of a forward's results can get a backward."""
        nodes = [each.grad_fn for each in results if each.grad_fn is not None]
        if nodes:
            forward = _Forward(models)
            for node in nodes:
                node.register_prehook(forward)
            self._forwards.add(forward)
            self._forwards_since_opening += 1
        return bool(nodes)

    def note_update(self) -> None:
        self.is_updated = True
        for forward in self._forwards:
            forward.is_updated = True

    def continues_with(self, models: Sequence[object]) -> bool:
        """Whether a new forward belongs to this step, as a GAN's critic's does after its update."""
        self._forwards -= {
            each for each in self._forwards if each.is_updated and each.models == models
        }
        return bool(self._forwards) if self.is_updated else self.awaits_backward()

    def has_lost_forward(self) -> bool:
        """Whether a forward's results have died in this scope with no backward."""
        return len(self._forwards) < self._forwards_since_opening

    def note_backward(self, keeps_graph: bool) -> None:
        self.has_run_backward = True
        self._backwards += 1
        for forward in list(self._forwards):
            if (forward.is_reached and not keeps_graph) or self._backwards >= _MOST_BACKWARDS:
                self._forwards.discard(forward)
            forward.is_reached = False

    def pause(self) -> None:
        """Closes the scope so that the step can go on later, if it has anything left to do."""
        if self.has_run_backward:
            self._core.expect_backward(True)
            self.close()
        elif not self.awaits_backward():
            self.discard()
        elif self.is_open:
            with self._closing():
                self._core.leave_before_backward()

    def finish(self) -> None:
        """Ends the step, unless one of its forwards still awaits a backward."""
        self._core.expect_backward(bool(self._forwards))
        self.close() if self.has_run_backward else self.discard()

    def close(self) -> None:
        """Raises BudgetError if the step could not keep the budget."""
        if self.is_open:
            with self._closing():
                self._budget.__exit__(None, None, None)

    def discard(self, error: BaseException | None = None) -> None:
        """Ends the step with no report."""
        self._forwards.clear()
        self._core.expect_backward(False)
        if self.is_open:
            with self._closing():
                if error is None:
                    self._core.abandon()
                else:
                    self._budget.__exit__(type(error), error, None)

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        self.is_open = False
        with _hooks_set_aside(above=self._own_hook):
            yield


def _top_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _top_hook() -> object:
    hooks = _top_hooks()
    return None if hooks is None else hooks[0]


@contextlib.contextmanager
def _hooks_set_aside(above: object) -> Iterator[None]:
    """Lifts saved-tensor hooks off torch's stack, down to the pack hook `above`, for a moment.

    The user's `with` blocks need not nest with our scope, and each of them pops the top of the
    stack. So the budget's hooks always go at the bottom.
    """
    lifted = []
    while (hooks := _top_hooks()) is not None and hooks[0] is not above:
        lifted.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
