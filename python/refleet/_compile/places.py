"""A place is a mutable Python container that a step can reach, viewed as if it were a dict."""

import collections
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

MISSING: Any = object()
# The only key of a container that is not a dict: a closure's cell, a list, a deque or a set.
WHOLE = "<contents>"

Container = dict[Any, Any] | list[Any] | set[Any] | collections.deque[Any] | types.CellType
# How a value was reached, as a linked list: (the path to its container, its key).
Path = tuple[Any, Hashable] | None


class Place(NamedTuple):
    container: Container
    # The keys of a dict that matter, or None for all.
    keys: frozenset[str] | None
    # Part of a module or of the arguments, as opposed to reached through a closure or a global.
    in_model: bool
    path: Path

    def read(self) -> dict[Any, Any]:
        container = self.container
        if isinstance(container, dict):
            if self.keys is None:
                return dict(container)
            return {key: container[key] for key in sorted(self.keys & container.keys())}
        if not isinstance(container, types.CellType):
            return {WHOLE: tuple(container)}
        try:
            return {WHOLE: container.cell_contents}
        except ValueError:
            return {}

    def read_as_empty(self) -> dict[Any, Any]:
        """What `read` gave while the container was empty."""
        return {} if isinstance(self.container, dict) else {WHOLE: ()}

    def write(self, key: Hashable, value: Any) -> None:
        container = self.container
        if isinstance(container, dict):
            if value is MISSING:
                container.pop(key, None)
            else:
                container[key] = value
        elif isinstance(container, types.CellType):
            if value is MISSING:
                del container.cell_contents
            else:
                container.cell_contents = value
        elif isinstance(container, set):
            container.clear()
            container.update(value)
        else:
            container.clear()
            container.extend(value)

    def label(self, key: Hashable) -> str:
        """An entry's name for messages, as in "model.blocks.0.scale"."""
        names = []
        path: Path = (self.path, key)
        while path is not None:
            path, name = path
            if name not in (WHOLE, "_modules", "_buffers", "_parameters"):
                names.append(str(name))
        return ".".join(reversed(names))
