"""Finds the Python state that a step can depend on, since no Python runs when a program does."""

import collections
import functools
import hashlib
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from refleet import _foreign_random, _user_code
from refleet._errors import refusal
from refleet._places import Container, Place
from refleet._trees import plain_token

# Past these, only a value's identity is followed.
LARGEST_CONTAINER = 4096
LARGEST_ARRAY_BYTES = 16 << 20
MOST_OBJECTS_DEEP = 4
DEEPEST_PATH = 200

_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]
_AS_THEY_ARE = frozenset({type(None), str, int})
_CONTAINERS = (dict, list, set, collections.deque)

Path = tuple[Any, Hashable] | None
# By a container's id: the container, and those of its keys that are left out.
Ignored = dict[int, tuple[Container, set[Hashable]]]


class Identity:
    """Compares by identity, and keeps the object's id from being used again."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.target is self.target


class Scope:
    """How a value was reached, which decides how much of it can matter."""

    __slots__ = ("in_model", "names", "objects_deep")

    def __init__(self, in_model: bool, names: frozenset[str] | None, objects_deep: int) -> None:
        self.in_model = in_model
        # The attributes that the code on the way mentions, or None for all.
        self.names = names
        self.objects_deep = objects_deep


_IN_MODULE = Scope(in_model=True, names=None, objects_deep=0)


class Survey:
    """Walks modules, and the closures and globals of the user's functions.

    Two surveys with equal tokens list their tensors and places in the same order.
    """

    def __init__(
        self,
        models: Iterable[torch.nn.Module],
        loss_fn: object,
        others: list[Any],
        ignored: Ignored,
    ) -> None:
        self.tokens: list[Hashable] = []
        self.tensors: list[torch.Tensor] = []
        self.generators: list[torch.Generator] = []
        self.foreign_generators: list[Any] = []
        self.places: list[Place] = []
        self._ignored = ignored
        self._seen: dict[Hashable, int] = {}
        self._depth = 0
        for model in models:
            self._walk(model, _IN_MODULE, (None, "model"))
        outside = Scope(in_model=False, names=None, objects_deep=0)
        for root in (loss_fn, *others, *_GLOBAL_HOOKS):
            self._walk(root, outside, None)

    def _walk(self, value: Any, scope: Scope, path: Path) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(value)
        elif (token := plain_token(value)) is not None:
            self.tokens.append(token)
        elif self._depth == DEEPEST_PATH:
            self.tokens.append(Identity(value))
        else:
            self._depth += 1
            self._composite(value, scope, path)
            self._depth -= 1

    def _composite(self, value: Any, scope: Scope, path: Path) -> None:
        if isinstance(value, torch.nn.Module):
            if self._is_new(id(value)):
                self._class(type(value), None)
                self._place(Place(vars(value), None, True, path), _IN_MODULE)
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            self._collection(value, scope, path)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._bound(value.__func__, {"self": value.__self__}, scope, path)
        elif isinstance(value, functools.partial):
            self._bound(value.func, {**dict(enumerate(value.args)), **value.keywords}, scope, path)
        elif isinstance(value, type):
            self._class(value, scope.names)
        elif isinstance(value, torch.Generator):
            self.tokens.append(Identity(value))
            self.generators.append(value)
        elif _foreign_random.is_generator(value):
            self.foreign_generators.append(value)
        elif not self._array(value):
            self._object(value, scope, path)

    def _is_new(self, key: Hashable) -> bool:
        count = len(self._seen)
        self.tokens.append(self._seen.setdefault(key, count))
        return len(self._seen) > count

    def _tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
            raise refusal(
                "a lazy module has not made its parameters yet", "Run the model once first"
            )
        self.tensors.append(tensor)
        self.tokens.append(type(tensor))
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            if hooks:
                self._walk(tuple(hooks.values()), _IN_MODULE, None)

    def _collection(self, value: Any, scope: Scope, path: Path) -> None:
        if len(value) > LARGEST_CONTAINER and not scope.in_model:
            self.tokens.append(Identity(value))
        elif not isinstance(value, _CONTAINERS):
            self.tokens.append((type(value), len(value)))
            self._items(enumerate(value), scope, path)
        elif self._is_new((id(value), scope.names)):
            self._place(Place(value, None, scope.in_model, path), scope)

    def _place(self, place: Place, scope: Scope) -> None:
        self.places.append(place)
        entries = place.read()
        if id(place.container) in self._ignored:
            for key in self._ignored[id(place.container)][1]:
                entries.pop(key, None)
        self.tokens.append(tuple(entries))
        self._items(entries.items(), scope, place.path)

    def _items(self, items: Iterable[tuple[Any, Any]], scope: Scope, path: Path) -> None:
        # This runs at every step, and most of a module's attributes are flags or empty dicts.
        tokens = self.tokens
        for key, item in items:
            kind = type(item)
            if kind in _AS_THEY_ARE:
                tokens.append(item)
            elif kind is bool:
                tokens.append((bool, item))
            elif kind is collections.OrderedDict and not item and scope.in_model:
                tokens.append(kind)
                self.places.append(Place(item, None, True, (path, key)))
            else:
                self._walk(item, scope, (path, key))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not _user_code.is_user_file(code.co_filename):
            self.tokens.append(Identity(function))
            if self._is_new(id(function)):
                self._walk(getattr(function, "__wrapped__", None), _IN_MODULE, None)
            return
        self.tokens.append(Identity(code))
        if not self._is_new(id(function)):
            return
        scope = Scope(in_model=False, names=_user_code.mentioned_names(code), objects_deep=0)
        self._walk((function.__defaults__, function.__kwdefaults__), scope, None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._place(Place(cell, None, False, (None, name)), scope)
        self._place(Place(function.__globals__, _user_code.global_names(code), False, None), scope)

    def _bound(self, function: Any, bound: Mapping[Any, Any], scope: Scope, path: Path) -> None:
        self._walk(function, scope, path)
        names = _names_in(function)
        inner = Scope(scope.in_model, names, scope.objects_deep)
        self.tokens.append(tuple(bound))
        self._items(bound.items(), inner, path)

    def _class(self, kind: type, names: frozenset[str] | None) -> None:
        self.tokens.append(kind)
        if not self._is_new((kind, names)):
            return
        scope = Scope(in_model=False, names=frozenset(), objects_deep=1)
        for base in kind.__mro__:
            if _user_code.is_user_module(base.__module__):
                members = [
                    (name, _function_in(member))
                    for name, member in vars(base).items()
                    if _may_run(name) and (names is None or name in names or name == "__call__")
                ]
                self._items(members, scope, (None, base.__name__))

    def _array(self, value: Any) -> bool:
        if not _foreign_random.is_numpy(value) or value.nbytes > LARGEST_ARRAY_BYTES:
            return False
        digest = hashlib.sha256(value.tobytes()).digest()
        self.tokens.append((str(value.dtype), value.shape, digest))
        return True

    def _object(self, value: Any, scope: Scope, path: Path) -> None:
        self.tokens.append(Identity(value))
        is_library = isinstance(value, types.ModuleType) and not _user_code.is_user_module(
            value.__name__
        )
        attributes = getattr(value, "__dict__", None)
        if is_library or type(attributes) is not dict or scope.objects_deep == MOST_OBJECTS_DEEP:
            return
        names = _with_methods(type(value), scope.names)
        if self._is_new((id(value), names)):
            self._class(type(value), names)
            inner = Scope(scope.in_model, names or frozenset(), scope.objects_deep + 1)
            self._place(Place(attributes, names, scope.in_model, path), inner)


def _may_run(name: str) -> bool:
    """Whether a class's member can take part in a step."""
    return name not in ("__init__", "__doc__", "__annotations__", "_abc_impl") and (
        not name.startswith("__") or name in ("__call__", "__getattr__", "__getitem__")
    )


def _function_in(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _names_in(function: Any) -> frozenset[str] | None:
    while isinstance(function, types.MethodType) or hasattr(function, "__wrapped__"):
        function = getattr(function, "__wrapped__", None) or function.__func__
    code = getattr(function, "__code__", None)
    return _user_code.mentioned_names(code) if isinstance(code, types.CodeType) else None


@functools.lru_cache(maxsize=1024)
def _with_methods(kind: type, names: frozenset[str] | None) -> frozenset[str] | None:
    """Adds the names that are mentioned by the methods and properties among `names`."""
    if names is None:
        return None
    found = set(names)
    pending = [*names, "__call__", "__getattr__", "__getitem__"]
    while pending:
        name = pending.pop()
        member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        member = _function_in(member)
        if isinstance(member, types.FunctionType):
            new = (_names_in(member) or frozenset()) - found
            found |= new
            pending += new
    return frozenset(found)
