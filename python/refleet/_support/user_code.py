"""Inspects code: whether it is the user's or a library's, and which names it may read."""

import dis
import functools
import itertools
import os
import sys
import sysconfig
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib"))
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# This file calls the user's loss function, so the frames outside it are not part of the step.
_CAPTURE_FILE = os.path.join(_OWN_FOLDER, "_compile", "capture.py")
_NOT_OPERATORS = ("__repr__", "__str__", "__eq__", "__hash__", "__getstate__", "__setstate__")


def _is_in_package(path: str) -> bool:
    return path.startswith(_PACKAGE_FOLDERS) or "site-packages" in path


@functools.lru_cache(maxsize=4096)
def _is_infrastructure(path: str) -> bool:
    """Whether a file belongs to Python, torch or refleet, whose lines tell the user nothing."""
    is_standard = path.startswith((_STANDARD_FOLDER, "<frozen")) and not _is_in_package(path)
    return is_standard or path.startswith((_TORCH_FOLDER, _OWN_FOLDER))


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return not (_is_infrastructure(path) or _is_in_package(path))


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


def modules_imported_in(function: types.FunctionType) -> list[types.ModuleType]:
    """The user's modules that the function imports in its body, if they are already loaded."""
    names = _imported_names(function.__code__, function.__globals__.get("__package__") or "")
    return [sys.modules[name] for name in names if sys.modules.get(name) and is_user_module(name)]


@functools.lru_cache(maxsize=4096)
def _imported_names(code: types.CodeType, package: str) -> list[str]:
    """Each import is taken as absolute, and as relative at every level."""

    def with_parents(name: str) -> list[str]:
        return list(itertools.accumulate(name.split("."), "{}.{}".format))

    return sorted(
        {
            name
            for inner in _with_inner(code)
            for instruction in dis.get_instructions(inner)
            if instruction.opname == "IMPORT_NAME"
            for base in ("", *with_parents(package))
            for name in with_parents(f"{base}.{instruction.argval}".strip("."))
        }
    )


def location_in(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    """The step's innermost line of the user's code, as "train.py:12", or else "".

    If that has called an installed package, the package's innermost line follows, as in
    "train.py:12 via modeling.py:345". `frames` start with the innermost.
    """
    in_package = ""
    for frame, line in frames:
        path = frame.f_code.co_filename
        if path == _CAPTURE_FILE:
            break
        if is_user_file(path):
            return f"{os.path.basename(path)}:{line}" + (in_package and f" via {in_package}")
        if not in_package and not _is_infrastructure(path):
            in_package = f"{os.path.basename(path)}:{line}"
    return in_package


def warn(message: str) -> None:
    """Warns at the innermost running line of the user's code, or else of an installed package."""
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outside = [level for level, path in enumerate(paths, 1) if not _is_infrastructure(path)]
    users = [level for level in outside if is_user_file(paths[level - 1])]
    warnings.warn(message, RuntimeWarning, stacklevel=(users or outside or [2])[0])


def members_that_may_run(
    kind: type, names: frozenset[str] | None, is_constructed: bool
) -> list[tuple[str, Any]]:
    """A class's own operators, and its members in `names`; with no names, all of them."""
    members = []
    for name, member in vars(kind).items():
        function = _function_in(member)
        if name in ("__init__", "__post_init__"):
            wanted = is_constructed
        elif name.startswith("__"):
            wanted = isinstance(function, types.FunctionType) and name not in _NOT_OPERATORS
        else:
            wanted = name != "_abc_impl" if names is None else name in names
        if wanted:
            members.append((name, function))
    return members


@functools.lru_cache(maxsize=1024)
def with_library_names(kind: Any, names: frozenset[str]) -> frozenset[str]:
    """Adds what the methods and properties among `names` mention, whoever wrote them."""
    found = set(names)
    pending = [*names, "__call__", "__getattr__", "__getitem__"]
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            function = _function_in(vars(base).get(name))
            if isinstance(function, types.FunctionType) and name != "__init__":
                new = mentioned_names(function.__code__) - found
                found |= new
                pending += new
    return frozenset(found)


def slots_of(value: object, names: frozenset[str] | None) -> list[tuple[str, Any]]:
    return [
        (name, getattr(value, name, None))
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and (names is None or name in names)
    ]


def _function_in(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
