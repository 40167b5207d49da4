"""The memory that steps keep between runs."""

import concurrent.futures
import gc
import re
import resource
from pathlib import Path

import pytest
import torch

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, rows, squared

pytestmark = pytest.mark.usefixtures("two_threads")
MIB = 1 << 20


def resident_bytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_steady_step_takes_no_page_faults_and_reset_returns_its_memory():
    # glibc maps and unmaps a block of this size at every use.
    model, x = torch.nn.Linear(16, 1024), rows(10_000, 16)
    step = fleet.compile(lambda: model(x).sin().sum(), model)
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step()
        model.zero_grad()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100
    assert allocator_peak(step) == step.report().measured_peak_bytes
    gc.collect()
    held = resident_bytes()
    step.reset()
    assert held - resident_bytes() > 70 * MIB


def test_what_the_user_keeps_is_never_overwritten():
    def loss_fn(model, x):
        y = model(x)
        return y.square().mean(), y

    twins, kept = Twins(lambda: mlp(width=128), loss_fn), []
    for number in range(12):
        y = twins.check_step(rows(4096 + 64 * (number % 5 == 4), 128))[1]
        if number % 3 == 0:
            kept += [(tensor, tensor.clone()) for tensor in (y, twins.model[0].weight.grad)]
            twins.update()
        elif number % 3 == 1:
            twins.update()
    del twins
    gc.collect()
    assert_same(*zip(*kept, strict=True))


def test_two_threads_share_the_arena():
    def make():
        model, x = torch.nn.Linear(64, 512), rows(4096, 64)
        step = fleet.compile(lambda: squared(model, x), model)
        step(), step()
        return model, step, torch.autograd.grad(squared(model, x), model.weight)[0]

    def train(model, step, expected):
        for _ in range(12):
            model.zero_grad()
            step()
            assert_same(model.weight.grad, expected)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for job in [pool.submit(train, *parts) for parts in (make(), make())]:
            job.result()
