"""Compiled steps, recomputation and offloading on a device, against plain PyTorch there."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import refleet as fleet
import workloads
from architectures import ARCHITECTURES, loss, without_repeated_blocks
from devices import DEVICE, IS_SIMULATED, accelerator, device_bytes
from harness import Twins, mlp, rows, smallest_budget, squared
from regions import assert_equals_plain, directly

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("deterministic")]


# The simulated device computes on the CPU.
ROWS, WIDTH = (512, 32) if IS_SIMULATED else (4096, 256)


def only_on_cuda(*values):
    """For cases that would add seconds of planning and nothing new on the simulated device."""
    return [pytest.param(value, marks=pytest.mark.cuda) for value in values]


def deep_mlp():
    return mlp(width=WIDTH, depth=8).to(DEVICE)


def batch():
    return rows(ROWS, WIDTH).to(DEVICE)


@pytest.mark.parametrize("budget", [None, "50%", "min"])
def test_equals_plain_and_keeps_the_budget(budget):
    twins = Twins(deep_mlp, squared, budget).train(batch)
    x, report = batch(), twins.step.report()
    plain_peak = device_bytes(lambda: squared(twins.plain, x).backward())[0]
    peak = device_bytes(lambda: twins.step(x))[0]
    assert 0.98 * report.peak_bytes <= peak <= report.peak_bytes
    assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.02)
    assert (report.recomputed_ops > 0) == (budget is not None)
    assert peak <= (0.51 if budget else 1) * plain_peak


def test_gradients_accumulate(budget):
    twins = Twins(deep_mlp, squared, budget)
    for _ in range(4):
        twins.check_step(batch())


def test_auto_budget_is_of_the_devices_memory():
    report = Twins(deep_mlp, squared, "auto").train(batch, 1).step.report()
    assert report.peak_bytes < report.budget_bytes < accelerator.mem_get_info()[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, budget):
    def mixed(model, x):
        with torch.autocast(DEVICE, dtype):
            return squared(model, x)

    Twins(deep_mlp, mixed, budget).train(batch)


def test_step_that_spans_host_and_device(budget):
    def loss_fn(model, x):
        y = model(F.dropout(x, 0.1).to(DEVICE)) * torch.tensor(2.0, device=DEVICE)
        y = y + torch.rand(WIDTH).pin_memory().to(DEVICE, non_blocking=True) + torch.randn_like(y)
        return y.square().mean(0).cpu().sum()

    Twins(deep_mlp, loss_fn, budget).train(lambda: rows(ROWS, WIDTH))


def test_guard_on_a_device_value(budget):
    def loss_fn(model, x):
        return squared(model, x * 2 if x[0, 0] > 0 else x)

    twins = Twins(deep_mlp, loss_fn, budget)
    for sign in (1, -1, 1, 1, -1, -1):
        twins.check_step(batch().abs() * sign)


def test_side_stream(budget):
    with accelerator.stream(accelerator.Stream()):
        Twins(deep_mlp, squared, budget).train(batch)
    accelerator.synchronize()


def encoder():
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).to(DEVICE).bfloat16()


def embeddings():
    return torch.randn(8, ROWS // 32, 128).to(DEVICE).bfloat16()


@pytest.mark.parametrize(
    "backend", ["MATH", "FLASH_ATTENTION", *only_on_cuda("EFFICIENT_ATTENTION")]
)
def test_attention_kernels_with_dropout(backend, budget):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        Twins(encoder, squared, budget).train(embeddings)


def test_default_kernels_agree_with_plain_to_rounding(budget):
    """Without deterministic algorithms, torch may choose cuDNN's attention."""
    torch.use_deterministic_algorithms(False)
    twins = Twins(encoder, squared, budget)
    for seed in range(4):
        x = embeddings()
        torch.manual_seed(seed)
        squared(twins.plain, x).backward()
        torch.manual_seed(seed)
        twins.step(x)
        ours, plain = (
            torch.cat([p.grad.flatten().float() for p in model.parameters()])
            for model in twins.models
        )
        assert (ours - plain).norm() < 0.02 * plain.norm()


def lstm_twins(budget):
    def loss_fn(model, x):
        return model(x)[0].square().mean()

    return Twins(lambda: nn.LSTM(32, 32, 2, dropout=0.2).to(DEVICE), loss_fn, budget)


def sequences():
    return torch.randn(6, 64, 32, device=DEVICE)


@pytest.mark.cuda
def test_recurrent_layers_without_cudnn(budget):
    with torch.backends.cudnn.flags(enabled=False):
        lstm_twins(budget).train(sequences)


