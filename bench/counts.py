"""Counts the memory and work of a full-size GPU step on a simulated device that holds no data."""

import argparse
import dataclasses
import gc
import importlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

import refleet
import ways
import workloads
from tables import header, row

GIB = 1 << 30
# The device's memory. It is this large so that eager PyTorch always fits and can be counted.
CAPACITY = 4096 * GIB
# The first steps capture and plan, so the third is the one to count.
STEPS = 3


@dataclasses.dataclass(frozen=True)
class Count:
    """The last step's counts. Peaks include gradients, but not what exists between steps."""

    peak: int
    # The next two are the highest over all steps, including those that capture.
    reserved: int
    highest_peak: int
    launches: int
    flops: int
    traffic: int
    waits: int


@dataclasses.dataclass(frozen=True)
class Limits:
    peak: float
    traffic: float
    more_flops: float

    def missed_by(self, ours: Count, eager: Count) -> list[str]:
        kept = {
            "peak": ours.highest_peak <= self.peak,
            "reserved": ours.reserved <= 1.1 * self.peak + GIB / 4,
            "traffic": ours.traffic <= self.traffic,
            "arithmetic": ours.flops <= (1 + self.more_flops) * eager.flops,
        }
        return [name for name, is_kept in kept.items() if not is_kept]

    def __str__(self) -> str:
        return f"{self.peak / GIB:g} GiB, {self.traffic / 1e9:g} GB, {self.more_flops:+.0%}"


LIMITS = {
    "llama-1b": {
        "exact=16GiB": Limits(16 * GIB, 110e9, 0.05),
        "inexact=9GiB": Limits(9 * GIB, 55e9, 0.02),
        "inexact=4.5GiB": Limits(4.5 * GIB, 65e9, 0.16),
    }
}


def make_step(workload: workloads.Workload, way: str) -> Callable[..., object]:
    kind, _, budget = way.partition("=")
    if kind not in ("exact", "inexact"):
        return ways.make_step(workload, way)
    limit = None if budget == "none" else budget
    return refleet.compile(
        workload.loss, workload.model, limit, exact=kind == "exact", fallback=False
    )


def count(sim: Any, workload: workloads.Workload, step: Callable[..., object]) -> Count:
    def read(statistic: str) -> int:
        return int(sim.memory_stats()[statistic])

    batch, peaks, most_reserved = workload.batch(0), [], 0
    gc.collect()
    sim.empty_cache()
    requested = read("requested_bytes.all.current")
    reserved = read("reserved_bytes.all.current")
    for _ in range(STEPS):
        workload.model.zero_grad()
        sim.reset_peak_memory_stats()
        before = sim.counts()
        step(*batch)
        spent = sim.counts() - before
        peaks.append(read("requested_bytes.all.peak") - requested)
        most_reserved = max(most_reserved, read("reserved_bytes.all.peak") - reserved)
    return Count(
        peak=peaks[-1],
        reserved=most_reserved,
        highest_peak=max(peaks),
        launches=spent.launches,
        flops=spent.flops,
        traffic=spent.traffic,
        waits=spent.waits,
    )


def show(way: str, ours: Count, eager: Count, limits: Limits | None) -> bool:
    """Prints the way's row, and returns whether it keeps its limits."""
    missed = limits.missed_by(ours, eager) if limits else []
    verdict = f"miss: {', '.join(missed)}" if missed else "pass"
    row(
        way,
        *(f"{size / GIB:.2f}" for size in (ours.peak, ours.highest_peak, ours.reserved)),
        f"{ours.launches:,}",
        f"{ours.flops / 1e12:.1f} ({ours.flops / eager.flops - 1:+.1%})",
        f"{ours.traffic / 1e9:.1f}",
        str(ours.waits),
        f"{limits}: {verdict}" if limits else "",
    )
    return not missed


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench counts", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=workloads.GPU_NAMES, default="llama-1b")
    parser.add_argument(
        "--ways",
        nargs="*",
        metavar="WAY",
        help="besides eager: checkpoint, selective, exact=BUDGET, inexact=BUDGET, scope=BUDGET or "
        "attach=BUDGET (default: those that have limits)",
    )
    parser.add_argument("--small", action="store_true", help="two layers and short rows")
    parser.add_argument(
        "--details",
        type=argparse.FileType("w"),
        metavar="FILE",
        help="where refleet's reports and programs go",
    )
    options = parser.parse_args(arguments)
    for way in options.ways or ():
        kind, _, budget = way.partition("=")
        if kind not in (
            ("exact", "inexact", "scope", "attach") if budget else ("checkpoint", "selective")
        ):
            parser.error(f"unknown way '{way}'; --help lists them")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        sim: Any = importlib.import_module("simulated_device")
    except ImportError:
        sys.exit("counting needs a build with -DREFLEET_BUILD_SIMULATED_DEVICE=ON")
    limits = {} if options.small else LIMITS.get(options.workload, {})

    def count_way(way: str) -> Count:
        with sim.counting(), sim.capacity(CAPACITY):
            workload = workloads.build(options.workload, "sim", options.small)
            step = make_step(workload, way)
            counted = count(sim, workload, step)
        if options.details and isinstance(step, refleet.Step):
            print(way, step.report(), step.program, sep="\n", file=options.details, flush=True)
        return counted

    sizes = ("Peak, GiB", "With capture", "Reserved")
    header(options.workload, *sizes, "Launches", "TFLOP", "Traffic, GB", "Waits", "Limits")
    eager = count_way("eager")
    kept = [show("eager", eager, eager, None)]
    for way in limits if options.ways is None else options.ways:
        try:
            kept.append(show(way, count_way(way), eager, limits.get(way)))
        except (RuntimeError, ValueError) as error:
            traceback.print_exc(file=options.details)
            row(way, *[""] * 7, f"miss: {type(error).__name__}")
            kept.append(False)
    return 0 if all(kept) else 1


if __name__ == "__main__":
    sys.exit(main())
