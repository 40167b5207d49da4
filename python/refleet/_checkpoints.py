"""Tells a capture where the modules that a strategy names as checkpoints end."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from refleet import _native


def find(
    models: Sequence[torch.nn.Module], names: Sequence[str]
) -> list[tuple[str, torch.nn.Module]]:
    """Raises ValueError, with the nearest name, for one that no model has."""
    if not names:
        return []
    modules = [named for model in models for named in model.named_modules(remove_duplicate=False)]
    _native.require_known(list(names), [name for name, _ in modules], "module of the model")
    return [(name, module) for name, module in modules if name in names]


@contextlib.contextmanager
def reported(models: Sequence[torch.nn.Module], names: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, module in find(models, names):
            hooks.enter_context(module.register_forward_hook(functools.partial(_reach, name)))
        yield


def _reach(name: str, *_: object) -> None:
    _native.reach_checkpoint(name)
