"""recompute() and its variants. A region is one such call, and its replay is the second run."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch

from refleet import _native
from refleet._comm.group import Group, native_group
from refleet._errors import ReplayComplete
from refleet._recompute import compiled_blocks
from refleet._strategy import unknown_name
from refleet._support import host_rng, trees
from refleet._support.arguments import require_type

P = ParamSpec("P")
R = TypeVar("R")


class Region:
    """Runs and replays the user's function for the core. The C++ side is RegionFunction."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reentrant: bool,
        preserve_rng_state: bool,
    ) -> None:
        self._function = function
        # Where to look for compiled blocks.
        self.modules: object = function
        self._arguments: Any = (args, kwargs)
        self._reentrant = reentrant
        self._preserve_rng_state = preserve_rng_state
        self._host_rng = host_rng.global_states() if preserve_rng_state else None
        self.result: Any = None
        self.inputs: list[torch.Tensor] = [arg for arg in args if isinstance(arg, torch.Tensor)]
        # A replay gets copies of the containers as they are now, whatever the first run adds.
        self._template: Any = None
        if kwargs or len(self.inputs) < len(args):
            self.inputs = []
            self._template = trees.take_tensors((args, kwargs), self.inputs)
        # The core saves only an input's data, so its class and attributes are saved here.
        self._tensor_attributes = [
            (index, type(tensor), dict(vars(tensor)))
            for index, tensor in enumerate(self.inputs)
            if type(tensor) is not torch.Tensor or vars(tensor)
        ]

    def run(self) -> list[torch.Tensor]:
        (args, kwargs), self._arguments = self._arguments, None
        compiled_blocks.declare_writes([self.modules, *args])
        self.result = self._function(*args, **kwargs)
        if self._host_rng is not None and self._host_rng is host_rng.global_states():
            self._host_rng = None
        return self._outputs(self.result)

    def replay(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        for index, kind, attributes in self._tensor_attributes:
            # as_subclass() would add a node, which the first run's graph lacks.
            inputs[index].__class__ = kind
            vars(inputs[index]).update(attributes | vars(inputs[index]))
        args, kwargs = trees.fill(self._template, inputs) if self._template else (inputs, {})
        present = None
        if self._host_rng is not None:
            present = host_rng.States()
            self._host_rng.restore()
        try:
            return self._outputs(self._function(*args, **kwargs))
        except ReplayComplete:
            return []
        finally:
            if present is not None:
                present.restore()

    def name(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = getattr(function, "__wrapped__", function.func)
        return getattr(function, "__qualname__", type(function).__name__)

    def _outputs(self, result: Any) -> list[torch.Tensor]:
        if not self._reentrant:
            return []
        return [result] if isinstance(result, torch.Tensor) else trees.tensors_in(result)

    def start(self, offload: list[bool], partition: Group | None = None) -> Any:
        inputs, self.inputs = self.inputs, []
        group = native_group(partition, inputs[0].device) if partition and inputs else None
        outputs = _native.run_region(
            self, inputs, self._reentrant, self._preserve_rng_state, offload, group
        )
        # Let go of the result, or it would form a cycle: its graph holds this object.
        result, self.result = self.result, None
        if not outputs:
            return result
        if isinstance(result, torch.Tensor):
            return outputs[0]
        return trees.fill(trees.take_tensors(result, []), outputs)


def recompute(
    function: Callable[..., R],
    /,
    *args: Any,
    use_reentrant: bool = False,
    preserve_rng_state: bool = True,
    offload_indices: Sequence[int] = (),
    **kwargs: Any,
) -> R:
    """Returns `function(*args, **kwargs)`, but keeps none of its activations.

    Backward replays the function. Under `compile`, the call only marks its ops for recomputation.

    Args:
        function: Any callable or module.
        use_reentrant: True makes the call one autograd node, which rules out double backward.
        preserve_rng_state: Whether the replay draws the same random numbers.
        offload_indices: Positions of arguments whose tensors wait for the replay in host memory, or
            on the CPU in a temporary file.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    region = Region(function, args, kwargs, use_reentrant, preserve_rng_state)
    offload = _offloaded(args, len(region.inputs), offload_indices) if offload_indices else []
    return cast(R, region.start(offload))


def recompute_sequential(
    ctx: Mapping[str, Any], layers: Iterable[Callable[..., Any]], /, *args: Any
) -> Any:
    """Runs the layers in turn, recomputing them in chunks of `len(layers) // segments`.

    The last chunk takes the remainder and is not recomputed.

    Args:
        ctx: `segments` (by default about the square root of the number of layers),
            `preserve_rng_state` and `use_reentrant`.
        layers: A Sequential, or any modules or callables. The first takes `args`, and each of the
            others the result before it.
    """
    _require_keys(ctx, ("segments", "preserve_rng_state", "use_reentrant"))
    options = dict(ctx)
    segments = options.pop("segments", None)
    if segments is not None and type(segments) is not int:
        raise TypeError(f"segments must be an int, not {segments!r}")
    listed = list(layers)
    first = 0
    for end in _native.chunk_ends(len(listed), segments):
        args = (recompute(functools.partial(_chunk, listed[first:end]), *args, **options),)
        first = end
    return _chunk(listed[first:], *args)


def recompute_hybrid(
    ctx: Mapping[str, Any], function: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R:
    """`recompute` for a function that a group's ranks run together. It is always reentrant.

    Args:
        ctx: `mp_group`, a Group or a ProcessGroup; `offload`, to offload every input; `partition`,
            for each rank to keep one slice of each input, which must be the same on all of them.
    """
    _require_keys(ctx, ("mp_group", "offload", "partition"))
    group = ctx.get("mp_group")
    if group is None:
        raise ValueError("ctx needs an mp_group: a group from init(), or a ProcessGroup")
    group = group if isinstance(group, Group) else Group(group)
    region = Region(function, args, kwargs, reentrant=True, preserve_rng_state=True)
    offload = [bool(ctx.get("offload"))] * len(region.inputs)
    return cast(R, region.start(offload, group if ctx.get("partition") else None))


def exclude_ops_in_recompute(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps `function` so that its results are kept, even inside a region that is recomputed.

    It has an effect only under `compile`.
    """
    excluded = functools.update_wrapper(_Excluded(_call_excluded, function), function, updated=())
    return cast(Callable[P, R], excluded)


class _Excluded(functools.partial[Any]):
    """Unlike a closure, it follows a module into a copy or a pickle. Pickles hold its name."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, by which that would be pickled.
        name = vars(self).get("__qualname__", "")
        named: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        return name if named is self else (exclude_ops_in_recompute, self.args)


def _call_excluded(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    with contextlib.closing(_native.exclude_ops()):
        return function(*args, **kwargs)


def _chunk(layers: list[Callable[..., Any]], *args: Any) -> Any:
    for layer in layers:
        args = (layer(*args),)
    return args[0]


def _offloaded(args: tuple[Any, ...], input_count: int, indices: Sequence[int]) -> list[bool]:
    positions = [position for position, arg in enumerate(args) for _ in trees.tensors_in(arg)]
    by_keyword = [False] * (input_count - len(positions))
    return _native.select_offloaded(positions, len(args), list(indices)) + by_keyword


def _require_keys(ctx: Mapping[str, Any], known: tuple[str, ...]) -> None:
    require_type(ctx, Mapping, f"ctx must be a dict with keys from {known}")
    for key in ctx:
        if key not in known:
            raise ValueError(unknown_name(key, known, "key of ctx"))
