"""Runs the user's loss function when the core asks for a capture, or for an eager step."""

import functools
import gc
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refleet._compile import changes
from refleet._compile.state_guards import StateGuards
from refleet._compile.untraced_calls import UntracedCalls
from refleet._errors import refusal
from refleet._recompute.checkpoints import reported_to_capture
from refleet._support import host_rng, trees, user_code
from refleet._support.front_end import FrontEnd


class EagerCall(FrontEnd):
    """One call of the loss function, for the core. The C++ side is StepFunction."""

    def __init__(
        self, loss_fn: Callable[..., Any], models: list[torch.nn.Module], arguments: Any
    ) -> None:
        super().__init__(models)
        self._loss_fn = loss_fn
        self._arguments = arguments
        self._result: Any = None

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return self._call(*self._arguments)

    def backward(self, loss: torch.Tensor) -> None:
        torch.autograd.backward(loss)

    def finish(self) -> tuple[list[torch.Tensor], Any, str]:
        outputs: list[torch.Tensor] = []
        return outputs, trees.take_tensors(self._result, outputs), ""

    def abandon(self) -> None:
        self._result = None

    def _call(self, args: Any, kwargs: Any) -> torch.Tensor:
        result = self._result = self._loss_fn(*args, **kwargs)
        loss = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(loss, torch.Tensor):
            raise TypeError(
                "the loss function must return the loss as a tensor, or a tuple that starts with "
                f"it, but the loss is of type {type(loss).__name__}"
            )
        return loss


class Capture(EagerCall):
    """A call that is traced into a program. What it changes in Python stays, unless it fails."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        models: list[torch.nn.Module],
        template: Any,
        tensors: list[torch.Tensor],
        guards: StateGuards,
        checkpoints: list[str],
    ) -> None:
        super().__init__(loss_fn, models, template)
        self._marking = functools.partial(reported_to_capture, models, checkpoints)
        self._originals = tensors
        self._guards = guards
        self._before: tuple[changes.Snapshot, host_rng.States] | None = None
        self.warnings: list[str] = []

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        self.undo()
        # The core passes most arguments as new tensors on the same memory.
        for tensor, original in zip(tensors, self._originals, strict=True):
            tensor.__class__, tensor.__dict__ = type(original), vars(original)
        args, kwargs = trees.fill(self._arguments, tensors)
        self._before = (
            changes.Snapshot(changes.places_of(self._guards, (args, kwargs))),
            host_rng.States(self._guards.host_generators),
        )
        self._untraced_calls = UntracedCalls()
        self._collections = _count_collections()
        with self._marking(), self._untraced_calls.refused():
            return self._call(args, kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        with self._untraced_calls.refused():
            torch.autograd.backward(loss)

    def finish(self) -> tuple[list[torch.Tensor], Any, str]:
        finished = super().finish()
        self._result = None
        # Tensors in garbage cycles would count as kept. Only young objects need be looked at.
        now = _count_collections()
        gc.collect(2 if now[1] > self._collections[1] else int(now[0] > self._collections[0]))
        return finished

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def location_of(self, trace: types.TracebackType) -> str:
        return user_code.location_in(reversed(list(traceback.walk_tb(trace))))

    def complete(self, arguments: Any, outputs: list[torch.Tensor], layout: Any) -> Any:
        """Call when the program has run. Returns the step's result."""
        made = self._before[0].changes() if self._before else []
        # The code was given copies of the arguments' containers.
        places = changes.places_of(self._guards, arguments) if made else []
        for change in made:
            value = change.after
            if change.is_repeated and any(map(_has_history, trees.tensors_in(value))):
                value = trees.map_tree(value, _without_history, [])
            if value is not change.after or change.place_index >= len(self._guards.places):
                places[change.place_index].write(change.key, value)
        self._before = None
        return trees.fill(layout, outputs)

    def undo(self, keeps_logs: bool = False) -> None:
        """Takes back what the code has changed in Python, since its tensors will get no values.

        With `keeps_logs`, counters and lists of plain values outside the model stay as they are.
        """
        before, self._before = self._before, None
        if before is None:
            return
        for change in before[0].changes():
            if not keeps_logs or change.is_repeated or change.stores_tensors:
                change.undo()
        if not keeps_logs:
            before[1].restore()


class OccasionalCapture(Capture):
    """For a step with `verify_every`, whose programs also run without its code.

    Its assignments in Python are noted and undone, and each run repeats them.
    """

    # The changes that only a capture makes.
    unrepeated: Sequence[changes.Change] = ()
    # An attribute of the model that the step has given another plain value.
    changed_attribute: str | None = None

    def finish(self) -> tuple[list[torch.Tensor], Any, str]:
        assert self._before is not None
        result, self._result = self._result, None
        snapshot, states = self._before
        made = snapshot.changes()
        repeated = [change for change in made if change.is_repeated]
        self.unrepeated = [change for change in made if not change.is_repeated]
        for change in repeated:
            change.undo()
        if generator := states.restore():
            raise refusal(
                f"it draws from {generator} random generator, and a program would use the "
                "same numbers at every step",
                "Leave out verify_every, draw with torch",
            )
        outputs: list[torch.Tensor] = []
        structure: list[object] = []
        template = trees.split(result, outputs, structure, _refuse_result)
        assignments = [
            changes.to_assignment(change, self._guards, outputs, structure) for change in repeated
        ]
        return outputs, (template, assignments), repr(structure)

    def complete(self, arguments: Any, outputs: list[torch.Tensor], layout: Any) -> Any:
        template, assignments = layout
        self._before = None
        if assignments:
            places = changes.places_of(self._guards, arguments)
            tensors = [*outputs, *reversed(self._guards.tensors)]
            for each in assignments:
                places[each.place_index].write(each.key, trees.fill(each.template, tensors))
                if not each.only_swaps_tensors and each.place_index < len(self._guards.places):
                    self.changed_attribute = each.label
        return trees.fill(template, outputs)


def _count_collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]


def _has_history(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_leaf and not leaf.retains_grad


def _without_history(leaf: Any) -> Any:
    """A step's graph has no data, so what it assigns is detached."""
    return leaf.detach() if _has_history(leaf) else leaf


def _refuse_result(value: object) -> None:
    raise refusal(
        f"it returns an object of type {type(value).__name__}, which a program cannot rebuild",
        "Return only tensors and plain values, in tuples, lists, dicts or dataclasses",
    )
