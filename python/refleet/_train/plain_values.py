"""Converts Python values to the few types that a saved state holds, and back."""

import collections
import sys
from collections.abc import Mapping
from typing import Any

import torch

from refleet import _native
from refleet._support import host_rng

# A dict with only this key encodes a value of another type, as (type, contents).
_KIND = ".refleet.kind"
# Leaves half of the core's limit for the levels that the core and the encoding add.
_MAX_DEPTH = _native.MOST_STATE_DEPTH // 2


def to_plain(value: Any, path: str, depth: int = 0) -> Any:
    """Raises TypeError, naming `path`, for a value that could only be rebuilt by running code."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"cannot save {path[:80]}: it nests more than {_MAX_DEPTH} levels deep")
    if encoded := _encoded(value):
        return {_KIND: (encoded[0], to_plain(encoded[1], path, depth + 2))}
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if type(key) not in (bool, int, float, str) or _encoded(key) or key == _KIND:
                raise TypeError(f"cannot save {path}: its key {key!r} is not text or a number")
        return {key: to_plain(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_plain(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(
        f"cannot save {path}, a {type(value).__name__}, since loading runs no code. Give its "
        "state_dict(), or tensors, arrays, numbers and text in dicts, lists and tuples"
    )


def _encoded(value: Any) -> tuple[str, Any] | None:
    if type(value) is int and not -(2**63) <= value < 2**63:
        return "int", hex(value)
    if type(value) is bytes:
        return "bytes", _as_tensor(value)
    if type(value) in (set, frozenset):
        return type(value).__name__, list(value)
    if type(value) is collections.Counter:
        return "counter", dict(value)
    if host_rng.is_numpy(value) and value.dtype.fields is None:
        kind = "array" if isinstance(value, sys.modules["numpy"].ndarray) else "scalar"
        return kind, (value.dtype.str, value.shape, _as_tensor(value.tobytes()))
    return None


def _as_tensor(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def from_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: from_plain(item) for key, item in value.items()}
    kind, contents = value[_KIND][0], from_plain(value[_KIND][1])
    if kind in ("array", "scalar"):
        import numpy

        array = numpy.frombuffer(contents[2].numpy(), contents[0]).reshape(contents[1])
        return array if kind == "array" else array[()]
    if kind == "int":
        return int(contents, 16)
    if kind == "bytes":
        return bytes(contents.tolist())
    return {"set": set, "frozenset": frozenset, "counter": collections.Counter}[kind](contents)
