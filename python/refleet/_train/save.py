"""save() and load(): collects and restores the state. The core reads and writes the file."""

import os
import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from refleet import _native
from refleet._comm.group import Group, as_group, device_for, native_group
from refleet._support.arguments import as_list, device_of, plain_name, require_type
from refleet._support.param_groups import keys_in
from refleet._train.cut_tensors import CutTensors, like
from refleet._train.distributed_optimizer import DistributedOptimizer
from refleet._train.plain_optimizers import loading
from refleet._train.plain_values import from_plain, to_plain

_NARROW_INTEGERS = [
    getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)
]


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module | Iterable[torch.nn.Module],
    optimizer: torch.optim.Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
    *,
    group: "Group | dist.ProcessGroup | None" = None,
) -> None:
    """Saves all that a run needs to resume bit for bit. Every rank must call it.

    A failure or a kill leaves the old state whole.

    Args:
        path: A folder. It gets one file, `state.safetensors`, in place of the one there.
        model: The module, or modules.
        optimizer: Any optimizer, or one from `distributed_optimizer`.
        extra: More to save for this rank: nested tensors, arrays, numbers and text.
        group: The ranks. By default a distributed optimizer's, or else those of `init`.
    """
    whole = _as_one(model)
    ranks = _ranks(whole, optimizer, group, loads=False)

    def collect() -> tuple[Any, ...]:
        require_type(extra, Mapping | None, "extra must be a dict")
        cuts = CutTensors(_group_of(optimizer, group).rank)
        state = None if optimizer is None else optimizer.state_dict()
        generators: dict[str, Any] = {"python": random.getstate()}
        if "numpy" in sys.modules:
            generators["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
        return (
            _state_of(whole, cuts),
            *_describe(optimizer, cuts),
            tree_map(cuts.to_local, to_plain(state, "the optimizer's state")),
            to_plain(generators, "the generators"),
            to_plain(extra or {}, "extra"),
            *_shards(optimizer, cuts),
        )

    _native.save_state(path, *ranks, collect)


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module | Iterable[torch.nn.Module],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    group: "Group | dist.ProcessGroup | None" = None,
) -> dict[str, Any]:
    """Restores what `save` wrote, and returns this rank's `extra`. It runs no code from the file.

    With an optimizer, every rank must call it, and a sharded job may have another number of ranks
    than the saved one. With none, it loads only the model and `extra` of rank 0, on any number of
    ranks. The arguments mean what they do for `save`.

    Raises:
        ValueError: The state is missing or damaged, or does not fit. Nothing has been changed.
    """
    whole, result = _as_one(model), {}

    def present() -> tuple[Any, ...]:
        cuts = CutTensors(None)
        weights = _state_of(whole, cuts)
        weights.update((name, None) for name in _resizable_buffers(whole) if name in weights)
        return weights, *_describe(optimizer, cuts), None, None, None, *_shards(optimizer, cuts)

    def apply(weights: Any, optimizer_state: Any, generators: Any, extra: Any) -> None:
        result.update(from_plain(extra))
        weights, generators = from_plain(weights), from_plain(generators)
        # Fill the model's own state dict, which has versions: modules would upgrade one without.
        named = whole.state_dict()
        if optimizer is not None:
            with loading(optimizer):
                _load_optimizer(optimizer, from_plain(optimizer_state))
        named.update({name: _loadable(weights[plain_name(name)], named[name]) for name in named})
        whole.load_state_dict(named)
        if generators is not None:
            random.setstate(generators["python"])
            if "numpy" in generators:
                sys.modules["numpy"].random.set_state(generators["numpy"])

    ranks = _ranks(whole, optimizer, Group() if optimizer is None else group, loads=True)
    _native.load_state(path, *ranks, present, apply)
    return result


def _as_one(model: object) -> torch.nn.Module:
    models = [_unwrapped(each) for each in as_list(model)]
    return models[0] if len(models) == 1 else torch.nn.ModuleList(models)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Removes DDP's and torch.compile's wrappers, so that saved names do not depend on them."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _state_of(model: torch.nn.Module, cuts: CutTensors) -> Any:
    state = {plain_name(name): cuts.to_local(value) for name, value in model.state_dict().items()}
    return to_plain(state, "the model's state")


def _resizable_buffers(model: torch.nn.Module) -> list[str]:
    """Buffers of modules with their own loading code, such as quantization's observers."""
    return [
        plain_name(name)
        for path, module in model.named_modules()
        if type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        and not isinstance(module, torch.nn.modules.batchnorm._NormBase)
        for name, _ in module.named_buffers(path, recurse=False)
    ]


def _loadable(saved: Any, present: Any) -> Any:
    """torch cannot copy its integers of 1 to 7 bits, so those are put in place as bytes."""
    dtype = getattr(saved, "dtype", None)
    if dtype not in _NARROW_INTEGERS or getattr(present, "dtype", None) != dtype:
        return like(present, saved)
    present.view(torch.uint8).copy_(saved.view(torch.uint8))
    return present


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    keys = keys_in(state, optimizer)
    for weight, key in keys:
        if key in state["state"]:
            state["state"][key] = like(weight, state["state"][key])
    if isinstance(optimizer, DistributedOptimizer) and "refleet" in state:
        weights = {name: weight for name, weight, _ in optimizer._core.weights()}
        for name, value in state["refleet"].items():
            state["refleet"][name] = like(weights.get(name.split(".", 2)[-1]), value)
    optimizer.load_state_dict(state)
    optimizer.zero_grad()
    # Undo torch's cast of nearly all state to its parameter's dtype.
    for weight, key in keys:
        for name, saved in state["state"].get(key, {}).items():
            loaded = optimizer.state[weight].get(name)
            if torch.is_tensor(saved) and torch.is_tensor(loaded):
                optimizer.state[weight][name] = (
                    loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
                )


def _group_of(optimizer: Any, group: Any) -> Group:
    is_own = group is None and isinstance(optimizer, DistributedOptimizer)
    return as_group(optimizer._group if is_own else group)


def _ranks(
    model: torch.nn.Module, optimizer: Any, group: Any, loads: bool
) -> tuple[_native.Group, torch.device]:
    require_type(optimizer, torch.optim.Optimizer | None, "optimizer must be a torch Optimizer")
    if isinstance(optimizer, DistributedOptimizer):
        optimizer._core.handshake_for_state(loads)
    group, device = _group_of(optimizer, group), device_of(optimizer)
    if device.type == "cpu":
        device = device_for(group, model.parameters())
    return native_group(group, device), device


def _shards(optimizer: torch.optim.Optimizer | None, cuts: CutTensors) -> tuple[Any, ...]:
    core = optimizer._core if isinstance(optimizer, DistributedOptimizer) else None
    return core, cuts.found, cuts.shards


def _describe(
    optimizer: torch.optim.Optimizer | None, cuts: CutTensors
) -> tuple[str, list[str], list[Any]]:
    if optimizer is None:
        return "", [], []
    groups = [list(map(cuts.to_local, group["params"])) for group in optimizer.param_groups]
    if isinstance(optimizer, DistributedOptimizer):
        return optimizer._adapter.name, optimizer.applied(), groups
    return type(optimizer).__name__, [], groups
