"""Tells FSDP's models and tensors from plain ones, without importing it."""

import sys
from collections.abc import Iterable

import torch

from refleet import _native


def is_managed(module: torch.nn.Module) -> bool:
    """Whether either version of FSDP manages the module itself."""
    return "_is_fsdp_managed_module" in vars(module)


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor, as FSDP2's parameters and their gradients are."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def require_no_fsdp(models: Iterable[torch.nn.Module], allows_second: bool = False) -> None:
    """Raises ValueError if FSDP manages any part of the models."""
    modules = [module for model in models for module in model.modules()]
    is_first = any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)
    if is_first or (not allows_second and any(map(is_managed, modules))):
        _native.refuse_fsdp()
