"""Records the Python state that a step can depend on.

Every call walks the state again. That finds the step's weights and generators, and the places to
restore if it fails. It also describes the state as tokens. With `verify_every` a program runs
without the step's code, and so other tokens select another program.
"""

import collections
import functools
import hashlib
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch

from refleet._compile.places import Path, Place
from refleet._support import host_rng, user_code
from refleet._support.trees import plain_token

# Past these limits, only a value's identity is guarded, and not its contents.
_MAX_CONTAINER_SIZE = 4096
_MAX_ARRAY_BYTES = 16 << 20
_MAX_OBJECT_DEPTH = 6
_MAX_PATH_DEPTH = 100

_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]
_OWN_TOKENS = frozenset({type(None), str, int})
_CONTAINERS = (dict, list, set, collections.deque)
_BUILT_IN_COLLECTIONS = frozenset({*_CONTAINERS, tuple, frozenset, collections.OrderedDict})
# What torch calls by name, so that the user's code need not mention it.
CALLED_BY_TORCH = frozenset({"forward", "backward", "setup_context"})


class Identity:
    """Compares by identity, and keeps the object's id from being used again."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.target is self.target


class Scope(NamedTuple):
    """How a value was reached."""

    in_model: bool
    # Library code reads a module's config, so all its attributes matter, named or not.
    whole_objects: bool
    object_depth: int


_IN_MODULE = Scope(in_model=True, whole_objects=True, object_depth=0)
_ARGUMENT = Scope(in_model=False, whole_objects=True, object_depth=0)
_OUTSIDE = Scope(in_model=False, whole_objects=False, object_depth=0)


class StateGuards:
    """Walks the models, and the closures and globals of the user's functions.

    Of other objects it follows the attributes in `names`. Two walks with equal tokens list their
    tensors and places in the same order.
    """

    def __init__(
        self,
        models: Iterable[torch.nn.Module],
        loss_fn: object,
        arguments: list[Any],
        argument_tensors: list[torch.Tensor],
        names: frozenset[str],
    ) -> None:
        self.tokens: list[object] = []
        self.tensors: list[torch.Tensor] = []
        # The parameters and buffers among those.
        self.weights: list[torch.Tensor] = []
        self.generators: list[torch.Generator] = []
        self.host_generators: list[Any] = []
        self.places: list[Place] = []
        # Every name in the code that the walk found. If `names` lacks any, walk again with them.
        self.mentioned: set[str] = set()
        self.names = names
        self.has_lazy_tensors = False
        self._seen: dict[object, int] = {}
        self._depth = 0
        for model in models:
            self._walk(model, _IN_MODULE, (None, "model"))
        for argument in arguments:
            self._walk(argument, _ARGUMENT, None)
        for tensor in argument_tensors:
            self._tensor_settings(tensor)
            # A library may read any of its attributes, and the step may add some.
            self._place(Place(vars(tensor), None, True, (None, "arguments")), _ARGUMENT)
        for root in (loss_fn, *_GLOBAL_HOOKS):
            self._walk(root, _OUTSIDE, None)

    @classmethod
    def collect(
        cls,
        models: list[torch.nn.Module],
        loss_fn: object,
        arguments: list[Any],
        argument_tensors: list[torch.Tensor],
        names: frozenset[str] = CALLED_BY_TORCH,
    ) -> Self:
        """Walks until its `names` include every name that the code mentions."""
        while True:
            guards = cls(models, loss_fn, arguments, argument_tensors, names)
            if guards.mentioned <= names:
                return guards
            names |= guards.mentioned

    def _walk(self, value: Any, scope: Scope, path: Path) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(value, path)
        elif (token := plain_token(value)) is not None:
            self.tokens.append(token)
        elif self._depth == _MAX_PATH_DEPTH:
            self.tokens.append(Identity(value))
        else:
            self._depth += 1
            self._composite(value, scope, path)
            self._depth -= 1

    def _composite(self, value: Any, scope: Scope, path: Path) -> None:
        if isinstance(value, torch.nn.Module):
            self._module(value, path)
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            self._collection(value, scope, path)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._walk(value.__func__, scope, path)
            self._walk(value.__self__, scope._replace(whole_objects=False), path)
        elif isinstance(value, functools.partial):
            self._walk((value.func, value.args, value.keywords), scope, path)
        elif isinstance(value, type):
            self._class(value, self.names, is_constructed=True)
        elif isinstance(value, weakref.ref):
            self.tokens.append(weakref.ref)
        elif isinstance(value, torch.Generator):
            self.tokens.append(Identity(value))
            self.generators.append(value)
        elif host_rng.is_generator(value):
            self.host_generators.append(value)
        elif host_rng.is_numpy(value) and value.nbytes <= _MAX_ARRAY_BYTES:
            digest = hashlib.sha256(value.tobytes()).digest()
            self.tokens.append((str(value.dtype), value.shape, digest))
        else:
            self._object(value, scope, path)

    def _is_new(self, key: object) -> bool:
        count = len(self._seen)
        self.tokens.append(self._seen.setdefault(key, count))
        return len(self._seen) > count

    def _module(self, module: torch.nn.Module, path: Path) -> None:
        if self._is_new(id(module)):
            # A scripted module keeps this flag outside its __dict__.
            self.tokens.append(module.training)
            self._class(type(module), None)
            self._place(Place(vars(module), None, True, path), _IN_MODULE)

    def _tensor(self, tensor: torch.Tensor, path: Path) -> None:
        self.tensors.append(tensor)
        if isinstance(tensor, torch.nn.Parameter) or (
            path and path[0] and path[0][1] == "_buffers"
        ):
            self.weights.append(tensor)
        if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
            self.has_lazy_tensors = True
            return
        self._tensor_settings(tensor)
        self._extra_attributes(tensor, path)

    def _tensor_settings(self, tensor: torch.Tensor) -> None:
        self.tokens.append((type(tensor), tensor.is_leaf and tensor.grad_dtype))
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            if hooks:
                self._walk(tuple(hooks.values()), _IN_MODULE, None)

    def _extra_attributes(self, value: object, path: Path) -> None:
        attributes = getattr(value, "__dict__", None)
        if attributes and not self.names.isdisjoint(attributes) and self._is_new(id(attributes)):
            self._place(Place(attributes, self.names, False, path), _OUTSIDE)

    def _collection(self, value: Any, scope: Scope, path: Path) -> None:
        if type(value) not in _BUILT_IN_COLLECTIONS:
            self._class(type(value), self.names)
        if len(value) > _MAX_CONTAINER_SIZE and not scope.in_model:
            self.tokens.append(Identity(value))
        elif not isinstance(value, _CONTAINERS):
            self.tokens.append((type(value), len(value)))
            self._items(enumerate(value), scope, path)
        elif self._is_new(id(value)):
            self._place(Place(value, None, scope.in_model, path), scope)
            self._extra_attributes(value, path)

    def _place(self, place: Place, scope: Scope) -> None:
        self.places.append(place)
        entries = place.read()
        self.tokens.append(tuple(entries))
        self._items(entries.items(), scope, place.path)

    def _items(self, items: Iterable[tuple[Any, Any]], scope: Scope, path: Path) -> None:
        # This runs at every step, and most of a module's attributes are flags or empty dicts.
        tokens = self.tokens
        for key, item in items:
            kind = type(item)
            if kind in _OWN_TOKENS:
                tokens.append(item)
            elif kind is bool:
                tokens.append((bool, item))
            elif kind is collections.OrderedDict and not item and scope.in_model:
                tokens.append(kind)
                self.places.append(tuple.__new__(Place, (item, None, True, (path, key))))
            else:
                self._walk(item, scope, (path, key))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_users = user_code.is_user_file(code.co_filename)
        self.tokens.append(Identity(code if is_users else function))
        if not self._is_new(id(function)):
            return
        if not is_users:
            self._walk(getattr(function, "__wrapped__", None), _OUTSIDE, None)
            return
        self.mentioned |= user_code.mentioned_names(code)
        self._walk((function.__defaults__, function.__kwdefaults__), _OUTSIDE, None)
        self._extra_attributes(function, (None, function.__name__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._place(Place(cell, None, False, (None, name)), _OUTSIDE)
        names = user_code.global_names(code)
        self._place(Place(function.__globals__, names, False, None), _OUTSIDE)
        for module in user_code.modules_imported_in(function):
            self._walk(module, _OUTSIDE, (None, module.__name__))

    def _class(
        self, kind: type, names: frozenset[str] | None, is_constructed: bool = False
    ) -> None:
        self.tokens.append(kind)
        if not self._is_new((kind, names, is_constructed)):
            return
        for base in kind.__mro__:
            if user_code.is_user_module(base.__module__):
                members = user_code.members_that_may_run(base, names, is_constructed)
                self._items(members, _OUTSIDE, (None, base.__name__))

    def _object(self, value: Any, scope: Scope, path: Path) -> None:
        kind: Any = type(value)
        is_module = isinstance(value, types.ModuleType)
        is_users = user_code.is_user_module(value.__name__ if is_module else kind.__module__)
        # A batch of the user's own class is a new object at every step.
        if not (scope is _ARGUMENT and is_users and hasattr(value, "__dict__")):
            self.tokens.append(Identity(value))
        if (is_module and not is_users) or scope.object_depth == _MAX_OBJECT_DEPTH:
            return
        # A model may hold its own compiled step, whose caches change at every call.
        if getattr(kind, "_is_opaque_to_guards", False):
            return
        is_whole = scope.whole_objects and not isinstance(value, torch.optim.Optimizer)
        if not self._is_new((id(value), is_whole)):
            return
        self._class(kind, self.names)
        names = None if is_whole else user_code.with_library_names(kind, self.names)
        inner = Scope(scope.in_model, whole_objects=False, object_depth=scope.object_depth + 1)
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            self._place(Place(attributes, names, scope.in_model, path), inner)
        self._items(user_code.slots_of(value, names), inner, path)
