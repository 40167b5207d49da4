"""Makes eager forwards recompute what leads up to the modules that a strategy names."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from refleet import _checkpoints, _native
from refleet._key_value_caches import rewinding_caches
from refleet._recompute import Region

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclasses.dataclass(eq=False, repr=False)
class _Forward:
    """Stands as one module's `forward`.

    Unlike a closure, it follows the module into a copy or a pickle. Calls never change it, since a
    compiled step would take that for a changed model.
    """

    module: Module
    # A `forward` that the instance already had.
    replaced: Callable[..., Any] | None
    offload: bool
    # Why the settings cannot be followed outside a program.
    objection: str | None
    # The checkpoint that the module leads up to, if it is recomputed.
    segment: str | None = None
    is_checkpoint: bool = False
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
        region = Region(function, args, kwargs, reentrant=False, preserve_draws=True)
        region.modules = modules
        with contextlib.ExitStack() as settings:
            if self.offload:
                settings.callback(_native.OffloadedRegions().close)
            return region.start(True, [], None)

    def remove(self) -> None:
        # Another library may have wrapped it since, and will go on calling it.
        self.segment, self.joins_layers = None, False
        if _forward_of(self.module) is self:
            del vars(self.module)["forward"]
            if self.replaced is not None:
                vars(self.module)["forward"] = self.replaced


def find_checkpoints(models: Sequence[Module], configs: Mapping[str, Any]) -> dict[Module, str]:
    """The named modules, with their names. Raises if one cannot be recomputed."""
    names: dict[Module, str] = {}
    for name, module in _checkpoints.find(models, configs["checkpoints"]):
        _require_python_forward(name, module)
        names.setdefault(module, name)
    return names


def install(models: Sequence[Module], configs: Mapping[str, Any]) -> None:
    """Applies `recompute_configs` in place of any earlier ones, or raises and changes nothing."""
    names = find_checkpoints(models, configs)
    seen: set[Module] = set()
    modules = [module for model in models for module in _children_first(model, seen)]
    checkpoints = [module for module in modules if module in names]
    recomputed = {
        module: names[module]
        for position, module in enumerate(checkpoints)
        if position not in configs["no_recompute_segments"]
    }
    offload, objection = configs.get("enable_offload", False), _objection(configs, len(checkpoints))

    for module in modules:
        if earlier := _forward_of(module):
            earlier.remove()

    forwards: dict[Module, _Forward] = {}

    def override(module: Module) -> _Forward:
        if module not in forwards:
            forwards[module] = _Forward(module, vars(module).get("forward"), offload, objection)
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


def _require_python_forward(name: str, module: Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            f'recompute_configs names "{name}", which is scripted. Name a module that is not.'
        )
    if type(module).forward is Module.forward and "forward" not in vars(module):
        raise ValueError(
            f'recompute_configs names "{name}", a {type(module).__name__}, which has no forward. '
            "Name the modules inside it."
        )


def _objection(configs: Mapping[str, Any], segments: int) -> str | None:
    """A program may have use for these settings, so only an eager forward raises it."""
    if any(pattern.get("num", 0) != 0 for pattern in configs["refined_ops_patterns"]):
        return (
            "refined_ops_patterns keep single ops of a segment, which an eager forward cannot do. "
            "Run the step through compile(), or remove the patterns."
        )
    for position in configs["no_recompute_segments"]:
        if not 0 <= position < segments:
            return (
                f"no_recompute_segments has {position}, but the checkpoints make {segments} "
                "segments, counted from 0"
            )
    return None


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
    """A layer with hooks is a region by itself, so that they stay outside and fire once."""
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
    if not forwards:
        return value
    modules = [forward.module for forward in forwards]
    return forwards[-1].recompute(functools.partial(_run_in_turn, forwards), modules, (value,), {})


def _run_in_turn(forwards: list[_Forward], value: Any) -> Any:
    for forward in forwards:
        value = forward.run(value)
    return value
