"""Step time against peak memory, for refleet and for PyTorch's own ways to save memory."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tables import KEEPING_MALLOC, MIB, RETURNING_MALLOC, header, measure, paired_ratio, row

# Budgets in MiB: one for exact=True, then for exact=False one near eager's speed and a small one.
TARGETS = {
    "llama": (210, 140, 55),
    "gpt2": (250, 140, 55),
    "resnet50": (270, 190, 145),
    "llama-4096": (420, 280, 90),
    "bert": (250, 140, 55),
}
PEERS = {
    "half": "Checkpointing",
    "checkpoint": "Checkpointing",
    "selective": "Selective checkpointing",
    "micro-batches": "4 micro-batches",
} | {f"inductor={share}": "torch.compile" for share in (1.0, 0.4, 0.1)}
STYLES = {
    "Eager": ("black", "*"),
    "Checkpointing": ("tab:gray", "s"),
    "Selective checkpointing": ("tab:brown", "D"),
    "4 micro-batches": ("tab:green", "^"),
    "torch.compile": ("tab:orange", "v"),
    "refleet, exact": ("tab:cyan", "o"),
    "refleet, exact=False": ("tab:blue", "o"),
}


@dataclasses.dataclass(frozen=True)
class Point:
    family: str
    mebibytes: float
    ratio: float


def _median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def _target_ways(name: str) -> list[str]:
    exact, *others = TARGETS[name]
    return [f"{exact}MiB", *(f"inexact={budget}MiB" for budget in others)]


def show_targets(workloads: Sequence[str], rounds: int) -> dict[str, list[Point]]:
    header("Peak, time", "Eager", "exact=True", "exact=False", "exact=False, small")
    points: dict[str, list[Point]] = {}
    for name in workloads:
        ways = _target_ways(name)
        found = measure(KEEPING_MALLOC, "times", name, rounds, "eager", *ways)
        seconds, reports = found["seconds"], found["reports"]
        plain = reports[ways[0]]["plain_peak"] / MIB
        cells = [f"{plain:.0f} MiB, {statistics.median(seconds['eager']):.2f} s"]
        points[name] = [Point("Eager", plain, 1)]
        for way in ways:
            report = reports[way]
            cells.append(
                f"{report['peak'] / MIB:.0f} MiB, {paired_ratio(seconds[way], seconds['eager'])}; "
                f"predicted {report['predicted']:.2f}, capture {report['compiling'] / MIB:.0f} MiB"
            )
            family = "refleet, exact=False" if "=" in way else "refleet, exact"
            ratio = _median_ratio(seconds[way], seconds["eager"])
            points[name].append(Point(family, report["peak"] / MIB, ratio))
        row(name, *cells)
    return points


def _against(name: str, peer: str, family: str, rounds: int) -> list[Point]:
    """Times eager, the peer, and refleet with the peer's peak as its budget, in a new process."""
    peak = measure(RETURNING_MALLOC, "peak", name, peer)["resident"]
    ours = f"inexact={peak}"
    found = measure(KEEPING_MALLOC, "times", name, rounds, "eager", peer, ours)
    seconds = found["seconds"]
    row(
        f"{name}, {peer}",
        f"{peak / MIB:.0f} MiB",
        *(paired_ratio(seconds[way], seconds["eager"]) for way in (peer, ours)),
    )
    peaks = {peer: peak, ours: found["reports"][ours]["peak"]}
    return [
        Point(own, peaks[way] / MIB, _median_ratio(seconds[way], seconds["eager"]))
        for way, own in ((peer, family), (ours, "refleet, exact=False"))
    ]


def _draw(points: dict[str, list[Point]], picture: Path) -> None:
    figure = Figure(figsize=(3.6 * len(points), 3.7), layout="constrained")
    panels = figure.subplots(1, len(points), sharey=True, squeeze=False)[0]
    for panel, (name, found) in zip(panels, points.items(), strict=True):
        for family, (colour, marker) in STYLES.items():
            own = sorted((p.mebibytes, p.ratio) for p in found if p.family == family)
            if own:
                panel.plot(*zip(*own, strict=True), color=colour, marker=marker, label=family)
        panel.set(title=name, xlabel="Peak (MiB)", xlim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Step time, eager = 1")
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=len(points) + 1)
    figure.savefig(picture, dpi=130)


def show_curves(workloads: Sequence[str], peers: Sequence[str], rounds: int, picture: Path) -> None:
    points = show_targets(workloads, rounds)
    header("At each peer's peak", "Peak", "Peer", "refleet, exact=False")
    for name in workloads:
        for peer in peers:
            # Micro-batches cannot split a single sequence, and would change batch norm's results.
            if peer != "micro-batches" or name not in ("llama-4096", "resnet50"):
                points[name] += _against(name, peer, PEERS[peer], max(rounds // 3, 6))
    _draw(points, picture)
