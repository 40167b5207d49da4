"""torch's own GradScaler around a distributed optimizer."""

import copy
import math

import pytest
import torch

from rank_pool import on_ranks, process_group
from training import (
    Vector,
    assert_close_weights,
    assert_same_weights,
    batch,
    error_of,
    is_same_on_all_ranks,
    net,
    optimize,
)


def make_scaler(scale=16.0, growth_interval=2000):
    return torch.amp.GradScaler("cpu", scale, growth_interval=growth_interval)


def scaled_step(scaler, optimizer, loss, backward=torch.Tensor.backward, clip=None):
    backward(scaler.scale(loss))
    if clip:
        scaler.unscale_(optimizer)
        clip(optimizer.param_groups[0]["params"], 0.05)
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


@pytest.mark.parametrize("way", ["plain backward", "own backward", "own backward and clipping"])
@on_ranks(2)
def test_one_ranks_overflow_is_handled_as_under_ddp(world, way):
    model = net()
    plain = copy.deepcopy(model)
    ddp = torch.nn.parallel.DistributedDataParallel(plain, process_group=process_group(world))
    inner, expected = (torch.optim.AdamW(m.parameters(), 0.01, fused=True) for m in (model, plain))
    optimizer = optimize(model, world, inner)
    backward = optimizer.backward if "own" in way else torch.Tensor.backward
    clip = torch.nn.utils.clip_grad_norm_ if "clipping" in way else None
    ours, theirs = make_scaler(growth_interval=2), make_scaler(growth_interval=2)
    for step in range(8):
        x, factor = batch(step, world.rank), math.inf if step == 1 + 4 * world.rank else 1
        scaled_step(ours, optimizer, error_of(model, x) * factor, backward, clip)
        scaled_step(theirs, expected, error_of(ddp, x) * factor, clip=clip)
        assert ours.get_scale() == theirs.get_scale()
        assert optimizer.stats().updated == (step not in (1, 5))
    assert_same_weights(model, plain)
    assert optimizer.stats().skipped_steps == 2


@pytest.mark.parametrize(
    "switches",
    [
        {"gradient_merge": {"k_steps": 2}},
        {"dgc": {"rampup_begin_step": 2, "sparsity": [0.9]}},
        {"localsgd": {"k_steps": 2}},
        {"lars": {}, "fp16_allreduce": True},
    ],
    ids="+".join,
)
@on_ranks(2)
def test_it_skips_what_the_strategys_own_scaler_skips(world, switches):
    model, other = net(width=128), net(width=128)
    optimizer, scaler = optimize(model, world, **switches), make_scaler()
    # With a scale of 1 that falls no lower, and no autocast, amp only tests for overflows.
    expected = optimize(other, world, amp={"init_loss_scaling": 1}, **switches)
    for step in range(8):
        x = batch(step, world.rank, width=128)
        factor = math.inf if (step, world.rank) in [(0, 0), (5, 1)] else 1
        scaled_step(scaler, optimizer, error_of(model, x) * factor)
        expected.minimize(error_of(other, x) * factor)
    assert_same_weights(model, other)
    skipped = 1 if "localsgd" in switches else 2
    assert (optimizer.stats().skipped_steps, scaler.get_scale()) == (skipped, 16 / 2**skipped)


@pytest.mark.parametrize("way", ["plain backward", "own backward"])
def test_gradient_merge_is_torchs_accumulation(way):
    model, plain = net(), net()
    optimizer = optimize(model, gradient_merge={"k_steps": 3})
    expected = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    ours, theirs = make_scaler(), make_scaler()
    for step in range(12):
        x, factor = batch(step), math.inf if step in (3, 4) else 1
        if way == "plain backward":
            scaled_step(ours, optimizer, error_of(model, x) * factor)
        elif step % 3 == 2:
            scaled_step(ours, optimizer, error_of(model, x) * factor, optimizer.backward)
        else:
            optimizer.backward(ours.scale(error_of(model, x) * factor))
        theirs.scale(error_of(plain, x) * factor / 3).backward()
        if step % 3 == 2:
            theirs.step(expected), theirs.update(), expected.zero_grad()
        assert ours.get_scale() == theirs.get_scale()
    assert_close_weights(model, plain)


