"""One rank of the jobs that test_launchers.py starts. The argument says how a rank fails."""

import os
import signal
import socket
import sys

import pytest
import torch

import refleet as fleet


def sample(rank, dtype):
    values = torch.arange(12).view(3, 4) * (rank + 1) % 5
    return values.to(dtype).t()


def check_collectives(world):
    for dtype in (torch.bool, torch.int16, torch.half, torch.bfloat16, torch.complex64):
        mine, each = sample(world.rank, dtype), [sample(rank, dtype) for rank in range(2)]
        assert torch.equal(world.all_gather(mine), torch.stack(each))
        world.broadcast(mine, root=1)
        assert torch.equal(mine, each[1])
    for dtype in (torch.int8, torch.half, torch.bfloat16, torch.double, torch.complex64):
        mine = sample(world.rank, dtype)
        world.all_reduce(mine)
        assert torch.equal(mine, sample(0, dtype) + sample(1, dtype))
    with pytest.raises(ValueError, match="cannot sum tensors of type Bool"):
        world.all_reduce(torch.ones(2, dtype=torch.bool))
    world.broadcast(torch.empty(0, 3))

    weight = torch.nn.Parameter(torch.tensor(world.rank + 3.0))
    world.broadcast(weight)
    weight.register_post_accumulate_grad_hook(lambda _: world.all_reduce(weight.grad))
    (weight * weight).backward()
    assert weight.grad == 12


def killed():
    world = fleet.init(timeout=50)
    assert (world.size, world.local_rank) == (2, world.rank)
    assert fleet.init(timeout=50).rank == fleet.init().rank
    with pytest.raises(ValueError, match="first call of init"):
        fleet.init(timeout=51)
    check_collectives(world)
    model = torch.nn.Linear(4, 4)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters()), model=model)
    loss = model(torch.ones(4)).sum()
    if world.rank == 1:
        print("agrees", flush=True)
        loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    optimizer.minimize(loss)


def stopped():
    group = fleet.init().split(0)
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    group.broadcast(torch.ones(3), root=1)


def deaf():
    if os.environ["RANK"] == "0":
        with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
            os.kill(os.getpid(), signal.SIGSTOP)
    fleet.init(timeout=1)


if __name__ == "__main__":
    input("ready\n")
    {"killed": killed, "stopped": stopped, "deaf": deaf}[sys.argv[1]]()
