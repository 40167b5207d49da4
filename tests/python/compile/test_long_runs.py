"""Many steps, several threads, and Ctrl-C."""

import concurrent.futures
import copy
import ctypes
import functools
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import refleet as fleet
from allocations import allocator_bytes
from harness import Twins, assert_same, mlp, rows, squared, state_of


def resident_bytes():
    """Less the free pages that glibc holds, whose number varies by megabytes from run to run."""
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.filterwarnings("ignore:refleet has captured")
@pytest.mark.parametrize("way", ["compile", "memory_budget"])
def test_two_thousand_steps_of_varying_shapes_stay_flat(way):
    model = mlp(depth=3)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters()), model=model)
    budget = fleet.memory_budget("80%")

    def step(x):
        with budget:
            loss = squared(model, x)
            optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    if way == "compile":
        step = fleet.compile(functools.partial(squared, model), model, optimizer=optimizer)

    def train(count):
        # Every tenth step has one of more shapes than a step keeps programs for.
        for number in range(count):
            step(rows(200 + (number % 7 if number % 10 else 7 + number // 10 % 40)))

    train(400)
    resident = resident_bytes()
    train(1600)
    assert resident_bytes() - resident < 4 << 20
    assert allocator_bytes(lambda: train(40))[1] < 1 << 10


def test_two_compiled_steps_on_two_threads():
    models = [mlp(depth=4, dropout=0) for _ in "ab"]
    plains, batches = copy.deepcopy(models), [rows(200 + number % 3) for number in range(12)]

    def train(model):
        step = fleet.compile(functools.partial(squared, model), model, "70%", fallback=False)
        for x in batches:
            step(x)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(train, models))
    for model, plain in zip(models, plains, strict=True):
        for x in batches:
            squared(plain, x).backward()
        assert_same(state_of(model), state_of(plain))


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def interrupt_soon():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_running_step_with_nothing_changed():
    weight = torch.randn(512, 512) / 23

    def long_loss(model, x):
        loss, y = squared(model, x), weight * x[0, 0]
        for _ in range(75):
            y = (y @ weight).tanh()
        return loss + y.mean()

    twins = Twins(mlp, long_loss).train(rows, steps=2)
    x = rows()
    before = state_of(twins.model)
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        twins.step(x)
        time.sleep(5)
    assert_same(state_of(twins.model), before)
    twins.check_step(x)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_planning():
    first = threading.Semaphore()

    def loss(model, x):
        # The capture's last hook.
        x = x.clone().requires_grad_()
        x.register_hook(lambda _: interrupt_soon() if first.acquire(blocking=False) else None)
        return squared(model, x)

    twins = Twins(lambda: mlp(depth=20), loss, "min")
    with pytest.raises(KeyboardInterrupt):
        twins.step.prepare(rows())
    with pytest.raises(RuntimeError, match="no program yet"):
        twins.step.report()
    twins.check_step(rows())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_waits_for_an_update_to_end(compiled):
    model = mlp()
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters()), model=model)
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    step = fleet.compile(functools.partial(squared, model), model, optimizer=optimizer)
    with pytest.raises(KeyboardInterrupt):
        step(rows()) if compiled else optimizer.minimize(squared(model, rows()))
    assert optimizer.stats().updates == 1
    assert model[0].weight.grad is None
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.usefixtures("ctrl_c")
def test_a_job_that_ignores_ctrl_c_goes_on_ignoring_it():
    def loss(model, x):
        signal.raise_signal(signal.SIGINT)
        return squared(model, x)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Twins(mlp, loss).train(rows, steps=2)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
