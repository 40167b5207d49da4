"""Measures refleet beside eager PyTorch and per-block checkpointing. See docs/benchmarks.md."""

import argparse
import functools
import statistics
from typing import Any

import strategies
from tables import (
    DEFAULT_MALLOC,
    KEEPING_MALLOC,
    RETURNING_MALLOC,
    header,
    measure,
    paired_ratio,
    row,
)

MIB = 1 << 20
WORKLOADS = ("llama", "gpt2", "resnet50")
MODES = ("", "-reentrant")
SPEED_HEADER = ("Peak, time", "Eager", "Checkpoint on every block", "refleet")


@functools.cache
def peaks(name: str, way: str) -> Any:
    return measure(RETURNING_MALLOC, "peak", name, way)


def resident_peak(name: str, way: str) -> int:
    return int(peaks(name, way)["resident"])


def speed_row(name: str, bytes_by_way: dict[str, int], seconds: dict[str, list[float]]) -> None:
    """Eager comes first in `bytes_by_way`."""
    cells = []
    for way, peak in bytes_by_way.items():
        if way == "eager":
            median = statistics.median(seconds[way])
            time = f"{median:.2f} s" if median >= 0.2 else f"{median * 1e3:.1f} ms"
        else:
            time = paired_ratio(seconds[way], seconds["eager"])
        cells.append(f"{peak / MIB:.0f} MiB, {time}")
    row(name, *cells)


def compare_speed(name: str, budget: str, rounds: int) -> None:
    bytes_by_way = {way: resident_peak(name, way) for way in ("eager", "checkpoint")}
    bytes_by_way[budget] = peaks(name, budget)["allocator"]
    speed_row(name, bytes_by_way, measure(KEEPING_MALLOC, "times", name, rounds, *bytes_by_way))


def compare_speed_on_device(name: str, device: str, budget_mib: int | None, rounds: int) -> None:
    budget = [budget_mib * MIB] if budget_mib else []
    result = measure(DEFAULT_MALLOC, "on_device", name, device, rounds, *budget)
    speed_row(name, result["peaks"], result["seconds"])


def compare_by_hand(name: str, rounds: int) -> None:
    ways = [way + mode for mode in MODES for way in ("checkpoint", "recompute")]
    seconds = measure(KEEPING_MALLOC, "times", name, rounds, *ways)
    cells = []
    for mode in MODES:
        ours, theirs = (
            resident_peak(name, way + mode) / MIB for way in ("recompute", "checkpoint")
        )
        ratio = paired_ratio(seconds["recompute" + mode], seconds["checkpoint" + mode])
        cells.append(f"{ours:.1f} against {theirs:.1f} MiB, {ratio}")
    row(name, *cells)


def compare_region_costs(rounds: int) -> None:
    costs = measure(KEEPING_MALLOC, "region_costs", rounds)
    cells = []
    for mode in MODES:
        ours, theirs = costs["recompute" + mode], costs["checkpoint" + mode]
        cells.append(
            f"{statistics.median(ours):.0f} against {statistics.median(theirs):.0f} us, "
            + paired_ratio(ours, theirs)
        )
    row("a tiny region", *cells)


def show_resident_memory(name: str, budget: str) -> None:
    cells = [f"{int(budget) / MIB:.0f}"]
    for result in (peaks(name, budget), measure(DEFAULT_MALLOC, "peak", name, budget)):
        cells += [f"{result['resident'] / MIB:.0f}", f"{result['compiling'] / MIB:.0f}"]
    row(name, *cells)


def show_start_up(name: str, budget: str) -> None:
    cells = []
    for malloc in (KEEPING_MALLOC, DEFAULT_MALLOC):
        result = measure(malloc, "start_up", name, budget)
        cells += [f"{result['first_step']:.1f} s", f"{result['new_length']:.1f}"]
    row(name, *cells)


def main() -> None:
    tables = ("speed", "resident", "start-up", "by-hand", *strategies.TABLES)
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each way")
    parser.add_argument("--budget", type=int, metavar="MIB", help="default: checkpointing's peak")
    parser.add_argument("--device", default="cpu", help="others than cpu have the speed table only")
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("a 95% interval needs at least 6 rounds")
    if options.device != "cpu":
        if options.tables not in (tables, ["speed"]):
            parser.error("only the speed table can be measured on a device")
        header(*SPEED_HEADER)
        for name in options.workloads:
            compare_speed_on_device(name, options.device, options.budget, options.rounds)
        return

    budgets = {
        name: str(options.budget * MIB if options.budget else resident_peak(name, "checkpoint"))
        for name in options.workloads
        if {"speed", "resident", "start-up"} & set(options.tables)
    }
    if "speed" in options.tables:
        header(*SPEED_HEADER)
        for name, budget in budgets.items():
            compare_speed(name, budget, options.rounds)
    if "resident" in options.tables:
        header("Resident MiB", "Budget", "Step", "Compiling", "Step, default malloc", "Compiling")
        for name, budget in budgets.items():
            show_resident_memory(name, budget)
    if "start-up" in options.tables:
        header("Start-up", "First step", "New length", "First step, default malloc", "New length")
        for name, budget in budgets.items():
            show_start_up(name, budget)
    if "by-hand" in options.tables:
        header("recompute against checkpoint", "Hooks", "Reentrant")
        for name in options.workloads:
            compare_by_hand(name, options.rounds)
        compare_region_costs(options.rounds)
    for name, show in strategies.TABLES.items():
        if name in options.tables:
            show(options.workloads, options.rounds)


if __name__ == "__main__":
    main()
