"""Nestings of tensors and plain values: a step's arguments and its results."""

import collections
import copy
import dataclasses
import enum
import numbers
import pathlib
import types
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

DEEPEST_NESTING = 64

_PLAIN = (
    type(None),
    type(...),
    numbers.Number,
    str,
    bytes,
    range,
    enum.Enum,
    pathlib.PurePath,
    torch.Size,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Slot:
    """Stands in a template for one of a list of tensors."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


_LEAVES = (Slot, torch.Size, torch.Tensor)


def plain_token(value: object) -> Hashable | None:
    """Equal for two plain values exactly if code cannot tell them apart; None for other values."""
    if isinstance(value, _PLAIN) or (
        isinstance(value, slice) and all(map(plain_token, (value.start, value.stop, value.step)))
    ):
        # By text, since 0.0 equals -0.0 and NaN equals nothing.
        return type(value), repr(value)
    return None


def map_tree(
    tree: Any,
    convert: Callable[[Any], Any],
    shape: list[object],
    on_container: Callable[[Any], None] | None = None,
    depth: int = 0,
) -> Any:
    """Copies the containers with `convert(leaf)` for each leaf, and describes them in `shape`."""
    if depth > DEEPEST_NESTING:
        raise ValueError(
            f"a step's arguments and results may nest at most {DEEPEST_NESTING} levels deep"
        )
    if not _is_container(tree):
        return convert(tree)
    if on_container is not None:
        on_container(tree)

    def child(item: Any) -> Any:
        return map_tree(item, convert, shape, on_container, depth + 1)

    kind = type(tree)
    result: Any
    if isinstance(tree, tuple | list):
        shape.append((kind, len(tree)))
        items = [child(item) for item in tree]
        return kind(*items) if hasattr(tree, "_fields") else kind(items)
    if _is_mapping(tree):
        shape.append((kind, tuple(tree)))
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = child(item)
        return result
    if isinstance(tree, types.SimpleNamespace):
        shape.append(kind)
        return kind(**child(vars(tree)))
    shape.append(kind)
    result = copy.copy(tree)
    for name in vars(tree) if hasattr(tree, "__dict__") else tree.__dataclass_fields__:
        object.__setattr__(result, name, child(getattr(tree, name)))
    return result


def split(
    tree: Any,
    tensors: list[torch.Tensor],
    shape: list[object],
    on_other: Callable[[Any], None],
    on_container: Callable[[Any], None] | None = None,
) -> Any:
    """Returns a template with a Slot for each tensor, which is appended to `tensors`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            shape.append(torch.Tensor)
            return Slot(len(tensors) - 1)
        token = plain_token(leaf)
        shape.append(token)
        if token is None:
            on_other(leaf)
        return leaf

    return map_tree(tree, convert, shape, on_container)


def take_tensors(tree: Any, tensors: list[torch.Tensor]) -> Any:
    """As `split`, for when the shape does not matter."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    return map_tree(tree, convert, [])


def fill(template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    def convert(leaf: Any) -> Any:
        return tensors[leaf.index] if isinstance(leaf, Slot) else leaf

    return map_tree(template, convert, [])


def mutable_parts(tree: Any) -> Iterator[dict[Any, Any] | list[Any]]:
    """The dicts and lists that hold a tree together. A copy lists its own in the same order."""
    if isinstance(tree, collections.UserDict):
        tree = tree.data
    elif isinstance(tree, types.SimpleNamespace) or _is_record(tree):
        tree = getattr(tree, "__dict__", None)
    if isinstance(tree, dict | list):
        yield tree
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from mutable_parts(item)


def attributes_beside_items(container: object) -> dict[str, Any]:
    """What a mapping's copy takes along, and `map_tree` does not visit."""
    if not isinstance(container, MutableMapping):
        return {}
    items = container.data if isinstance(container, collections.UserDict) else container
    attributes = getattr(container, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if value is not items and name not in container
    }


def _is_container(value: object) -> bool:
    return not isinstance(value, _LEAVES) and (
        isinstance(value, tuple | list | types.SimpleNamespace)
        or _is_mapping(value)
        or _is_record(value)
    )


def _is_mapping(value: object) -> bool:
    # The copy of any other would share its items with the user's own.
    return isinstance(value, dict) or (
        isinstance(value, MutableMapping) and hasattr(value, "__copy__")
    )


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)
