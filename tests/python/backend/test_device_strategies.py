"""The optimizer on a device: against GradScaler there, and against its own results on the CPU."""

import functools

import pytest
import torch

import refleet as fleet
from devices import DEVICE
from rank_pool import on_ranks
from training import assert_same_weights, batch, error_of, net, optimize

pytestmark = pytest.mark.device


def train(world, device, compiled, switches):
    model = net(width=128).to(device)
    inner = torch.optim.Adam(model.parameters(), eps=1e-4) if "lamb" in switches else None
    optimizer = optimize(model, world, inner, max_grad_norm=0.5, **switches)
    loss_fn = functools.partial(error_of, model)
    step = fleet.compile(loss_fn, model, optimizer=optimizer)
    for x in (batch(number, world.rank, width=128).to(device) for number in range(8)):
        if compiled:
            step(x)
        else:
            with optimizer.autocast():
                loss = loss_fn(x)
            optimizer.minimize(loss)
    return model


@pytest.mark.parametrize("compiled", [False, True])
def test_float16_is_grad_scaler_bit_for_bit(compiled):
    model, plain = train(fleet.init(), DEVICE, compiled, {"amp": True}), net(width=128).to(DEVICE)
    expected = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(DEVICE, 32768)
    for x in (batch(number, width=128).to(DEVICE) for number in range(8)):
        with torch.autocast(DEVICE, torch.float16):
            loss = error_of(plain, x)
        scaler.scale(loss).backward()
        scaler.unscale_(expected)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        scaler.step(expected), scaler.update(), expected.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"lars": {"lars_coeff": 0.1}, "fp16_allreduce": True},
        {"lamb": True, "gradient_merge": {"k_steps": 2}, "recompute": {"checkpoints": ["2"]}},
        {"localsgd": {"k_steps": 2}, "fp16_allreduce": True},
        {"dgc": {"rampup_begin_step": 2}},
        {"amp": {"use_pure_fp16": True, "custom_black_list": ["tanh"]}, "localsgd": {"k_steps": 3}},
    ],
    ids="+".join,
)
@on_ranks(2)
def test_two_ranks_on_one_device_follow_the_cpu(world, switches):
    eager = train(world, DEVICE, False, switches)
    assert_same_weights(train(world, DEVICE, True, switches), eager)
    models = eager.cpu(), train(world, "cpu", False, switches), net(width=128)
    ours, expected, start = (torch.cat([p.flatten() for p in m.parameters()]) for m in models)
    assert (ours - expected).norm() < 0.02 * (expected - start).norm()
