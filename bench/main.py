"""Measures refleet beside eager PyTorch and per-block checkpointing. See docs/benchmarks.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

MIB = 1 << 20
WORKLOADS = ("llama", "gpt2", "resnet50")

# Every block goes straight back to the system, so resident memory is live memory.
RETURNING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "0"}
# No block does, so nobody pays for page faults.
KEEPING_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
DEFAULT_MALLOC: dict[str, str] = {}


def measure(malloc: dict[str, str], *arguments: object) -> Any:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env={**environment, **malloc}))


def median_with_interval(samples: list[float]) -> str:
    """With the 95% confidence interval that order statistics give."""
    ordered = sorted(samples)
    count = len(ordered)
    left_out = 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) <= 0.025 * 2**count:
        left_out += 1
    low, high = ordered[left_out], ordered[-1 - left_out]
    return f"{statistics.median(ordered):.2f} ({low:.2f} to {high:.2f})"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare_speed(name: str, budget: str, peaks: dict[str, int], rounds: int) -> None:
    peaks = peaks | {budget: measure(RETURNING_MALLOC, "peak", name, budget)["allocator"]}
    seconds = measure(KEEPING_MALLOC, "times", name, rounds, *peaks)
    cells = [f"{peaks['eager'] / MIB:.0f} MiB, {statistics.median(seconds['eager']):.2f} s"]
    for way in ("checkpoint", budget):
        ratios = [ours / eager for ours, eager in zip(seconds[way], seconds["eager"], strict=True)]
        cells.append(f"{peaks[way] / MIB:.0f} MiB, {median_with_interval(ratios)}")
    row(name, *cells)


def show_resident_memory(name: str, budget: str) -> None:
    cells = [f"{int(budget) / MIB:.0f}"]
    for malloc in (RETURNING_MALLOC, DEFAULT_MALLOC):
        result = measure(malloc, "peak", name, budget)
        cells += [f"{result['resident'] / MIB:.0f}", f"{result['compiling'] / MIB:.0f}"]
    row(name, *cells)


def show_start_up(name: str, budget: str) -> None:
    cells = []
    for malloc in (KEEPING_MALLOC, DEFAULT_MALLOC):
        result = measure(malloc, "start_up", name, budget)
        cells += [f"{result['first_step']:.1f} s", f"{result['new_length']:.1f}"]
    row(name, *cells)


def main() -> None:
    tables = ("speed", "resident", "start-up")
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each way")
    parser.add_argument("--budget", type=int, metavar="MIB", help="default: checkpointing's peak")
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("a 95% interval needs at least 6 rounds")

    peaks = {
        name: {
            way: measure(RETURNING_MALLOC, "peak", name, way)["resident"]
            for way in ("eager", "checkpoint")
        }
        for name in options.workloads
    }
    budgets = {
        name: str(options.budget * MIB if options.budget else peaks[name]["checkpoint"])
        for name in peaks
    }
    if "speed" in options.tables:
        header("Peak, time", "Eager", "Checkpoint on every block", "refleet")
        for name, budget in budgets.items():
            compare_speed(name, budget, peaks[name], options.rounds)
    if "resident" in options.tables:
        header("Resident MiB", "Budget", "Step", "Compiling", "Step, default malloc", "Compiling")
        for name, budget in budgets.items():
            show_resident_memory(name, budget)
    if "start-up" in options.tables:
        header("Start-up", "First step", "New length", "First step, default malloc", "New length")
        for name, budget in budgets.items():
            show_start_up(name, budget)


if __name__ == "__main__":
    main()
