"""The `model` argument: a module, or several."""

from collections.abc import Iterable
from typing import Any, cast

import torch


def as_list(model: object) -> list[torch.nn.Module]:
    is_list = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
    models: list[Any] = list(cast(Iterable[Any], model)) if is_list else [model]
    for item in models:
        if not isinstance(item, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, not {type(item).__name__}"
            )
    return models


def plain_name(name: str) -> str:
    """As it would be without torch.compile's wrappers."""
    return name.replace("_orig_mod.", "")
