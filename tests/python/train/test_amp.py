"""Mixed precision and loss scaling, against GradScaler and Paddle's own numbers."""

import copy
import functools
import json
import math

import pytest
import torch
from torch.testing import assert_close

import refleet as fleet
from harness import assert_same
from paths import FIXTURES
from rank_pool import on_ranks
from training import (
    Vector,
    assert_same_weights,
    batch,
    error_of,
    is_same_on_all_ranks,
    net,
    optimize,
    weights_of,
)

PADDLE = json.loads((FIXTURES / "paddle_numbers.json").read_text())


def stepper(loss_fn, model, optimizer, compiled):
    def eager(*args):
        with optimizer.autocast():
            loss = loss_fn(*args)
        optimizer.minimize(loss)

    return fleet.compile(loss_fn, model, optimizer=optimizer) if compiled else eager


@pytest.fixture(params=[False, True], ids=["eager", "program"])
def compiled(request):
    return request.param


def scales_after(overflows, **settings):
    model = Vector([0.0])
    optimizer = optimize(model, amp=settings)
    for overflow in overflows:
        try:
            optimizer.minimize(model(math.inf if overflow else 2.0**-100))
        except RuntimeError as error:
            assert "no lower loss scale" in str(error)
            optimizer.zero_grad()
        yield optimizer.stats().loss_scale


def test_worked_example():
    scales = scales_after([0, 0, 0, 1, 0, 1, 1, 1], init_loss_scaling=1024, incr_every_n_steps=3)
    assert list(scales) == pytest.approx([1024, 1024, 2048, 2048, 2048, 2048, 1638.4, 1638.4])


@pytest.mark.parametrize("case", PADDLE["loss_scaling"], ids=lambda case: str(case["settings"]))
def test_scales_are_paddles(case):
    scales = list(scales_after(case["overflows"], **case["settings"]))
    assert_same(torch.tensor(scales), torch.tensor(case["scales"]))


def test_float16_is_grad_scaler_bit_for_bit(compiled):
    model, plain = net(), net()
    inner, expected = (torch.optim.AdamW(m.parameters(), 0.01) for m in (model, plain))
    settings = {"incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    optimizer = optimize(
        model, inner=inner, max_grad_norm=0.5, amp={"init_loss_scaling": 2**19, **settings}
    )
    scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=2)
    step = stepper(functools.partial(error_of, model), model, optimizer, compiled)
    for x in map(batch, range(30)):
        step(x)
        with torch.autocast("cpu", torch.float16):
            loss = error_of(plain, x)
        scaler.scale(loss).backward()
        scaler.unscale_(expected)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        scaler.step(expected), scaler.update(), expected.zero_grad()
        assert optimizer.stats().loss_scale == scaler.get_scale()
        assert_same_weights(model, plain)
    assert 3 < optimizer.stats().skipped_steps < 20


def test_bfloat16_is_plain_autocast(compiled):
    model, plain = net(), net()
    optimizer = optimize(model, amp={"dtype": torch.bfloat16})
    expected = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    step = stepper(functools.partial(error_of, model), model, optimizer, compiled)
    for x in map(batch, range(5)):
        step(x)
        with torch.autocast("cpu", torch.bfloat16):
            loss = error_of(plain, x)
        loss.backward(), expected.step(), expected.zero_grad()
    assert_same_weights(model, plain)
    assert optimizer.stats().loss_scale == 1


