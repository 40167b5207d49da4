"""Applies a strategy's checkpoints: modules whose outputs are kept, named in `recompute_configs`.

A segment is what leads up to one checkpoint, and is recomputed. A capture only needs to be told
where checkpoints end. For eager code, we replace the `forward` of each module in a segment.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from refleet import _native
from refleet._recompute.key_value_caches import rewinding_caches
from refleet._recompute.region import Region

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclasses.dataclass(eq=False, repr=False)
class _Forward:
    """Replaces one module's `forward`. Pickles of models hold this class's name and fields.

    Unlike a closure, it follows the module into a copy or a pickle. Calls never change it, since a
    compiled step would take that for a changed model.
    """

    module: Module
    # A `forward` that the instance already had.
    replaced: Callable[..., Any] | None
    offload: bool
    # The error to raise at an eager forward, if only a compiled step can follow the settings.
    objection: str | None
    # The checkpoint that the module leads up to, if it is recomputed.
    segment: str | None = None
    is_checkpoint: bool = False
    # Whether the module is a Sequential whose consecutive layers share regions.
    joins_layers: bool = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _native.is_capturing():
            return self.__wrapped__(*args, **kwargs)
        if self.segment is None:
            return self.run(*args, **kwargs)
        return self.recompute(self.run, [self.module], args, kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.joins_layers:
            return _run_sequential(self.module, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def recompute(
        self,
        function: Callable[..., Any],
        modules: list[Module],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self.objection:
            raise ValueError(self.objection)
        function, args, kwargs = rewinding_caches(function, args, kwargs)
        function.__qualname__ = f"checkpoint {self.segment}"
        region = Region(function, args, kwargs, reentrant=False, preserve_rng_state=True)
        region.modules = modules
        offload = contextlib.closing(_native.offload_regions()) if self.offload else None
        with offload or contextlib.nullcontext():
            return region.start([])

    def remove(self) -> None:
        # Another library may have wrapped it since, and will go on calling it.
        self.segment, self.joins_layers = None, False
        if _forward_of(self.module) is self:
            del vars(self.module)["forward"]
            if self.replaced is not None:
                vars(self.module)["forward"] = self.replaced


def find(models: Sequence[Module], names: Sequence[str]) -> list[tuple[str, Module]]:
    """The named modules. Raises ValueError, with a suggestion, for a name that no model has."""
    if not names:
        return []
    modules = [named for model in models for named in model.named_modules(remove_duplicate=False)]
    _native.require_known(list(names), [name for name, _ in modules], "module of the model")
    return [(name, module) for name, module in modules if name in names]


@contextlib.contextmanager
def reported_to_capture(models: Sequence[Module], names: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, module in find(models, names):
            hook = functools.partial(lambda name, *_: _native.reach_checkpoint(name), name)
            hooks.enter_context(module.register_forward_hook(hook))
        yield


def find_for_eager(models: Sequence[Module], names: Sequence[str]) -> dict[Module, str]:
    """As `find`, but also raises for a module whose `forward` cannot be replaced."""
    found: dict[Module, str] = {}
    for name, module in find(models, names):
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                f'recompute_configs names "{name}", which is scripted. Name a module that is not.'
            )
        if type(module).forward is Module.forward and "forward" not in vars(module):
            raise ValueError(
                f'recompute_configs names "{name}", a {type(module).__name__}, which has no '
                "forward. Name the modules inside it."
            )
        found.setdefault(module, name)
    return found


def install(models: Sequence[Module], configs: Mapping[str, Any]) -> None:
    """Applies `recompute_configs` in place of any earlier ones, or raises and changes nothing."""
    names = find_for_eager(models, configs["checkpoints"])
    seen: set[Module] = set()
    modules = [module for model in models for module in _children_first(model, seen)]
    checkpoints = [module for module in modules if module in names]
    chosen, error = _native.choose_segments(
        len(checkpoints), configs["no_recompute_segments"], "the checkpoints make"
    )
    recomputed = {module: names[module] for module in itertools.compress(checkpoints, chosen)}
    if any(pattern.get("num", 0) != 0 for pattern in configs["refined_ops_patterns"]):
        error = (
            "refined_ops_patterns keep single ops of a segment, which an eager forward cannot do. "
            "Run the step through compile(), or remove the patterns."
        )
    offload = configs.get("enable_offload", False)

    for module in modules:
        if earlier := _forward_of(module):
            earlier.remove()

    forwards: dict[Module, _Forward] = {}

    def override(module: Module) -> _Forward:
        if module not in forwards:
            forwards[module] = _Forward(module, vars(module).get("forward"), offload, error or None)
        return forwards[module]

    for module in checkpoints:
        override(module).is_checkpoint = True
        override(module).segment = recomputed.get(module)
    for module in filter(_is_plain_sequential, modules):
        for layer, checkpoint in _layers_before_checkpoints(module, names):
            if checkpoint in recomputed:
                override(layer).segment = recomputed[checkpoint]
                override(module).joins_layers = True
    for module, forward in forwards.items():
        vars(module)["forward"] = forward


def _children_first(module: Module, seen: set[Module]) -> Iterator[Module]:
    """The order in which modules end, if they run as they were defined."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _is_plain_sequential(module: Module) -> bool:
    return (
        isinstance(module, torch.nn.Sequential)
        and type(module).forward is torch.nn.Sequential.forward
        and "forward" not in vars(module)
    )


def _layers_before_checkpoints(
    layers: Any, checkpoints: Mapping[Module, str]
) -> Iterator[tuple[Module, Module]]:
    waiting: list[Module] = []
    for layer in layers:
        if layer in checkpoints:
            yield from ((earlier, layer) for earlier in waiting)
        if any(inner in checkpoints for inner in layer.modules()):
            waiting = []
        elif not isinstance(layer, torch.jit.ScriptModule):
            waiting.append(layer)


def _forward_of(module: Module) -> _Forward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, _Forward) else None


def _call_is_only_forward(layer: Module) -> bool:
    return (
        type(layer).__call__ is Module.__call__
        and layer._compiled_call_impl is None
        and not any(
            getattr(layer, hooks) or getattr(torch.nn.modules.module, "_global" + hooks)
            for hooks in _HOOKS
        )
    )


def _run_sequential(layers: Any, input: Any) -> Any:
    """Runs a Sequential. A layer with hooks gets its own region, so that they fire only once."""
    joined: list[_Forward] = []
    for layer in layers:
        forward = _forward_of(layer)
        if forward and forward.segment is not None and _call_is_only_forward(layer):
            joined.append(forward)
            if forward.is_checkpoint:
                input, joined = _recompute_joined(joined, input), []
        else:
            input, joined = _recompute_joined(joined, input), []
            input = layer(input)
    return _recompute_joined(joined, input)


def _recompute_joined(forwards: list[_Forward], value: Any) -> Any:
    def run_in_turn(value: Any) -> Any:
        for forward in forwards:
            value = forward.run(value)
        return value

    modules = [forward.module for forward in forwards]
    return forwards[-1].recompute(run_in_turn, modules, (value,), {}) if forwards else value
