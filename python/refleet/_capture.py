"""Runs the user's loss function when the core asks for a capture, or for an eager step."""

import dataclasses
import traceback
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from refleet import _changes, _foreign_random, _trees, _user_code
from refleet._errors import refusal
from refleet._front_end import FrontEnd
from refleet._survey import Survey
from refleet._unseen_calls import UnseenCalls


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a program's output tensors become."""

    result: Any
    assignments: list[_changes.Assignment]


class Capture(FrontEnd):
    """The Python half of the core's StepFunction, for one call of a step."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        models: list[torch.nn.Module],
        arguments: Any,
        survey: Survey,
        marking: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(models)
        self._marking = marking
        self._loss_fn = loss_fn
        self._arguments = arguments
        self._survey = survey
        self._result: Any = None
        self._before: tuple[_changes.Snapshot, _foreign_random.States] | None = None
        self.unrepeated: list[_changes.Change] = []
        self.warnings: list[str] = []

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        args, kwargs = _trees.fill(self._arguments, tensors)
        self._before = (
            _changes.Snapshot(_changes.places_of(self._survey, (args, kwargs))),
            _foreign_random.States(self._survey.foreign_generators),
        )
        self._unseen_calls = UnseenCalls()
        with self._marking(), self._unseen_calls.refused():
            result = self._result = self._loss_fn(*args, **kwargs)
        return _loss_in(result)

    def backward(self, loss: torch.Tensor) -> None:
        with self._unseen_calls.refused():
            torch.autograd.backward(loss)

    def finish(self) -> tuple[list[torch.Tensor], Layout, str]:
        result = self._result
        changes, foreign_generator = self._undo()
        if foreign_generator:
            raise refusal(
                f"it draws from {foreign_generator} random generator, and a program would use the "
                "same numbers at every step",
                "Draw with torch, or outside the step and pass the numbers as tensors",
            )
        outputs: list[torch.Tensor] = []
        shape: list[object] = []
        template = _trees.split(result, outputs, shape, _refuse_result)
        assignments = [
            _changes.to_assignment(change, self._survey, outputs, shape)
            for change in changes
            if change.is_repeated
        ]
        return outputs, Layout(template, assignments), repr(shape)

    def abandon(self) -> None:
        self._undo()

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def location_of(self, trace: types.TracebackType) -> str:
        return _user_code.innermost_line(reversed(list(traceback.walk_tb(trace))))

    def _undo(self) -> tuple[list[_changes.Change], str | None]:
        before, self._before, self._result = self._before, None, None
        if before is None:
            return [], None
        snapshot, states = before
        changes = snapshot.undo()
        self.unrepeated += [change for change in changes if not change.is_repeated]
        return changes, states.restore()


class EagerCall(FrontEnd):
    """The same for a step that has fallen back: the user's code runs, and nothing is undone."""

    def __init__(
        self, loss_fn: Callable[..., Any], models: list[torch.nn.Module], arguments: Any
    ) -> None:
        super().__init__(models)
        self._loss_fn = loss_fn
        self._arguments = arguments
        self._result: Any = None

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        args, kwargs = self._arguments
        self._result = self._loss_fn(*args, **kwargs)
        return _loss_in(self._result)

    def backward(self, loss: torch.Tensor) -> None:
        torch.autograd.backward(loss)

    def finish(self) -> tuple[list[torch.Tensor], Any, str]:
        outputs: list[torch.Tensor] = []
        return outputs, _trees.take_tensors(self._result, outputs), ""

    def abandon(self) -> None:
        self._result = None


def _loss_in(result: Any) -> torch.Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            "the loss function must return the loss as a tensor, or a tuple that starts with "
            f"it, but the loss is of type {type(loss).__name__}"
        )
    return loss


def _refuse_result(value: object) -> None:
    raise refusal(
        f"it returns an object of type {type(value).__name__}, which a program cannot rebuild",
        "Return only tensors and plain values, in tuples, lists, dicts or dataclasses",
    )
