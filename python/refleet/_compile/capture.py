"""Runs the user's loss function when the core asks for a capture, or for an eager step."""

import functools
import traceback
import types
from collections.abc import Callable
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
    """A call that is traced into a program. What it changes in Python is noted, and undone."""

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
        self.unrepeated: list[changes.Change] = []
        self.warnings: list[str] = []

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        self.undo_stored_tensors()
        # The core passes most arguments as new tensors on the same memory.
        for tensor, original in zip(tensors, self._originals, strict=True):
            tensor.__class__, tensor.__dict__ = type(original), vars(original)
        args, kwargs = trees.fill(self._arguments, tensors)
        self._before = (
            changes.Snapshot(changes.places_of(self._guards, (args, kwargs))),
            host_rng.States(self._guards.host_generators),
        )
        self._untraced_calls = UntracedCalls()
        with self._marking(), self._untraced_calls.refused():
            return self._call(args, kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        with self._untraced_calls.refused():
            torch.autograd.backward(loss)

    def finish(self) -> tuple[list[torch.Tensor], Any, str]:
        result = self._result
        undone, generator = self._undo()
        if generator:
            raise refusal(
                f"it draws from {generator} random generator, and a program would use the "
                "same numbers at every step",
                "Draw with torch, or outside the step and pass the numbers as tensors",
            )
        outputs: list[torch.Tensor] = []
        structure: list[object] = []
        template = trees.split(result, outputs, structure, _refuse_result)
        assignments = [
            changes.to_assignment(change, self._guards, outputs, structure)
            for change in undone
            if change.is_repeated
        ]
        return outputs, (template, assignments), repr(structure)

    def abandon(self) -> None:
        self._undo()

    def undo_stored_tensors(self) -> None:
        """For an attempt that has failed: the tensors that it logged may hold made-up values."""
        for change in self.unrepeated:
            if change.stores_tensors:
                change.place.write(change.key, change.before)
        self.unrepeated = [change for change in self.unrepeated if not change.stores_tensors]

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def location_of(self, trace: types.TracebackType) -> str:
        return user_code.location_in(reversed(list(traceback.walk_tb(trace))))

    def _undo(self) -> tuple[list[changes.Change], str | None]:
        before, self._before, self._result = self._before, None, None
        if before is None:
            return [], None
        snapshot, states = before
        undone = snapshot.undo()
        self.unrepeated += [change for change in undone if not change.is_repeated]
        return undone, states.restore()


def _refuse_result(value: object) -> None:
    raise refusal(
        f"it returns an object of type {type(value).__name__}, which a program cannot rebuild",
        "Return only tensors and plain values, in tuples, lists, dicts or dataclasses",
    )