def test_custom_lists_reach_forward():
    model = net()
    optimizer = optimize(model, amp={"custom_black_list": ["matmul"], "custom_white_list": ["exp"]})
    with optimizer.autocast():
        assert (model(batch(0)).dtype, batch(0).exp().dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_pure_half_updates_float32_masters(half, compiled):
    model, masters = net(), net()
    working = copy.deepcopy(masters)
    working[0].to(half), working[3].to(half)
    inner, expected = (torch.optim.Adam(m.parameters(), 1e-4) for m in (model, masters))
    settings = {"use_pure_fp16": True, "dtype": half, "init_loss_scaling": 64}
    optimizer = optimize(model, inner=inner, amp=settings)
    step = stepper(functools.partial(error_of, model), model, optimizer, compiled)
    scale = 64 if half == torch.float16 else 1
    for x in map(batch, range(20)):
        step(x)
        with torch.autocast("cpu", half):
            loss = error_of(working, x)
        gradients = torch.autograd.grad(loss * scale, list(working.parameters()))
        for master, gradient in zip(masters.parameters(), gradients, strict=True):
            master.grad = gradient.float() / scale
        expected.step()
        working.load_state_dict(masters.state_dict())
        assert_same_weights(model, working)


def test_masters_follow_weights_that_the_user_sets_and_gradients_that_the_user_clips():
    model = Vector([1.0, 1.0])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = optimize(model, inner=inner, amp={"use_pure_bf16": True})
    for _ in range(64):
        model.weight.data[1] = 4
        optimizer.backward(model([1.0, 1.0]))
        torch.nn.utils.clip_grad_value_(model.parameters(), 2**-10)
        optimizer.step(), optimizer.zero_grad()
    assert model.weight[0] == 1 - 64 * 2**-10
    assert 3.9 < model.weight[1] <= 4


@pytest.mark.parametrize("switch", [None, "lars", "lamb"])
def test_a_skipped_update_leaves_no_trace(switch):
    def train(gradients):
        model = Vector([1.0, 2.0])
        inner = None if switch == "lars" else torch.optim.Adam(model.parameters(), 0.1)
        optimizer = optimize(model, inner=inner, amp=True, **({switch: True} if switch else {}))
        return [optimizer.minimize(model(g)) for g in gradients], model, optimizer.stats()

    updated, model, stats = train([[1.0, 2.0], [math.nan, 1.0], [3.0, -1.0]])
    assert (updated, stats.skipped_steps, stats.updates) == ([True, False, True], 1, 2)
    assert_same_weights(model, train([[1.0, 2.0], [3.0, -1.0]])[1])


def test_a_loss_that_is_always_nan_ends_in_an_error_at_the_floor():
    model = Vector([1.0])
    optimizer = optimize(model, amp=True)
    with pytest.raises(RuntimeError, match="not been finite for 10 updates"):
        for _ in range(200):
            optimizer.minimize(model(math.nan))
    assert (optimizer.stats().loss_scale, model.weight) == (1, 1)


def test_a_tiny_loss_leaves_the_scale_finite():
    assert math.isfinite(list(scales_after([0] * 200, incr_every_n_steps=1))[-1])


def test_clipping_and_the_norm_see_unscaled_gradients():
    for scale in (1, 1024):
        model = Vector([0.0, 0.0])
        optimizer = optimize(model, max_grad_norm=1, amp={"init_loss_scaling": scale})
        optimizer.minimize(model([3.0, 4.0]))
        assert optimizer.stats().grad_norm == 5
        assert_close(model.weight.data, torch.tensor([-0.06, -0.08]))


def test_an_overflow_in_forward_does_not_stay_in_batch_norm(compiled):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16))
    optimizer = optimize(model, amp={"init_loss_scaling": 8})
    step = stepper(functools.partial(error_of, model), model, optimizer, compiled)
    step(batch(0))
    before = model[1].running_var.clone()
    step(batch(1) * 1e6)
    assert optimizer.stats().skipped_steps == 1
    assert_same(model[1].running_var, before)


def test_gradients_that_were_never_scaled_are_refused():
    model = net()
    optimizer, before = optimize(model, amp=True), weights_of(model)
    error_of(model, batch(0)).backward()
    with pytest.raises(RuntimeError, match=r"backward\(loss\) in place of loss.backward"):
        optimizer.step()
    assert_same(weights_of(model), before)
    with pytest.raises(ValueError, match="use_pure_fp16"):
        optimize(net().half(), amp=True)


@pytest.mark.parametrize("switch", ["amp", "fp16_allreduce"])
@on_ranks(2)
def test_one_rank_overflows_in_one_micro_batch(world, switch):
    model = Vector([0.0])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    settings = {"amp": {"decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}, "fp16_allreduce": True}
    optimizer = optimize(
        model, world, inner, gradient_merge={"k_steps": 2}, **{switch: settings[switch]}
    )
    for gradient in (1e36 if world.rank == 1 else 1.0, 1.0, 2.0, 4.0):
        optimizer.minimize(model(gradient))
    stats = optimizer.stats()
    assert (stats.skipped_steps, stats.loss_scale) == (1, 16384 if switch == "amp" else 1)
    assert model.weight == -3
    assert is_same_on_all_ranks(world, model.parameters())
