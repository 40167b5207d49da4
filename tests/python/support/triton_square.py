"""An autograd function whose forward is a Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _square_kernel(source, target, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + places, mask=places < count)
    tl.store(target + places, values * values, mask=places < count)


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        _square_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), block=BLOCK)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


square = _Square.apply
