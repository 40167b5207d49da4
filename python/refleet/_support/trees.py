"""Takes tensors out of trees, such as a step's arguments and results, and puts them back.

A tree is any nesting of tuples, lists, mappings, namespaces and dataclasses. Its template is a copy
with a TensorIndex for each tensor. Its structure is a flat description, for comparing trees.
"""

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

_MAX_DEPTH = 64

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


class TensorIndex:
    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


_LEAVES = (TensorIndex, torch.Size, torch.Tensor)


def plain_token(value: object) -> Hashable | None:
    """Equal for two plain values exactly if code cannot tell them apart; None for other values."""
    if isinstance(value, _PLAIN) or (
        isinstance(value, slice) and all(map(plain_token, (value.start, value.stop, value.step)))
    ):
        # Compare as text, since 0.0 equals -0.0 and NaN equals nothing.
        return type(value), repr(value)
    return None


def map_tree(
    tree: Any,
    convert: Callable[[Any], Any],
    structure: list[object],
    on_container: Callable[[Any], None] | None = None,
    depth: int = 0,
) -> Any:
    """Copies a tree with `convert(leaf)` for each leaf. Appends its containers to `structure`."""
    if depth > _MAX_DEPTH:
        raise ValueError(
            f"a step's arguments and results may nest at most {_MAX_DEPTH} levels deep"
        )
    if not _is_container(tree):
        return convert(tree)
    if on_container is not None:
        on_container(tree)

    def child(item: Any) -> Any:
        return map_tree(item, convert, structure, on_container, depth + 1)

    kind = type(tree)
    result: Any
    if isinstance(tree, tuple | list):
        structure.append((kind, len(tree)))
        items = [child(item) for item in tree]
        return kind(*items) if hasattr(tree, "_fields") else kind(items)
    if _is_mapping(tree):
        structure.append((kind, tuple(tree)))
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = child(item)
        return result
    if isinstance(tree, types.SimpleNamespace):
        structure.append(kind)
        return kind(**child(vars(tree)))
    structure.append(kind)
    result = copy.copy(tree)
    for name in vars(tree) if hasattr(tree, "__dict__") else tree.__dataclass_fields__:
        object.__setattr__(result, name, child(getattr(tree, name)))
    return result


def split(
    tree: Any,
    tensors: list[torch.Tensor],
    structure: list[object],
    on_other: Callable[[Any], None],
    on_container: Callable[[Any], None] | None = None,
) -> Any:
    """Returns the template and appends to the lists. `on_other` gets leaves that are not plain."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            structure.append(torch.Tensor)
            return TensorIndex(len(tensors) - 1)
        token = plain_token(leaf)
        structure.append(token)
        if token is None:
            on_other(leaf)
        return leaf

    return map_tree(tree, convert, structure, on_container)


def take_tensors(tree: Any, tensors: list[torch.Tensor]) -> Any:
    """As `split`, but faster, for when the structure does not matter."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return TensorIndex(len(tensors) - 1)

    return map_tree(tree, convert, [])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    take_tensors(tree, tensors)
    return tensors


def fill(template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    return map_tree(template, lambda x: tensors[x.index] if isinstance(x, TensorIndex) else x, [])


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
    """A mapping's attributes other than its items. Copies share them, and `map_tree` skips them."""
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
    # A copy of any other mapping would share its items with the user's.
    return isinstance(value, dict) or (
        isinstance(value, MutableMapping) and hasattr(value, "__copy__")
    )


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)
