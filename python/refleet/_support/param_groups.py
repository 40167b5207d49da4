"""Walks the parameter groups of an optimizer, or of its state dict."""

from typing import Any

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def keys_in(
    state_dict: dict[str, Any], optimizer: torch.optim.Optimizer
) -> list[tuple[torch.Tensor, Any]]:
    """Each of the optimizer's parameters, with the key that it has in the state dict."""
    groups = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
    return [
        pair for own, saved in groups for pair in zip(own["params"], saved["params"], strict=True)
    ]
