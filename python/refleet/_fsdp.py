"""Keeps FSDP's models away from `compile`. A budget's scope has no model, and notices its hooks."""

from collections.abc import Iterable

import torch

from refleet import _native


def require_no_fsdp(models: Iterable[torch.nn.Module]) -> None:
    """Raises ValueError if either version of FSDP manages any part of the models."""
    modules = (module for model in models for module in model.modules())
    if any("_is_fsdp_managed_module" in vars(module) for module in modules):
        _native.refuse_fsdp()
