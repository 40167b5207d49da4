"""What a compiled step takes from the system: between steps, under a limit, and over time."""

import contextlib
import ctypes
import gc
import mmap
import re
import resource
from pathlib import Path

import pytest
import torch

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, mlp, rows, squared

MIB = 1 << 20


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def settled(field):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes(field)


@contextlib.contextmanager
def only_free(count):
    """Lets the process take `count` more bytes."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (settled("VmData") + count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def wide_step(budget, depth=1):
    """Its tensors have 39 MiB, a size that glibc maps and unmaps at every use."""
    model, x = torch.nn.Linear(16, 1024), rows(10_000, 16)

    def loss_fn():
        y = model(x)
        for _ in range(depth):
            y = y.sin()
        return y.sum()

    return model, fleet.compile(loss_fn, model, budget), loss_fn


def test_a_step_holds_nothing_between_steps_and_maps_only_its_peak():
    model, step, loss_fn = wide_step(None, depth=2)
    # MKL takes its own buffers here.
    loss_fn().backward(), model.zero_grad()
    before = settled("VmRSS"), status_bytes("VmData")
    for _ in range(3):
        step(), model.zero_grad()
    peak = step.report().peak_bytes
    assert status_bytes("VmRSS") - before[0] < peak / 8
    assert status_bytes("VmData") - before[1] < peak / 8
    with only_free(peak + 16 * MIB):
        step(), model.zero_grad()
    assert allocator_peak(step) == step.report().measured_peak_bytes


def test_a_steady_step_faults_in_no_more_than_its_peak():
    model, step, _ = wide_step(None, depth=3)
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step(), model.zero_grad()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults * resource.getpagesize() < 1.1 * step.report().peak_bytes


@pytest.mark.filterwarnings("ignore:refleet has captured")
def test_new_shapes_do_not_grow_the_process():
    model = mlp(depth=6)
    step = fleet.compile(lambda x: squared(model, x), model, "80%")
    resident = []
    for number in range(70):
        step(rows(1000 + number)), model.zero_grad()
        # By then the step has as many programs as it keeps.
        resident.append(settled("VmRSS") if number == 34 else status_bytes("VmRSS"))
    assert max(resident[34:]) - resident[34] < 12 * MIB


def test_results_that_outlive_many_steps_stay_right_and_are_returned_when_freed():
    model, x = torch.nn.Linear(16, 1024), rows(2304, 16)

    def loss_fn():
        y = model(x)
        return y.sum(), y[:64] * 2

    step, expected = fleet.compile(loss_fn, model), loss_fn()[1].detach()
    step(), step(), step()
    before = settled("VmRSS"), len(Path("/proc/self/maps").read_text().splitlines())
    kept = [step()[1] for _ in range(100)]
    assert len(Path("/proc/self/maps").read_text().splitlines()) - before[1] < 90
    assert_same(kept, [expected] * 100)
    del kept
    assert settled("VmRSS") - before[0] < 4 * MIB


def test_losses_that_are_kept_do_not_drive_results_out_of_the_arena():
    model, x = torch.nn.Linear(16, 1024), rows(2304, 16)
    step = fleet.compile(lambda: ((y := model(x)).sum(), y), model)
    losses = [step()[0] for _ in range(70)]
    with only_free(step.report().peak_bytes + 5 * MIB):
        result = step()[1]
    assert_same(losses, [result.sum()] * 70)


def test_auto_follows_the_free_memory_up_and_down():
    model, step, _ = wide_step("auto", depth=3)
    plans = []
    for free in (150, 2000, 150, 2000):
        with only_free(free * MIB):
            step(), model.zero_grad()
        plans.append((step.report().recomputed_ops, step.program))
        assert step.report().measured_peak_bytes < free * MIB
    assert plans[0][0] > 0 == plans[1][0]
    assert plans[2:] == plans[:2]


def test_auto_plans_again_when_an_optimizer_has_taken_memory():
    model, step, loss_fn = wide_step("auto", depth=4)
    expected = torch.autograd.grad(loss_fn(), model.weight)[0]
    with only_free(320 * MIB):
        step(), model.zero_grad()
        first = step.report()
        # A tensor might fit into a hole that earlier tests have left in the heap.
        state = mmap.mmap(-1, 150 * MIB, flags=mmap.MAP_PRIVATE)
        step()
    assert first.recomputed_ops == 0 and first.peak_bytes > 320 * MIB - len(state)
    assert step.report().measured_peak_bytes <= step.report().budget_bytes < 170 * MIB
    assert_same(model.weight.grad, expected)
