"""The benchmark's three workloads: Llama at full size, and the others at about a quarter."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

import measure
import refleet as fleet
import workloads
from allocations import allocator_peak
from harness import assert_same, in_float64, state_of, threads

pytestmark = pytest.mark.usefixtures("two_threads")

MIB = 1 << 20
# At most the peak of checkpointing every block.
TIGHT_BUDGETS = {"llama": 210 * MIB, "gpt2": 53 * MIB, "resnet50": 94 * MIB}
# The gradients alone take more than half of each of these.
SMALL_BUDGETS = {"llama": 55 * MIB, "gpt2": 37 * MIB, "resnet50": 58 * MIB}
STEPS = 3


def build(name):
    workload = workloads.build(name)
    if name == "gpt2":
        return dataclasses.replace(workload, samples=2, length=256)
    if name == "resnet50":
        # A stage's first block projects its shortcut, and its other blocks are alike.
        for stage, count in zip(workload.model.resnet.encoder.stages, (2, 2, 2, 1), strict=True):
            del stage.layers[count:]
        return dataclasses.replace(workload, samples=8)
    return workload


def train(workload, step):
    """Returns each step's loss and state, and the last step's peak."""
    torch.manual_seed(5)
    optimizer = torch.optim.SGD(workload.model.parameters(), lr=1e-3, momentum=0.9)
    history = []
    for number in range(STEPS):
        batch, losses = workload.batch(number), []
        peak = allocator_peak(lambda batch=batch, losses=losses: losses.append(step(*batch)))
        history.append((losses[0].detach(), state_of(workload.model)))
        optimizer.step()
        optimizer.zero_grad()
    return history, peak


@pytest.fixture(scope="module", params=workloads.NAMES)
def plain(request):
    workload = build(request.param)

    def step(*batch):
        loss = workload.loss(*batch)
        loss.backward()
        return loss

    with threads(2):
        return request.param, *train(workload, step)


@pytest.mark.parametrize("kind", ["tight", "min"])
def test_equals_plain_and_keeps_the_budget(plain, kind):
    name, expected, plain_peak = plain
    budget = {"tight": TIGHT_BUDGETS[name], "min": "min"}[kind]
    workload = build(name)
    step = fleet.compile(workload.loss, workload.model, budget)
    history, peak = train(workload, step)
    assert_same(history, expected)

    report = step.report()
    assert 0.98 * report.peak_bytes <= peak <= report.peak_bytes
    assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.02)
    assert report.capture_peak_bytes <= TIGHT_BUDGETS[name]
    assert report.recomputed_ops > 0
    assert peak <= TIGHT_BUDGETS[name]


@pytest.mark.parametrize("name", workloads.NAMES)
def test_inexact_step_keeps_a_small_budget_and_the_float64_bound(name):
    budget, workload = SMALL_BUDGETS[name], build(name)
    step = fleet.compile(workload.loss, workload.model, budget, exact=False)
    step.prepare(*workload.batch(0))
    assert step.report().capture_peak_bytes <= budget
    batch, gradients = workload.batch(1), []

    def run(action):
        torch.manual_seed(5)
        peak = allocator_peak(action)
        gradients.append(
            torch.cat([p.grad.double().flatten() for p in workload.model.parameters()])
        )
        workload.model.zero_grad()
        return peak

    assert 0.98 * step.report().peak_bytes <= run(lambda: step(*batch)) <= budget
    run(lambda: workload.loss(*batch).backward())
    workload.model.double()
    run(lambda: workload.loss(*map(in_float64, batch)).backward())
    ours, plain, truth = gradients
    assert (ours - truth).norm() <= 2 * (plain - truth).norm()


def test_resident_memory_follows_the_budget_also_while_compiling():
    """At full size, in a process of its own with the C library's default settings."""
    environment = {key: value for key, value in os.environ.items() if "MALLOC" not in key}
    command = [sys.executable, measure.__file__, "peak", "gpt2", "250MiB"]
    peaks = json.loads(subprocess.check_output(command, env=environment | {"OMP_NUM_THREADS": "2"}))
    assert peaks["allocator"] <= 250 * MIB
    assert peaks["resident"] <= (1.1 * 250 + 24) * MIB
    assert peaks["compiling"] <= 350 * MIB
