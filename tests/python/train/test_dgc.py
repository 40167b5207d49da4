"""Deep Gradient Compression on real processes."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

import refleet as fleet
from rank_pool import on_ranks
from reference import Reference
from training import (
    Vector,
    assert_close_weights,
    assert_same_weights,
    batch,
    error_of,
    is_same_on_all_ranks,
    net,
    optimize,
    strategy_of,
)

LARGE = 16384


def gradients(world, count, size=LARGE):
    return list(torch.randn(count, size, generator=torch.Generator().manual_seed(world.rank)))


def train(world, gradients, size=LARGE, **switches):
    model = Vector(torch.zeros(size))
    optimizer = optimize(model, world, **{"dgc": True, **switches})
    for gradient in gradients:
        optimizer.minimize(model(gradient))
    return model, optimizer


@on_ranks(2)
def test_worked_example(world):
    gradient = torch.zeros(LARGE)
    gradient[:4] = torch.tensor([(1, -2, 0.5, 0.25), (0.5, 1, -3, 0.25)][world.rank])
    model, optimizer = train(world, [], dgc={"sparsity": [1]})
    for expected in [(0, 0.1, 0.15, 0), (-0.145, 0.1, 0.3, 0), (-0.145, 0.1095, 0.3, 0)]:
        optimizer.minimize(model(gradient))
        assert_close(model.weight.data[:4], torch.tensor(expected))


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": True}, {"weight_decay": 0.1}, {"momentum": 0}], ids=str
)
@on_ranks(2)
def test_follows_the_equations_through_ramp_up(world, settings):
    model = net(width=128)
    make = functools.partial(torch.optim.SGD, **{"lr": 0.1, "momentum": 0.9, **settings})
    strategy = strategy_of(
        dgc={"rampup_begin_step": 3, "rampup_step": 6, "sparsity": [0.75, 0.999]}
    )
    reference = Reference(model, make, strategy, 2, max_grad_norm=0.2)
    optimizer = fleet.distributed_optimizer(
        make(model.parameters()), strategy, model, max_grad_norm=0.2, group=world
    )
    for step in range(20):
        batches = [batch(step, rank, width=128) for rank in range(2)]
        reference.train(error_of, [[(0, x)] for x in batches])
        optimizer.minimize(error_of(model, batches[world.rank]))
    assert_close_weights(model, reference.replicas[0].model)


@pytest.mark.parametrize("nesterov", [False, True])
@on_ranks(2)
def test_at_sparsity_0_it_is_dense_sgd_before_and_after_the_ramp_starts(world, nesterov):
    model, plain = net(width=128), net(width=128)
    inner, expected = (
        torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, weight_decay=0.01, nesterov=nesterov)
        for m in (model, plain)
    )
    optimizer = optimize(model, world, inner, dgc={"rampup_begin_step": 3, "sparsity": [0]})
    for step in range(6):
        optimizer.minimize(error_of(model, batch(step, world.rank, width=128)))
        error_of(plain, torch.cat([batch(step, rank, width=128) for rank in range(2)])).backward()
        expected.step(), expected.zero_grad()
        assert_close_weights(model, plain)


@pytest.mark.parametrize(("size", "last"), [(LARGE, 16), (100_000, 99)])
@on_ranks(2)
def test_bytes_follow_the_staircase(world, size, last):
    configs = {"rampup_begin_step": 1, "rampup_step": 6, "sparsity": [0.75, 0.9375, 0.999]}
    model, optimizer = train(world, [], size, dgc=configs)
    counts = [size // 4] * 2 + [size // 16] * 2 + [last] * 3
    payloads = [4 * size] + [(6 if size <= 65536 else 7) * count for count in counts]
    for gradient, payload in zip(gradients(world, 8, size), payloads, strict=True):
        before = optimizer.stats().bytes_sent
        optimizer.minimize(model(gradient))
        assert 0 < optimizer.stats().bytes_sent - before - payload < 100
        assert is_same_on_all_ranks(world, model.parameters())


@on_ranks(2, 3)
def test_zeros_ties_and_tiny_tensors_keep_ranks_identical(world):
    for size in (1, LARGE - 1, LARGE):
        signs = [gradient.sign() for gradient in gradients(world, 3, size)]
        model, _ = train(world, [torch.zeros(size), torch.ones(size), *signs], size)
        assert is_same_on_all_ranks(world, model.parameters())
        assert 0 < model.weight.count_nonzero() <= (size if size < LARGE else 4 * 16 * world.size)


@pytest.mark.parametrize("amp", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_reaches_no_residual(world, amp):
    good = gradients(world, 6)
    bad = torch.full([LARGE], math.inf if world.rank == 1 else 5)
    model, optimizer = train(world, [*good[:3], bad, *good[3:]], amp=amp)
    assert optimizer.stats().skipped_steps == 1
    assert_same_weights(model, train(world, good)[0])


@on_ranks(2)
def test_a_changing_loss_scale_does_not_touch_the_residual(world):
    model, optimizer = train(world, gradients(world, 8), amp={"incr_every_n_steps": 2})
    assert optimizer.stats().loss_scale == 32768 * 16
    assert_same_weights(model, train(world, gradients(world, 8))[0])


@on_ranks(2)
def test_regrouped_buckets_lose_nothing_unsent(world):
    model = torch.nn.ModuleList([Vector(torch.zeros(LARGE)), Vector(torch.zeros(LARGE))])
    inner = torch.optim.SGD(model[1].parameters(), lr=1)
    optimizer = optimize(model, world, inner, dgc={"sparsity": [0.75]})
    (gradient,) = gradients(world, 1)
    optimizer.minimize(model[1](gradient))
    assert model[1].weight.count_nonzero() <= LARGE / 2
    optimizer.add_param_group({"params": model[0].parameters()})
    for _ in range(3):
        optimizer.minimize(model[0](gradient) + model[1](0.0))
    assert_close(model[1].weight.data, -world.all_gather(gradient).mean(0))


@on_ranks(2)
def test_a_weight_that_one_rank_leaves_unused(world):
    model = torch.nn.ModuleList(Vector(torch.zeros(LARGE)) for _ in range(3))
    optimizer = optimize(model, world, dgc=True)
    optimizer.minimize(model[world.rank](gradients(world, 1)[0]))
    assert [int(each.weight.count_nonzero()) for each in model] == [16, 16, 0]


@on_ranks(2)
def test_other_optimizers_are_refused(world):
    model = net()
    with pytest.raises(ValueError, match=r"dgc takes its settings from SGD.*Adam"):
        optimize(model, world, torch.optim.Adam(model.parameters()), dgc=True)


@on_ranks(2)
def test_step_hooks_run_once(world):
    model, calls = Vector(torch.zeros(LARGE)), []
    optimizer = optimize(model, world, dgc={})
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.minimize(model(torch.randn(LARGE)))
    assert calls == [1]
