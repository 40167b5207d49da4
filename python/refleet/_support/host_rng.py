"""Saves and restores Python's and NumPy's random generators, which torch knows nothing of.

A compiled step cannot repeat their draws and must detect them. A replay must get the same numbers.
"""

import ctypes
import functools
import random
import sys
from collections.abc import Iterable
from typing import Any


def is_numpy(value: Any) -> bool:
    """Whether it is a NumPy scalar, or an array of plain data. Never imports NumPy."""
    numpy = sys.modules.get("numpy")
    kinds = () if numpy is None else (numpy.ndarray, numpy.generic)
    return isinstance(value, kinds) and not value.dtype.hasobject


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and isinstance(
        value, numpy_random.Generator | numpy_random.RandomState
    )


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _differs(state: Any, other: Any) -> bool:
    if isinstance(state, dict):
        return any(_differs(value, other[key]) for key, value in state.items())
    return bool(state.tobytes() != other.tobytes() if hasattr(state, "tobytes") else state != other)


class States:
    """A snapshot of the global generators, and of `others`."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        generators = [random, *others]
        if "numpy" in sys.modules:
            generators.append(sys.modules["numpy"].random)
        self._states = [(generator, _get_state(generator)) for generator in generators]

    def restore(self) -> str | None:
        """Restores each generator. If any had advanced, returns "Python's" or "NumPy's"."""
        moved = None
        for generator, state in self._states:
            if _differs(_get_state(generator), state):
                _set_state(generator, state)
                moved = "Python's" if hasattr(generator, "getstate") else "NumPy's"
        return moved


_latest: tuple[object, States] | None = None


def global_states() -> States:
    """A snapshot, which is the same object for as long as the global generators do not advance.

    Reading their states takes longer than a small region does, so this compares their memory.
    """
    global _latest
    python = vars(random)["_inst"]
    fingerprint = [_memory_of(python).raw, python.gauss_next]
    if "numpy" in sys.modules:
        numpy = sys.modules["numpy"].random.mtrand._rand
        fingerprint += (_memory_of(numpy).raw, _memory_of(numpy._bit_generator).raw)
    if _latest is None or _latest[0] != fingerprint:
        _latest = fingerprint, States()
    return _latest[1]


@functools.lru_cache(maxsize=8)
def _memory_of(value: object) -> "ctypes.Array[ctypes.c_char]":
    """A view of the object's own fields. The cache keeps the object alive."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)
