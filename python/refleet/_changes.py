"""What a captured step assigned in Python. The capture undoes it, and each run does it again."""

import dataclasses
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from refleet import _trees
from refleet._errors import refusal
from refleet._places import MISSING, Place
from refleet._survey import Survey


@dataclasses.dataclass(frozen=True)
class Change:
    place_index: int
    place: Place
    key: Hashable
    before: Any
    after: Any

    @property
    def label(self) -> str:
        return self.place.label(self.key)

    @property
    def only_swaps_tensors(self) -> bool:
        """As `self.mean = new_mean` does, and a counter or a growing list does not."""
        return _differs_only_in_tensors(self.before, self.after)

    @property
    def is_repeated(self) -> bool:
        """The others are counters and logs outside the model, and happen only in a capture."""
        if self.place.in_model or self.only_swaps_tensors:
            return True
        if not isinstance(self.place.container, dict | types.CellType):
            return False
        is_flag = any(_is_flag(value) for value in (self.before, self.after))
        return is_flag or self.stores_tensors

    @property
    def stores_tensors(self) -> bool:
        tensors: list[torch.Tensor] = []
        _trees.take_tensors(self.after, tensors)
        return bool(tensors)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A change as a program repeats it, on whichever objects the survey then finds."""

    place_index: int
    key: Hashable
    template: Any
    label: str
    only_swaps_tensors: bool

    def apply(self, places: list[Place], tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` are the program's outputs, and then the survey's in reverse."""
        places[self.place_index].write(self.key, _trees.fill(self.template, tensors))


def places_of(survey: Survey, arguments: Any) -> list[Place]:
    in_arguments = _trees.mutable_parts(arguments)
    return survey.places + [Place(part, None, True, (None, "arguments")) for part in in_arguments]


class Snapshot:
    """The contents of places."""

    def __init__(self, places: list[Place]) -> None:
        self._places = places
        self._entries = [place.read() for place in places]

    def undo(self) -> list[Change]:
        """Returns every change since, and undoes those that a program repeats."""
        changes = []
        for index, (place, before) in enumerate(zip(self._places, self._entries, strict=True)):
            after = place.read()
            for key in {**before, **after}:
                was, now = before.get(key, MISSING), after.get(key, MISSING)
                if _same(was, now):
                    continue
                change = Change(index, place, key, was, now)
                changes.append(change)
                if change.is_repeated:
                    place.write(key, was)
        return changes


def to_assignment(
    change: Change, survey: Survey, outputs: list[torch.Tensor], shape: list[object]
) -> Assignment:
    """Appends the new tensors to `outputs`. Those that the survey found get slots from the end."""
    known = {id(tensor): index for index, tensor in enumerate(survey.tensors)}

    def convert(leaf: Any) -> Any:
        if id(leaf) in known:
            return _trees.Slot(-1 - known[id(leaf)])
        is_tensor = isinstance(leaf, torch.Tensor)
        if isinstance(leaf, torch.nn.Module) or (is_tensor and leaf.is_leaf and leaf.requires_grad):
            raise refusal(
                f"it makes `{change.label}` a new parameter or module",
                "Create it before compiling",
            )
        if is_tensor:
            outputs.append(leaf)
            return _trees.Slot(len(outputs) - 1)
        shape.append(_trees.plain_token(leaf) or isinstance(leaf, weakref.ref) or id(leaf))
        return leaf

    shape.append(change.label)
    template = _trees.map_tree(change.after, convert, shape)
    return Assignment(
        change.place_index, change.key, template, change.label, change.only_swaps_tensors
    )


def _same(before: Any, after: Any) -> bool:
    if before is after:
        return True
    if type(before) is tuple and type(after) is tuple:
        return len(before) == len(after) and all(map(_same, before, after))
    token = _trees.plain_token(before)
    return token is not None and token == _trees.plain_token(after)


def _differs_only_in_tensors(before: Any, after: Any) -> bool:
    if type(before) is type(after) is weakref.ref or (
        isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)
    ):
        return True
    if isinstance(before, tuple | list) and isinstance(after, tuple | list):
        return len(before) == len(after) and all(map(_differs_only_in_tensors, before, after))
    return _same(before, after)


def _is_flag(value: Any) -> bool:
    return value is None or isinstance(value, bool | str)
