"""What a step holds on a device, by torch's own statistics, and when its host waits."""

import contextlib
import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from devices import DEVICE, IS_SIMULATED, accelerator, device_peak
from harness import Twins, mlp, rows, squared

pytestmark = pytest.mark.device

MIB = 1 << 20
without_data = accelerator.counting if IS_SIMULATED else contextlib.nullcontext


def budgeted(model, x, budget):
    with fleet.memory_budget(budget):
        squared(model, x).backward()


@pytest.mark.parametrize("way", ["compile", "memory_budget"])
def test_the_users_peak_is_left_alone(way):
    model, x = mlp().to(DEVICE), rows().to(DEVICE)
    step = fleet.compile(lambda x: squared(model, x), model, "60%", fallback=False)
    accelerator.reset_peak_memory_stats()
    torch.empty(256 * MIB, dtype=torch.uint8, device=DEVICE)
    peak = accelerator.max_memory_allocated()
    for _ in range(3):
        step(x) if way == "compile" else budgeted(model, x, "200MiB")
    assert accelerator.max_memory_allocated() == peak


def test_a_steps_meter_works_under_a_higher_peak():
    twins = Twins(lambda: mlp().to(DEVICE), squared, "60%").train(lambda: rows().to(DEVICE))
    x = rows().to(DEVICE)
    alone = device_peak(lambda: twins.step(x))
    twins.model.zero_grad()
    torch.empty(64 * MIB, dtype=torch.uint8, device=DEVICE)
    twins.step(x)
    assert alone <= twins.step.report().measured_peak_bytes <= 1.05 * alone


def test_auto_respects_the_memory_fraction(monkeypatch):
    # Earlier tests may still hold memory.
    gc.collect()
    share = (accelerator.memory_allocated() + 512 * MIB) / accelerator.mem_get_info()[1]
    monkeypatch.setattr(accelerator, "get_per_process_memory_fraction", lambda _: share, False)
    twins = Twins(lambda: mlp().to(DEVICE), squared, "auto").train(lambda: rows().to(DEVICE), 1)
    assert 256 * MIB < twins.step.report().budget_bytes < 512 * MIB


@pytest.mark.cuda
def test_an_allocator_with_no_statistics_is_refused():
    script = """
import torch, refleet
model = torch.nn.Linear(8, 8).cuda()
refleet.compile(lambda x: model(x).sum(), model, "1GiB")(torch.ones(8, device="cuda"))
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert "Remove backend:cudaMallocAsync" in run.stderr


def language_model(classes, width):
    layers = nn.Embedding(classes, width), nn.LayerNorm(width), nn.Linear(width, classes, False)
    return nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens).float(), tokens.roll(1))


def test_logits_larger_than_the_card_compile_within_the_budget():
    classes, budget = 1 << 17, 2048 * MIB
    tokens = torch.randint(classes, (accelerator.mem_get_info()[1] // classes // 2,)).to(DEVICE)
    with without_data():
        model = language_model(classes, 64)
        step = fleet.compile(
            lambda tokens: next_token_loss(model, tokens),
            model,
            budget,
            exact=False,
            fallback=False,
        )
        accelerator.empty_cache()
        reserved = accelerator.memory_reserved()
        for _ in range(3):
            assert device_peak(lambda: step(tokens)) <= budget
            assert accelerator.max_memory_reserved() - reserved <= 1.1 * budget + 256 * MIB
            model.zero_grad()


@pytest.mark.sim
def test_a_new_length_seldom_waits_for_the_device():
    with without_data():
        model = language_model(1 << 16, 64)
        step = fleet.compile(lambda x: next_token_loss(model, x), model, "512MiB", exact=False)
        waits = []
        for length in (8192, 8192, 8000, 7777):
            tokens = torch.zeros(length, dtype=torch.long, device=DEVICE)
            before = accelerator.counts()
            step(tokens)
            waits.append((accelerator.counts() - before).waits)
            model.zero_grad()
    assert waits[1] == 0 and max(waits[2:]) < waits[0] // 8


def test_attention_on_uncomputed_values_needs_no_capture_in_full():
    def loss_fn(tokens):
        # Each of these is large, so the capture does not compute it.
        heads = model[0](tokens).repeat(1, 32).view(16, 32, -1, 64)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).mean(1).flatten(0, 1)
        return F.cross_entropy(model[2](mixed).float(), tokens)

    tokens, budget = torch.randint(1 << 16, (1 << 15,)).to(DEVICE), 1024 * MIB
    with without_data():
        model = language_model(1 << 16, 64)
        step = fleet.compile(loss_fn, model, budget, exact=False, fallback=False)
        assert device_peak(lambda: step(tokens)) <= budget


def test_planning_reads_no_element_that_a_strided_batch_skips():
    data = torch.stack([torch.full((9216,), 10**6), torch.randint(1 << 15, (9216,))], 1).to(DEVICE)
    with without_data():
        model = language_model(1 << 15, 16)

        def loss_fn(data):
            return F.cross_entropy(model(data[:, 1]).float(), data[:, 1])

        step = fleet.compile(loss_fn, model, 120 * MIB, exact=False, fallback=False)
        assert device_peak(lambda: step(data)) <= 120 * MIB


def test_a_tiled_bfloat16_loss_is_as_accurate_as_the_plain_one():
    """Rounding the weight's gradient after each tile would make it less so."""
    twins = Twins(lambda: language_model(4096, 32), next_token_loss, "4MiB", exact=False)
    precise = language_model(4096, 32).float()
    precise.load_state_dict(twins.plain.state_dict())
    twins.step.prepare(torch.zeros(2048, dtype=torch.long, device=DEVICE))
    tokens = torch.randint(64, (2048,)).to(DEVICE)
    twins.step(tokens)
    for model in (twins.plain, precise):
        next_token_loss(model, tokens).backward()
    ours, plain = ((m[2].weight.grad - precise[2].weight.grad).norm() for m in twins.models)
    assert twins.step.program.count("add_product_") >= 8
    assert ours <= 1.1 * plain


@contextlib.contextmanager
def at_most_waits(count):
    if IS_SIMULATED:
        before = accelerator.counts()
        yield
        assert (accelerator.counts() - before).waits <= count
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            yield
            torch.ones((), device=DEVICE).item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) <= count + 1


@pytest.mark.parametrize("exact", [True, False])
def test_a_steady_step_never_waits(exact, budget):
    def loss_fn(model, x):
        # As transformers checks for packed rows: on values that no batch changes.
        if torch.arange(8, device=DEVICE).diff().ne(1).any():
            x = -x
        return squared(model, x)

    model, x = mlp().to(DEVICE), rows().to(DEVICE)
    step = fleet.compile(lambda x: loss_fn(model, x), model, budget, exact=exact, fallback=False)
    for _ in range(3):
        step(x)
        model.zero_grad()
    with at_most_waits(0):
        step(x)


def test_a_guard_waits_once_as_the_plain_step_does(budget):
    twins = Twins(
        lambda: mlp().to(DEVICE), lambda m, x: squared(m, x if x[0, 0] > -9 else -x), budget
    )
    x = rows().to(DEVICE)
    twins.train(lambda: x)
    with at_most_waits(1):
        twins.step(x)
