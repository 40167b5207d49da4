"""Takes one measurement and prints it as JSON. tables.py runs this in a new process each time."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import refleet
import workloads
from allocations import allocator_peak
from ways import BY_HAND, InScope, make_step

# compile() plans in its first step, and has laid out its arena by the third.
WARM_STEPS = 3


def status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if match is None:
        raise RuntimeError(f"/proc/self/status has no {field}")
    return int(match[1]) * 1024


def reset_high_water_mark() -> None:
    Path("/proc/self/clear_refs").write_text("5")


class Runner:
    """A workload, trained in one of make_step's ways."""

    def __init__(self, name: str, way: str) -> None:
        self.workload = workloads.build(name)
        self._batches = [self.workload.batch(seed) for seed in range(2)]
        self._steps_taken = 0
        self._step = make_step(self.workload, way)
        self.compiled = self._step if isinstance(self._step, refleet.Step) else None
        self.reporter = self._step.budget if isinstance(self._step, InScope) else self.compiled

    def step(self, batch: workloads.Batch | None = None) -> float:
        """Runs one step, clears the gradients, and returns the seconds that the step took."""
        self._steps_taken += 1
        batch = batch or self._batches[self._steps_taken % 2]
        start = time.perf_counter()
        self._step(*batch)
        seconds = time.perf_counter() - start
        self.workload.model.zero_grad()
        return seconds


def peak(name: str, way: str) -> dict[str, int]:
    """Measures resident memory's rise in a warm step; for refleet, from before it compiles."""
    runner = Runner(name, way)
    base = status_bytes("VmRSS")
    reset_high_water_mark()
    for _ in range(1 if runner.compiled is None else WARM_STEPS):
        runner.step()
    compiling = status_bytes("VmHWM") - base
    if runner.compiled is None:
        base = status_bytes("VmRSS")
    reset_high_water_mark()
    runner.step()
    result = {"resident": status_bytes("VmHWM") - base, "compiling": compiling}
    if runner.compiled is not None:
        result["allocator"] = runner.compiled.report().measured_peak_bytes
    return result


def first_peak(name: str, way: str) -> dict[str, int | None]:
    """Measures the allocator's peak in a first step, with compiling. None means no plan fits."""
    runner = Runner(name, way)
    if runner.compiled is None:
        return {"peak": allocator_peak(runner.step)}
    try:
        runner.compiled.prepare(*runner.workload.batch(0))
    except refleet.BudgetError:
        return {"peak": None}
    report = runner.compiled.report()
    if report.capture_peak_bytes <= (report.budget_bytes or 0):
        runner.step()
    return {"peak": max(runner.compiled.report().measured_peak_bytes, report.capture_peak_bytes)}


def times(name: str, rounds: str, *ways: str) -> dict[str, object]:
    runners = [(way, Runner(name, way)) for way in ways]
    seconds = _interleave(runners, int(rounds))
    reports = {way: runner.reporter.report() for way, runner in runners if runner.reporter}
    return {
        "seconds": seconds,
        "reports": {
            way: {
                "peak": report.measured_peak_bytes,
                "plain_peak": report.plain_peak_bytes,
                "compiling": report.capture_peak_bytes,
                "predicted": 1 + report.predicted_overhead,
            }
            for way, report in reports.items()
        },
    }


def _interleave(runners: list[tuple[str, Runner]], rounds: int) -> dict[str, list[float]]:
    """Times the steps. Each round runs every way once, and starts with a different one."""
    seconds: dict[str, list[float]] = {way: [] for way, _ in runners}
    for number in range(-WARM_STEPS, rounds):
        first = number % len(runners)
        for way, runner in runners[first:] + runners[:first]:
            taken = runner.step()
            if number >= 0:
                seconds[way].append(taken)
    return seconds


def region_costs(rounds: str) -> dict[str, list[float]]:
    """Measures the microseconds that each way of recomputing adds to a tiny layer's step."""
    regions = 100
    layer, start_tensor = torch.nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)

    def microseconds(way: Callable[..., Any]) -> float:
        x, start = start_tensor, time.perf_counter()
        for _ in range(regions):
            x = way(lambda x: layer(x).tanh(), x)
        torch.autograd.backward(x.sum())
        return (time.perf_counter() - start) * 1e6 / regions

    costs: dict[str, list[float]] = {name: [] for name in BY_HAND}
    for _ in range(WARM_STEPS + int(rounds)):
        for name, way in BY_HAND.items():
            costs[name].append(microseconds(way) - microseconds(lambda block, x: block(x)))
    return {name: samples[WARM_STEPS:] for name, samples in costs.items()}


if __name__ == "__main__":
    measurements: dict[str, Callable[..., object]] = {
        "peak": peak,
        "first_peak": first_peak,
        "times": times,
        "region_costs": region_costs,
    }
    print(json.dumps(measurements[sys.argv[1]](*sys.argv[2:])))
