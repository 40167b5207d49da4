"""A new length starts from an earlier plan, and a new process from the plans on disk."""

import logging
import os
import pty
import subprocess
import sys

import pytest
import torch

from harness import Twins, mlp, rows, squared
from random_programs import SIDE, RandomProgram, run

BUDGET = 600_000


@pytest.fixture
def logged(caplog):
    """Returns how each plan since the last call was made."""
    caplog.set_level(logging.DEBUG, "refleet")

    def take():
        lines = [record.getMessage() for record in caplog.records]
        caplog.clear()
        return [line.split(" in ")[0] for line in lines if "predicted time" in line]

    return take


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFLEET_PLAN_CACHE", str(tmp_path / "plans"))
    return tmp_path / "plans"


def train(lengths=(512,), budget=BUDGET, depth=8):
    twins = Twins(lambda: mlp(depth=depth), squared, budget)
    for length in lengths:
        twins.train(lambda length=length: rows(length), steps=1)
        assert twins.step.report().measured_peak_bytes <= budget
    assert twins.step.report().recomputed_ops > 0
    return twins.step.report()


def test_new_lengths_adapt_the_first_plan(logged):
    train([512, 480, 431, 499, 480])
    assert logged() == ["planned a step", *3 * ["adapted an earlier plan"]]


def test_one_line_is_logged_with_the_peak_and_the_cost(caplog):
    caplog.set_level(logging.INFO, "refleet")
    train([512, 500])
    (line,) = caplog.messages
    assert all(part in line for part in ("recomputed; peak", "budget 585.9 KiB", "predicted time"))


def test_a_second_start_loads_its_plan(cache, logged):
    train()
    train()
    train([500])
    assert logged() == ["planned a step", *2 * ["loaded a cached plan"]]
    assert len(list(cache.iterdir())) == 2


@pytest.mark.usefixtures("cache")
def test_a_second_start_captures_without_the_steps_kernels():
    peaks = [train().capture_peak_bytes for _ in range(2)]
    assert peaks[1] < peaks[0]


@pytest.mark.usefixtures("cache")
@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_at_their_second_start(seed):
    for _ in range(2):
        twins = Twins(lambda: RandomProgram(seed), run, "1GiB")
        twins.train(lambda: torch.randn(SIDE, SIDE), steps=2)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("other", [{"budget": BUDGET + 50_000}, {"depth": 9}], ids=str)
def test_another_job_plans_for_itself(other, logged):
    train()
    train(**other)
    assert logged() == 2 * ["planned a step"]


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    "other version": lambda data: data.replace(b"plans 1", b"plans 2"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_replaced(name, cache, logged):
    train()
    for path in cache.iterdir():
        path.write_bytes(DAMAGE[name](path.read_bytes()))
    train()
    train()
    assert logged() == [*2 * ["planned a step"], "loaded a cached plan"]


def test_a_cache_that_cannot_be_written_does_not_stop_training(cache, caplog):
    cache.write_text("a file")
    caplog.set_level(logging.DEBUG, "refleet")
    train()
    assert "cannot write the plan cache" in caplog.text
    assert cache.read_text() == "a file"


def test_several_sizes_may_vary_at_once():
    def loss_of(model, x, y):
        return (model(x.flatten(0, 1)) @ model(y).T).square().mean()

    twins, draw = Twins(mlp, loss_of, BUDGET), torch.Generator().manual_seed(0)
    for batch, length, others in torch.randint(2, 24, (12, 3), generator=draw).tolist():
        x = rows(batch * length).view(batch, length, -1)
        twins.train(lambda x=x, others=others: (x, rows(others)), steps=1)


def test_the_profiler_can_record_shapes(capfd):
    twins = Twins(mlp, squared, BUDGET)
    with torch.profiler.profile(record_shapes=True):
        twins.train(lambda: rows(512), steps=3)
    assert "RecordFunction" not in capfd.readouterr().err


def test_progress_shows_only_on_a_terminal(capfd):
    train()
    assert "refleet:" not in capfd.readouterr().err
    script = (
        "import torch, refleet; model = torch.nn.Linear(4, 4);"
        "refleet.compile(lambda x: model(x).sum(), model, '1MiB')(torch.ones(4))"
    )
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=terminal, env=environment, check=True)
    shown = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    assert b"refleet: timing the step's ops" in shown
    assert shown.endswith(b"\r\033[K")
