"""Tells the core when a CUDA graph is used, which no op shows."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from refleet import _native


def _announced(method: Callable[..., Any], listener: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announced(*args: Any, **kwargs: Any) -> Any:
        listener()
        return method(*args, **kwargs)

    return announced


def announce_graphs_of(kind: Any) -> None:
    # In a torch for the CPU, the class is empty.
    if hasattr(kind, "replay"):
        kind.replay = _announced(kind.replay, _native.before_graph_replay)
        kind.capture_begin = _announced(kind.capture_begin, _native.before_graph_recording)


@functools.cache
def announce() -> None:
    """For good. It changes the base class, so that methods that are already bound count too."""
    announce_graphs_of(torch.cuda.CUDAGraph.__mro__[1])
