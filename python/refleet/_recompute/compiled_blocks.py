"""Tells a recomputed region which buffers torch.compile's kernels may write without an op."""

import functools
import sys
import types
from typing import Any

import torch

# Covers running statistics, but not masks and tables, which a region would needlessly copy.
_LARGEST_BYTES = 64 << 10


def declare_writes(function: object) -> None:
    """Copies each buffer onto itself, so that the region restores it for the replay."""
    dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is None:
        return
    buffers = {
        buffer
        for module in _modules_in(function)
        for block in module.modules()
        if block._compiled_call_impl is not None or isinstance(block, dynamo.OptimizedModule)
        for buffer in block.buffers()
        if type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and buffer.is_contiguous()
        and not buffer.requires_grad
        and not buffer.is_inference()
        and buffer.nbytes <= _LARGEST_BYTES
    }
    if buffers:
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(buffers)):
            for buffer in buffers:
                buffer.copy_(buffer)


def _modules_in(function: object) -> list[torch.nn.Module]:
    """The modules behind a callable: itself, a method's owner, or a partial's arguments."""
    if isinstance(function, torch.nn.Module):
        return [function]
    if isinstance(function, functools.partial):
        return _modules_in([function.func, *function.args])
    if isinstance(function, list):
        return [module for item in function for module in _modules_in(item)]
    return _modules_in(function.__self__) if isinstance(function, types.MethodType) else []