@pytest.mark.cuda
def test_cudnns_recurrent_layers_are_refused():
    with pytest.raises(fleet.CaptureError, match="cudnn"):
        lstm_twins(None).step(sequences())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name, budget):
    if IS_SIMULATED and budget and name not in ("gpt2", "llama-bfloat16"):
        pytest.skip("planning takes seconds, and the CPU's tests plan this model")
    make_model, make_batch = ARCHITECTURES[name]
    twins = Twins(lambda: make_model().to(DEVICE), loss, budget)
    twins.train(lambda: {key: tensor.to(DEVICE) for key, tensor in make_batch().items()})


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", workloads.NAMES)
def test_workloads_under_a_budget(name, autocast):
    built = {}

    def make_model():
        workload = workloads.build(name)
        built[workload.model.to(DEVICE)] = workload
        return workload.model

    def loss_fn(model, *batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return built[model].loss(*batch)

    twins = Twins(make_model, loss_fn, "70%")
    batches = (tuple(t.to(DEVICE) for t in built[twins.model].batch(seed)) for seed in range(4))
    twins.train(lambda: next(batches), 3)
    last, report = next(batches), twins.step.report()
    assert device_bytes(lambda: twins.step(*last))[0] <= report.budget_bytes
    assert report.recomputed_ops > 0


@pytest.mark.parametrize("name", ["llama-eager", *only_on_cuda("gpt2", "bert")])
def test_tiled_steps_agree_with_plain_to_rounding(name):
    make_model, make_batch = ARCHITECTURES[name]
    model = (without_repeated_blocks(make_model()) if IS_SIMULATED else make_model()).to(DEVICE)
    batches = [
        {key: t.repeat(8, 1).to(DEVICE) for key, t in make_batch().items()} for _ in range(3)
    ]
    budget = smallest_budget(lambda batch: loss(model, batch), model, batches[0])
    step = fleet.compile(lambda batch: loss(model, batch), model, budget, exact=False)
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        expected = torch.autograd.grad(loss(model, batch), list(model.parameters()))
        torch.manual_seed(seed)
        step(batch)
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
        model.zero_grad()
    # With fused attention, the smallest variant may be the untiled one.
    assert "tile=" in step.program or name != "llama-eager"
    assert step.report().measured_peak_bytes <= budget


@pytest.mark.cuda
def test_first_use_of_the_libraries_is_not_planned_for():
    """In a process of its own, where cuBLAS has no workspace yet and cuDNN has tried nothing."""
    script = """
import torch, refleet
from torch import nn
torch.backends.cudnn.benchmark = True
model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 14 * 14, 64)).cuda()
step = refleet.compile(lambda x: model(x).square().mean(), model)
step(torch.randn(16, 8, 16, 16, device="cuda"))
print(step.report().peak_bytes, step.report().measured_peak_bytes)
"""
    output = subprocess.check_output([sys.executable, "-c", script])
    planned, measured = map(int, output.split())
    assert 0.9 * planned <= measured <= planned


def chain(model, way, x):
    for block in model:
        x = way(block, x)
    return x.square().mean()


def blocks(count=8):
    return nn.ModuleList(mlp(width=WIDTH, depth=3) for _ in range(count)).to(DEVICE)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_recompute_equals_plain(region, autocast):
    def scenario(model, way):
        x = batch().requires_grad_()
        with torch.autocast(DEVICE, enabled=autocast):
            result = chain(model, way, x)
        result.backward()
        return result, x.grad

    assert_equals_plain(blocks, scenario, region)


def test_nested_regions_with_a_named_stream(region):
    tracker = fleet.get_rng_state_tracker()

    def scenario(model, way):
        def pair(x):
            with tracker.rng_state("sliced"):
                x = way(model[0], x)
            return way(model[1], x)

        tracker.add("sliced", 7)
        try:
            way(pair, way(pair, batch())).sum().backward()
        finally:
            tracker.reset()

    assert_equals_plain(blocks, scenario, region)


def test_recompute_lowers_the_peak(region):
    model, x = blocks(), batch()
    chain(model, directly, x).backward()

    def peak(way):
        return device_bytes(lambda: chain(model, way, x).backward())[0]

    assert peak(region) < 0.4 * peak(directly)


def test_regions_under_compile(region, budget):
    def loss_fn(model, x):
        return chain(model, region, x)

    assert Twins(lambda: blocks(3), loss_fn, budget).train(batch).step.report().recomputed_ops > 0


def test_offload_frees_the_device(region):
    def offloaded(block, x):
        return region(block, x, offload_indices=[0])

    def scenario(model, way):
        chain(model, way, batch()).backward()

    assert_equals_plain(blocks, scenario, offloaded)
    model, x, losses = blocks(), batch(), []
    held = [
        device_bytes(lambda way=way: losses.append(chain(model, way, x)))[1]
        for way in (region, offloaded)
    ]
    # The first block's input is the batch, which stays.
    assert held[0] - held[1] == (len(model) - 1) * x.nbytes
