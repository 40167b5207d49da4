"""Lets a recomputed region know of the buffers that torch.compile's kernels write with no op."""

import functools
import sys
import types
from typing import Any

import torch

# Running statistics are smaller. Masks and tables are larger, and a region would copy them.
_LARGEST_BYTES = 64 << 10


def declare_writes(function: object) -> None:
    """An op that copies a buffer onto itself makes the region rewind it for the replay."""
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
    """Those that it is, is a method of, or has as arguments of a partial function."""
    if isinstance(function, torch.nn.Module):
        return [function]
    if isinstance(function, functools.partial):
        return _modules_in([function.func, *function.args])
    if isinstance(function, list):
        return [module for item in function for module in _modules_in(item)]
    return _modules_in(function.__self__) if isinstance(function, types.MethodType) else []