def test_alone_the_scaler_leaves_out_the_step_as_for_any_optimizer():
    model, scaler, steps = Vector([0.0]), make_scaler(), []
    optimizer = optimize(model, None, torch.optim.SGD(model.parameters(), lr=1))
    step = optimizer.step
    optimizer.step = lambda: steps.append(step())
    for gradient in (1.0, math.inf, 2.0):
        scaled_step(scaler, optimizer, model(gradient))
    assert (model.weight, len(steps), scaler.get_scale()) == (-3, 2, 8)


@on_ranks(2)
def test_overflows_are_skipped_for_as_long_as_they_last_even_if_clipping_hides_them(world):
    model, scaler = Vector([0.0]), make_scaler(2.0**20)
    optimizer = optimize(model, world)
    for _ in range(12):
        scaled_step(scaler, optimizer, model(math.inf), clip=torch.nn.utils.clip_grad_value_)
    assert (model.weight, scaler.get_scale()) == (0, 2**8)


@on_ranks(2)
def test_a_rank_with_no_batches_skips_with_the_others(world):
    model, scaler = Vector([0.0]), make_scaler()
    optimizer = optimize(model, world, torch.optim.SGD(model.parameters(), lr=1))
    for gradient in (1.0, math.inf, 2.0):
        scaled_step(scaler, optimizer, model(gradient)) if world.rank else optimizer.flush()
    assert model.weight == -3


@on_ranks(2)
def test_gradients_that_were_reduced_with_no_common_scale_are_refused(world):
    model, scaler = Vector([0.0]), make_scaler()
    optimizer = optimize(model, world, torch.optim.SGD(model.parameters(), lr=1))
    with pytest.raises(RuntimeError, match="GradScalers have different scales"):
        scaled_step(make_scaler(2.0**world.rank), optimizer, model(1.0), optimizer.backward)
    scaled_step(scaler, optimizer, model(1.0), optimizer.backward)
    assert not optimizer.flush()
    scaled_step(scaler, optimizer, model(1.0), optimizer.backward)
    with pytest.raises(RuntimeError, match=r"flush\(\) cannot unscale"):
        if world.rank:
            scaled_step(scaler, optimizer, model(1.0), optimizer.backward)
        optimizer.flush()
    assert model.weight == -2
    assert is_same_on_all_ranks(world, model.parameters())


def test_a_step_that_the_scaler_cannot_take_is_refused():
    model = Vector([0.0])
    optimizer = optimize(model, gradient_merge={"k_steps": 2})
    with pytest.raises(RuntimeError, match="only after an update's last micro-batch"):
        scaled_step(make_scaler(), optimizer, model(1.0), optimizer.backward)
    with pytest.raises(RuntimeError, match=r"flush\(\) cannot unscale"):
        optimizer.flush()
    scaler = make_scaler()
    scaler.scale(model(1.0)).backward()
    with pytest.raises(ValueError, match="closure"):
        scaler.step(optimizer, lambda: None)
    assert model.weight == 0


class OwnStep(torch.amp.GradScaler):
    def step(self, given):
        given.grad_scale = self._get_scale_async()
        given.found_inf = sum(self._check_inf_per_device(given).values())
        given.step()
        del given.grad_scale, given.found_inf


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, OwnStep])
def test_a_subclass_or_a_wrapped_optimizer_is_unscaled_too(kind, wraps):
    model, scaler = Vector([0.0]), kind("cpu", 16.0)
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = optimize(model, inner=inner, gradient_merge={"k_steps": 2})
    optimizer = Forwarding(optimizer) if wraps else optimizer
    for gradient in (1.0, 3.0, math.inf, 1.0):
        scaled_step(scaler, optimizer, model(gradient))
    assert (model.weight, scaler.get_scale()) == (-2, 8)


def test_an_unknown_scaler_is_refused():
    model = Vector([0.0])
    optimizer = optimize(model, gradient_merge={"k_steps": 2})
    (model(1.0) * 16).backward()
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(16.0), torch.tensor(0.0)
    with pytest.raises(TypeError, match=r"must be a torch\.amp\.GradScaler"):
        optimizer.step()
