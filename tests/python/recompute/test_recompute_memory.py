"""Eager recomputation and offloading really free memory, and leak nothing."""

import contextlib
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_bytes, allocator_peak
from harness import mlp, rows
from regions import assert_equals_plain, directly


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def deep_loss(model, way, x):
    for _ in range(12):
        x = way(model, x)
    return x.sum()


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_peak_falls(region, training, retain_graph):
    model, x = mlp(depth=4).train(training), rows(2048)

    def peak(way):
        return allocator_peak(lambda: deep_loss(model, way, x).backward(retain_graph=retain_graph))

    assert peak(region) < 0.3 * peak(directly)


def test_nothing_leaks_with_or_without_backward(region):
    model = mlp(depth=1)
    region(model, rows()).sum().backward()

    def train(steps=300):
        for number in range(steps):
            with torch.autocast("cpu"):
                loss = region(model, region(model, rows())).sum()
            if number % 3:
                loss.backward()

    with without_collector():
        assert allocator_bytes(lambda: train(60))[1] <= 0
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        train()
        assert int(Path("/proc/self/statm").read_text().split()[1]) - pages < 256


def test_closure_that_reaches_its_own_output(region):
    def run():
        box = []
        box.append(region(lambda x: x.sin() * len([box]), rows().requires_grad_()))
        box[0].sum().backward()
        return weakref.ref(box[0])

    with without_collector():
        assert run()() is None


def test_chunking_the_loss_lowers_the_peak(region):
    head, x, labels = nn.Linear(32, 4096), rows(1024), torch.randint(4096, (1024,))

    def part(x, labels):
        return F.cross_entropy(head(x), labels, reduction="sum")

    def scenario(model, way):
        chunks = zip(x.chunk(8), labels.chunk(8), strict=True)
        model.zero_grad()
        sum(way(part, *chunk) for chunk in chunks).backward()

    step = fleet.compile(part, head)
    step.prepare(x, labels)
    assert "f32[1024, 4096] from aten::_log_softmax" in str(step.report())
    assert allocator_peak(lambda: scenario(head, region)) < step.report().plain_peak_bytes / 5
    assert_equals_plain(lambda: head, scenario, region)


def offloading(region, indices=(0,)):
    return lambda function, *args: region(function, *args, offload_indices=indices)


def open_files(folder):
    links = [Path(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [link for link in links if link.is_symlink() and str(folder) in str(link.readlink())]


def test_offload_frees_the_inputs_and_leaves_no_file(region, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLEET_OFFLOAD_DIR", str(tmp_path))
    model, x, losses = mlp(depth=1), rows(2048), []

    def kept(way):
        return allocator_bytes(lambda: losses.append(deep_loss(model, way, x)))[1]

    assert kept(region) > 10 * x.nbytes
    assert kept(offloading(region)) < x.nbytes / 10
    assert len(open_files(tmp_path)) == 1
    assert not list(tmp_path.iterdir())
    losses.pop().backward()
    assert not open_files(tmp_path)


@pytest.mark.parametrize("way_of_moving", ["recompute", "hybrid"])
def test_offloaded_inputs_come_back_as_they_were(region, way_of_moving):
    def scenario(model, way):
        layouts = []

        def block(*inputs):
            layouts.append([t if t is None else (t.dtype, t.shape, t.stride()) for t in inputs])
            return model(sum(t.real for t in inputs if t is not None and t.numel())).sin()

        hidden = model(rows())
        inputs = [
            hidden.t().contiguous().t(),
            torch.cat([hidden, hidden], 1)[:, 1::2],
            hidden[3].expand(256, 32),
            None,
            hidden > 0,
            torch.randint(5, (256, 32)),
            torch.complex(hidden, hidden).conj(),
            hidden[:0],
            model.bias,
        ]
        way(block, *inputs).sum().backward()
        assert layouts[-1] == layouts[0]

    def hybrid(function, *args):
        ctx = {"mp_group": fleet.init(), "offload": True, "partition": True}
        return fleet.recompute_hybrid(ctx, function, *args)

    way = hybrid if way_of_moving == "hybrid" else offloading(region, range(9))
    assert_equals_plain(lambda: nn.Linear(32, 32), scenario, way)


def test_weights_are_not_offloaded(region, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLEET_OFFLOAD_DIR", str(tmp_path))
    y = region(torch.sin, nn.Parameter(rows()), offload_indices=[0])
    assert y.requires_grad
    assert not open_files(tmp_path)


def test_folder_that_does_not_exist(monkeypatch):
    monkeypatch.setenv("REFLEET_OFFLOAD_DIR", "/no/such/folder")
    with pytest.raises(RuntimeError, match=r"/no/such/folder.*REFLEET_OFFLOAD_DIR"):
        fleet.recompute(mlp(), rows(), offload_indices=[0])


KILLED = """
import os, signal, torch, refleet
x = torch.ones(9, requires_grad=True)
kept = refleet.recompute(torch.sin, x * 2, offload_indices=[0])
os.environ["REFLEET_OFFLOAD_DIR"] = "/dev/shm"
in_memory = refleet.recompute(torch.sin, x * 2, offload_indices=[0])
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_kill_leaves_no_file_and_a_folder_in_memory_warns(tmp_path):
    environment = {**os.environ, "REFLEET_OFFLOAD_DIR": str(tmp_path)}
    command = [sys.executable, "-c", KILLED]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == -9
    assert "saves no memory" in result.stderr
    assert not list(tmp_path.iterdir())
