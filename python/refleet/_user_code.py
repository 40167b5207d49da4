"""Tells the user's code from libraries', and says which names it mentions and where it is."""

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator

import torch

_LIBRARY_FOLDERS = tuple(
    sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")
)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return not (
        path.startswith((*_LIBRARY_FOLDERS, _TORCH_FOLDER, _OWN_FOLDER, "<frozen"))
        or "site-packages" in path
    )


def is_user_module(name: str) -> bool:
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None)
    return is_user_file(path) if isinstance(path, str) else module is None or name == "__main__"


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: types.CodeType) -> frozenset[str]:
    """Every attribute that the code may read, also by getattr() with a literal."""
    return frozenset(
        name
        for inner in _with_inner(code)
        for name in inner.co_names + inner.co_consts
        if isinstance(name, str)
    )


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    return frozenset(
        instruction.argval
        for inner in _with_inner(code)
        for instruction in dis.get_instructions(inner)
        if instruction.opname.endswith("_GLOBAL")
    )


def innermost_line(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    """The first line, from the inside out, that is within the step and not torch's own."""
    for frame, line in frames:
        path = frame.f_code.co_filename
        if path.startswith(_OWN_FOLDER):
            break
        if not path.startswith(_TORCH_FOLDER):
            return f"{os.path.basename(path)}:{line}"
    return ""
