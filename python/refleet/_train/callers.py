"""Finds which of torch's tools is calling the optimizer, for those that do not say so."""

import inspect
from collections.abc import Iterator
from types import FrameType

import torch


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_grad_scaler() -> torch.amp.GradScaler | None:
    """torch has deprecated the argument by which a scaler passes itself to `step`."""
    for frame in _frames():
        if frame.f_code is torch.amp.GradScaler.step.__code__:
            scaler: torch.amp.GradScaler = frame.f_locals["self"]
            return scaler
    return None


def is_called_by_distributed_checkpoint() -> bool:
    return any(
        str(frame.f_globals.get("__name__")).startswith("torch.distributed.checkpoint.")
        for frame in _frames()
    )
