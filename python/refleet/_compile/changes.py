"""Finds what a step assigns in Python, such as `self.mean = ...`, by comparing snapshots.

An attempt that fails undoes these assignments. With `verify_every` each capture does, and each run
of the program repeats them with its own tensors.
"""

import operator
import types
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from refleet._compile.places import MISSING, Place
from refleet._compile.state_guards import StateGuards
from refleet._errors import refusal
from refleet._support import trees


class Change(NamedTuple):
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
        """True for `self.mean = new_mean`, and false for a counter or a growing list."""
        return _differs_only_in_tensors(self.before, self.after)

    @property
    def is_repeated(self) -> bool:
        """False for counters and logs outside the model, which change only during a capture."""
        if self.place.in_model or self.only_swaps_tensors:
            return True
        if not isinstance(self.place.container, dict | types.CellType):
            return False
        is_flag = any(isinstance(value, bool | str | None) for value in (self.before, self.after))
        return is_flag or self.stores_tensors

    @property
    def stores_tensors(self) -> bool:
        return bool(trees.tensors_in(self.after))

    def undo(self) -> None:
        self.place.write(self.key, self.before)


class Assignment(NamedTuple):
    """A change as each run repeats it, in whichever place then has this index."""

    place_index: int
    key: Hashable
    # Indices from 0 mean the program's outputs, and those from -1 down the guards' tensors.
    template: Any
    label: str
    only_swaps_tensors: bool


def places_of(guards: StateGuards, arguments: Any) -> list[Place]:
    in_arguments = trees.mutable_parts(arguments)
    return guards.places + [Place(part, None, True, (None, "arguments")) for part in in_arguments]


class Snapshot:
    """The contents of some places at one moment."""

    def __init__(self, places: list[Place]) -> None:
        self._places = places
        # Most places are a module's empty dicts of hooks.
        self._entries = [place.read() if place.container else None for place in places]

    def changes(self) -> list[Change]:
        """Every change since the snapshot."""
        changes = []
        for index, (place, entries) in enumerate(zip(self._places, self._entries, strict=True)):
            if entries is None and not place.container:
                continue
            before = place.read_as_empty() if entries is None else entries
            after = place.read()
            if list(before) == list(after) and all(
                map(operator.is_, before.values(), after.values())
            ):
                continue
            for key in {**before, **after}:
                was, now = before.get(key, MISSING), after.get(key, MISSING)
                if not _same(was, now):
                    changes.append(Change(index, place, key, was, now))
        return changes


def to_assignment(
    change: Change, guards: StateGuards, outputs: list[torch.Tensor], structure: list[object]
) -> Assignment:
    """Appends the change's new tensors to `outputs`, and its description to `structure`."""
    known = {id(tensor): index for index, tensor in enumerate(guards.tensors)}

    def convert(leaf: Any) -> Any:
        if id(leaf) in known:
            return trees.TensorIndex(-1 - known[id(leaf)])
        is_tensor = isinstance(leaf, torch.Tensor)
        if isinstance(leaf, torch.nn.Module) or (is_tensor and leaf.is_leaf and leaf.requires_grad):
            raise refusal(
                f"it makes `{change.label}` a new parameter or module",
                "Create it before compiling",
            )
        if is_tensor:
            outputs.append(leaf)
            return trees.TensorIndex(len(outputs) - 1)
        structure.append(trees.plain_token(leaf) or isinstance(leaf, weakref.ref) or id(leaf))
        return leaf

    structure.append(change.label)
    template = trees.map_tree(change.after, convert, structure)
    return Assignment(
        change.place_index, change.key, template, change.label, change.only_swaps_tensors
    )


def _same(before: Any, after: Any) -> bool:
    if before is after:
        return True
    if type(before) is tuple and type(after) is tuple:
        return len(before) == len(after) and all(map(_same, before, after))
    token = trees.plain_token(before)
    return token is not None and token == trees.plain_token(after)


def _differs_only_in_tensors(before: Any, after: Any) -> bool:
    if type(before) is type(after) is weakref.ref or (
        isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)
    ):
        return True
    if isinstance(before, tuple | list) and isinstance(after, tuple | list):
        return len(before) == len(after) and all(map(_differs_only_in_tensors, before, after))
    return _same(before, after)
