"""Checks and converts arguments that several public functions share."""

from collections.abc import Iterable
from typing import Any

import torch


def require_type(value: object, kind: Any, requirement: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{requirement}, not {type(value).__name__}")


def as_list(model: Any) -> list[torch.nn.Module]:
    is_list = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
    models = list(model) if is_list else [model]
    for item in models:
        require_type(item, torch.nn.Module, "model must be a torch.nn.Module or a list of them")
    return models


def device_of(optimizer: torch.optim.Optimizer | None) -> torch.device:
    groups = [] if optimizer is None else optimizer.param_groups
    return next((each.device for group in groups for each in group["params"]), torch.device("cpu"))


def plain_name(name: str) -> str:
    """A parameter's name as it would be without torch.compile's wrappers."""
    return name.replace("_orig_mod.", "")
