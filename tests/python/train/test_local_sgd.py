"""LocalSGD on real processes."""

import copy
import math

import pytest
import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.testing import assert_close

from harness import assert_same, mlp, rows, squared
from rank_pool import on_ranks, process_group
from training import (
    Vector,
    assert_close_weights,
    batch,
    error_of,
    is_same_on_all_ranks,
    net,
    optimize,
)


def averaging_steps(optimizer, steps, train):
    """The updates, from 1, in which anything was sent."""
    found = []
    for step in range(1, steps + 1):
        before = optimizer.stats().bytes_sent
        train(step)
        if optimizer.stats().bytes_sent > before:
            found.append(step)
    return found


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@on_ranks(2)
def test_it_is_torchs_post_local_sgd(world, kind):
    model, plain = net(), net()
    optimizer = optimize(model, world, kind(model.parameters(), 0.01), localsgd={"k_steps": 4})
    averager = PeriodicModelAverager(4, process_group=process_group(world))
    expected = PostLocalSGDOptimizer(kind(plain.parameters(), 0.01), averager)
    for x in (batch(step, world.rank) for step in range(22)):
        optimizer.minimize(error_of(model, x))
        error_of(plain, x).backward()
        expected.step(), expected.zero_grad()
        assert_close_weights(model, plain)


@pytest.mark.parametrize(
    ("period", "merged", "expected"), [(3, 1, [1, 2, 5, 8, 11]), (4, 3, [1, 2, 6, 10])]
)
@on_ranks(2)
def test_the_period_counts_updates_and_nothing_is_sent_between(world, period, merged, expected):
    model = net()
    groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[1:].parameters()}]
    merge = {"gradient_merge": {"k_steps": merged}} if merged > 1 else {}
    local = {"k_steps": period, "begin_step": 2}
    optimizer = optimize(model, world, torch.optim.SGD(groups, 0.1), localsgd=local, **merge)

    def train(step):
        for x in batch(step, world.rank, 6).chunk(merged):
            optimizer.minimize(error_of(model, x))
        assert is_same_on_all_ranks(world, model.parameters()) == (step in expected)

    assert averaging_steps(optimizer, 12, train) == expected


@on_ranks(3)
def test_momentum_and_buffers_stay_local_until_synchronize_unifies_weights_and_buffers(world):
    model = mlp()
    model.register_buffer("mask", torch.tensor([0.1, -math.inf]))
    optimizer = optimize(model, world, localsgd={"k_steps": 2})
    torch.manual_seed(world.rank)
    for _ in range(3):
        optimizer.minimize(squared(model, rows()))
    velocities = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert is_same_on_all_ranks(world, model.parameters())
    assert not is_same_on_all_ranks(world, velocities)
    assert not is_same_on_all_ranks(world, [model[1].running_mean])

    optimizer.minimize(squared(model, rows()))
    model[1].num_batches_tracked += world.rank
    before = copy.deepcopy(model.state_dict())
    optimizer.synchronize()
    assert is_same_on_all_ranks(world, model.state_dict().values())
    for name in ("0.weight", "1.running_var"):
        assert_close(model.state_dict()[name], world.all_gather(before[name]).mean(0))
    assert_same(model[1].num_batches_tracked, torch.tensor(4))
    assert_same(model.mask, before["mask"])


@pytest.mark.parametrize(
    ("loss", "lr", "period"),
    [
        (2, 0.1, 4),
        (0.8, 0.1, 3),
        (0.8, 0.0001, 16),
        (0.8, 0, 16),
        (0, 0.1, 1),
        (0, 0, 4),
        (-1, 0.1, 4),
        (math.nan, 0.1, 4),
        (math.inf, 0.1, 4),
    ],
)
@on_ranks(2)
def test_the_adaptive_period(world, loss, lr, period):
    model = Vector([0.0])
    optimizer = optimize(model, world, adaptive_localsgd={"init_k_steps": 4})

    def train(step):
        optimizer.param_groups[0]["lr"] = 0.1 if step == 1 else lr
        # Only the mean over the ranks counts.
        optimizer.minimize(model(0.0) + (2 if step == 1 else loss) + (0.5, -0.5)[world.rank])

    assert averaging_steps(optimizer, 22, train)[:3] == [1, 5, 5 + period]


@on_ranks(2)
def test_an_overflow_on_one_rank_keeps_the_period(world):
    model = Vector([0.0])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    local = {"k_steps": 2, "begin_step": 0}
    optimizer = optimize(model, world, inner, amp=True, fp16_allreduce=True, localsgd=local)
    for gradient in (1e6, (1e6, math.inf)[world.rank]):
        optimizer.minimize(model(gradient))
    assert (model.weight, optimizer.stats().skipped_steps) == (-1.5e6, world.rank)


@on_ranks(2)
def test_weights_loaded_after_a_divergence_stay_finite(world):
    model = Vector([0.0])
    optimizer = optimize(model, world, torch.optim.SGD(model.parameters(), lr=1), localsgd=True)
    optimizer.minimize(model(math.nan))
    model.load_state_dict({"weight": torch.tensor([10.0])})
    optimizer.minimize(model(2.0 + 2 * world.rank))
    assert model.weight == 10 - 3
