"""Finds which of torch's tools is calling the optimizer, for those that do not say so."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_grad_scaler() -> tuple[torch.amp.GradScaler, Any] | None:
    """The scaler whose `step` is running, and its optimizer, which may be a wrapper of ours.

    torch has deprecated the argument by which a scaler passes itself to the optimizer.
    """
    for frame in _frames():
        code = frame.f_code
        if code.co_name == "step" and code.co_argcount >= 2:
            scaler, optimizer = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if isinstance(scaler, torch.amp.GradScaler):
                return scaler, optimizer
    return None


def is_called_by_distributed_checkpoint() -> bool:
    return any(
        str(frame.f_globals.get("__name__")).startswith("torch.distributed.checkpoint.")
        for frame in _frames()
    )
