"""Prints the benchmark tables for data parallelism, LARS and LAMB, DGC and LocalSGD."""

import itertools
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tables import KEEPING_MALLOC, header, measure, paired_ratio, row

SAVERS = ("fp16_allreduce", "dgc", "localsgd")
LINK_MEGABITS = (10_000, 3_000, 1_000, 300)
LINK_ROUNDS = 6
# Short sequences and small images leave mostly communication and the update.
SHARDING_SIZES = ("whole", "short")

TRAINING_STEPS = 300
TRAINING_STRATEGIES = {
    "dense": "",
    "dgc": "dgc: true dgc_configs { rampup_step: 60 sparsity: [0.75, 0.94, 0.98, 0.996, 0.999] }",
    "localsgd": "localsgd: true localsgd_configs { k_steps: 4 }",
}


def compare_with_ddp(workloads: Sequence[str], rounds: int) -> None:
    header("Two ranks", "DDP", "Eager", "Program")
    for name in workloads:
        seconds = measure(KEEPING_MALLOC, "against_ddp", name, rounds, script="ranks.py")
        ratios = [paired_ratio(seconds[way], seconds["ddp"]) for way in ("dense", "program")]
        row(name, f"{statistics.median(seconds['ddp']):.2f} s", *ratios)


def compare_sharding(workloads: Sequence[str], rounds: int) -> None:
    header("Two ranks", "ZeroRedundancyOptimizer", "Stage 1", "FSDP2, no resharding", "Stage 2")
    for name, size in itertools.product(workloads, SHARDING_SIZES):
        seconds = measure(KEEPING_MALLOC, "sharding", name, rounds, size, script="ranks.py")
        cells = []
        for peer, ours in (("zero", "sharding"), ("fsdp2", "stage 2")):
            cells.append(f"{statistics.median(seconds[peer]):.2f} s")
            cells.append(paired_ratio(seconds[ours], seconds[peer]))
        row(f"{name}, {size}", *cells)


def compare_under_fsdp2(workloads: Sequence[str], rounds: int) -> None:
    header("Under FSDP2", "Plain", "Checkpoints", "Eager budget", "Of checkpoints", "Same bits")
    for name in workloads:
        result = measure(KEEPING_MALLOC, "budget_under_fsdp2", name, rounds, script="ranks.py")
        seconds = result["seconds"]
        cells = [
            f"{peak / 2**20:.0f} MiB, {statistics.median(times):.2f} s"
            for peak, times in zip(result["peaks"], seconds.values(), strict=True)
        ]
        ratio = paired_ratio(seconds["budget"], seconds["checkpoints"])
        row(name, *cells, ratio, "yes" if result["same"] else "no")


def compare_updates(_: Sequence[str], rounds: int) -> None:
    header("25 million parameters", "Fused Adam", "LARS", "LAMB")
    for name, seconds in measure(KEEPING_MALLOC, rounds, script="updates.py").items():
        ratios = [paired_ratio(seconds[way], seconds["adam"]) for way in ("lars", "lamb")]
        row(name, f"{statistics.median(seconds['adam']) * 1e3:.0f} ms", *ratios)


def compare_wire_bytes(workloads: Sequence[str], _: int) -> None:
    header("Sent by a rank in a step", "Dense", *SAVERS)
    for name in workloads:
        sent = measure(KEEPING_MALLOC, "wire_bytes", name, script="ranks.py")
        savings = [f"1/{sent['dense'] / sent[way]:.1f}" for way in SAVERS]
        row(name, f"{sent['dense'] / 1e6:.1f} MB", *savings)


def compare_on_links(workloads: Sequence[str], _: int) -> None:
    name = workloads[0]
    header(f"{name}, link", "Dense", *SAVERS)
    links = measure(
        KEEPING_MALLOC, "on_links", name, LINK_ROUNDS, *LINK_MEGABITS, script="ranks.py"
    )
    for megabits, seconds in links.items():
        ratios = [paired_ratio(seconds[way], seconds["dense"]) for way in SAVERS]
        row(
            f"{int(megabits) / 1000:g} Gbit/s",
            f"{statistics.median(seconds['dense']):.2f} s",
            *ratios,
        )


def _final_loss(strategy: str, seed: int) -> float:
    threads = max(len(os.sched_getaffinity(0)) // 2, 1)
    local = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "strategy.prototxt")
        file.write_text(strategy)
        command = (
            "mpiexec -hosts 127.0.0.1 -iface lo -n 2 refleet train --optimizer sgd "
            f"--memory-budget none --steps {TRAINING_STEPS} --decay-steps {TRAINING_STEPS} "
            f"--seed {seed} --strategy"
        )
        output = subprocess.check_output(
            [*command.split(), file], env={**os.environ, **local, **KEEPING_MALLOC}, text=True
        )
    return float(re.findall(r"Loss over the text: (\S+)", output)[0])


def compare_final_losses(_: Sequence[str], __: int) -> None:
    header("Final loss", *TRAINING_STRATEGIES)
    for seed in range(2):
        dense, *others = (_final_loss(text, seed) for text in TRAINING_STRATEGIES.values())
        row(f"seed {seed}", f"{dense:.3f}", *(f"{x:.3f} ({x / dense - 1:+.1%})" for x in others))


TABLES: dict[str, Callable[[Sequence[str], int], None]] = {
    "ddp": compare_with_ddp,
    "sharding": compare_sharding,
    "fsdp2": compare_under_fsdp2,
    "updates": compare_updates,
    "wire": compare_wire_bytes,
    "links": compare_on_links,
    "convergence": compare_final_losses,
}
