"""One rank of test_two_ranks.py: a tensor-parallel block with dropout, under recompute_hybrid."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from harness import assert_same
from regions import assert_equals_plain

WORLD = fleet.init()
TRACKER = fleet.get_rng_state_tracker()
BLOCKS = 4
# Enough for the inputs to outweigh everything else that malloc holds.
ROWS = 10001
INPUT_BYTES = 33 * ROWS * 4


class Reduce(torch.autograd.Function):
    """Sums over the ranks, in forward or else in backward."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return summed(x) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else summed(grad), None


def summed(tensor):
    tensor = tensor.clone()
    WORLD.all_reduce(tensor)
    return tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        own = torch.Generator().manual_seed(WORLD.rank)
        self.columns = nn.Parameter(torch.randn(33, 16, generator=own) / 6)
        self.rows = nn.Parameter(torch.randn(16, 33, generator=own) / 6)

    def forward(self, x):
        with TRACKER.rng_state():
            hidden = F.dropout(F.gelu(Reduce.apply(x, False) @ self.columns), 0.3)
        return x + F.dropout(Reduce.apply(hidden @ self.rows, True), 0.3)


def forward(model, way, rows=ROWS):
    # An odd number of elements, and a transposed layout.
    x = torch.randn(33, rows).t()
    for _ in range(BLOCKS):
        x = way(model, x)
    return x.square().mean()


def scenario(model, way):
    TRACKER.reset()
    TRACKER.add("model_parallel_rng", 100 + WORLD.rank)
    losses = [forward(model, way, rows=1001) for _ in range(2)]
    sum(losses).backward()
    with TRACKER.rng_state():
        return losses, torch.rand(4)


def hybrid(group=WORLD, **ctx):
    return lambda function, x: fleet.recompute_hybrid({"mp_group": group, **ctx}, function, x)


class MallocInfo(ctypes.Structure):
    _fields_ = tuple((f"field{number}", ctypes.c_size_t) for number in range(10))


def malloc_bytes():
    """In the heap and in mappings. torch's profiler would miss what Gloo's threads free."""
    torch.distributed.barrier()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.field4 + info.field7


def kept_bytes(way):
    """Less the last result, which the loss has saved."""
    model = Block()
    loss = forward(model, way)
    with_graph = malloc_bytes()
    del loss
    return with_graph - malloc_bytes() - INPUT_BYTES


def main():
    assert WORLD.size == 2
    for group in (WORLD, torch.distributed.group.WORLD, WORLD.split(0), WORLD.split(WORLD.rank)):
        way = hybrid(group, partition=True, offload=True)
        _, draws = assert_equals_plain(Block, scenario, way)
    assert_equals_plain(Block, scenario, hybrid(partition=True))
    assert not torch.equal(*WORLD.all_gather(draws))
    assert_same(WORLD.all_gather(torch.tensor(WORLD.rank)), torch.arange(2))

    whole = kept_bytes(hybrid())
    assert whole == pytest.approx(BLOCKS * INPUT_BYTES, rel=0.02)
    assert kept_bytes(hybrid(partition=True)) == pytest.approx(whole / 2, rel=0.02)
    assert kept_bytes(hybrid(partition=True, offload=True)) < whole / 50

    for own in (torch.full((4, 33), float(WORLD.rank)), torch.zeros(4 + WORLD.rank, 33)):
        with pytest.raises(ValueError, match="rank 1 differ"):
            hybrid(partition=True)(Block(), own)
    print(f"rank {WORLD.rank} agrees", flush=True)
    torch.distributed.destroy_process_group()


main()
