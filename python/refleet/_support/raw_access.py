"""Computes a deferred tensor before Python code takes its memory, as a Triton launch does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from refleet import _native

# These call no op, so the tensor's dispatch key does not show them.
_METHODS = ("data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__")


@functools.cache
def hook_raw_access() -> None:
    """Patches torch.Tensor once and for good, since deferred tensors may outlive their budget."""

    def hooked(method: Callable[..., Any]) -> Callable[..., Any]:
        reader = f"{method.__name__}()"

        @functools.wraps(method)
        def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                _native.compute_deferred(tensor, reader)
            return method(tensor, *args, **kwargs)

        return call

    for name in _METHODS:
        if hasattr(torch.Tensor, name):
            setattr(torch.Tensor, name, hooked(getattr(torch.Tensor, name)))
