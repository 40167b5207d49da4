"""Measures attach() in real trainers, beside their own gradient checkpointing."""

import argparse
import ctypes
import dataclasses
import functools
import gc
import multiprocessing
import tempfile
import time
import warnings

import torch

import refleet
from measure import reset_high_water_mark, status_bytes
from tables import MIB, header, row
from trainer_jobs import JOBS, Sizes, be_quiet, pretrained

# mallopt's parameters, and the values that tables.py gives through the environment.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_RETURNING = {_MMAP_THRESHOLD: 32768, _TRIM_THRESHOLD: 0}
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}


@dataclasses.dataclass(frozen=True)
class Result:
    peak_bytes: int
    gradient_bytes: int
    seconds: float
    processor_seconds: float
    loss: float
    report: str


def _run(
    name: str, sizes: Sizes, malloc: dict[int, int], budget: int | None, exact: bool
) -> Result:
    libc = ctypes.CDLL(None)
    for parameter, value in malloc.items():
        libc.mallopt(parameter, value)
    job = JOBS[name](sizes)
    gc.collect()
    libc.malloc_trim(0)
    base = status_bytes("VmRSS")
    reset_high_water_mark()
    start, processor_start = time.perf_counter(), time.process_time()
    attached = None if budget is None else refleet.attach(job.target, budget, exact=exact)
    loss = job.run()
    return Result(
        status_bytes("VmHWM") - base,
        sum(weight.nbytes for weight in job.model.parameters() if weight.requires_grad),
        time.perf_counter() - start,
        time.process_time() - processor_start,
        loss,
        str(attached.report()) if attached else "",
    )


@functools.cache
def measure(name: str, sizes: Sizes, is_timed: bool, budget: int | None, exact: bool) -> Result:
    """In a process of its own, which is forked, since the trainers take long to import."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_run, (name, sizes, _KEEPING if is_timed else _RETURNING, budget, exact))


def targets(name: str, sizes: Sizes) -> tuple[int, float]:
    """The peak that refleet aims for, and its time as a share of checkpointing's."""
    peer = measure(name, sizes, False, None, True)
    if name.startswith("lora"):
        return peer.peak_bytes // 3, 1
    if name.startswith("whole"):
        return peer.gradient_bytes + targets(name.replace("whole", "lora"), sizes)[0], 1
    return (peer.peak_bytes, 0.9) if name == "lightning" else (peer.peak_bytes // 2, 1)


def compare(name: str, sizes: Sizes, options: argparse.Namespace) -> None:
    # Emulated matrix products are so slow that a short run gives the time too.
    is_slow = name.endswith("bfloat16") and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    few = dataclasses.replace(sizes, steps=min(2 if is_slow else options.peak_steps, sizes.steps))
    timed = few if is_slow else sizes
    peak_target, time_target = targets(name, few)
    budget = options.budget * MIB if options.budget else peak_target - options.margin * MIB
    ways = ((None, True), (budget, options.exact))
    try:
        peer_peak, peak = (measure(name, few, False, *way) for way in ways)
        peer, ours = (measure(name, timed, not is_slow, *way) for way in ways)
    except refleet.BudgetError as error:
        row(name, f"{budget / MIB:.0f}", str(error).splitlines()[0])
        print(error if options.reports else "", end="")
        return
    row(
        name,
        *(f"{size / MIB:.0f}" for size in (budget, peer_peak.peak_bytes, peak.peak_bytes)),
        f"{peak_target / MIB:.0f}",
        f"{timed.steps} in {peer.seconds:.1f} s",
        f"{ours.seconds / peer.seconds:.2f}",
        f"{time_target:.2f}",
        f"{ours.processor_seconds / peer.processor_seconds:.2f}",
        f"{abs(ours.loss - peer.loss):.0e}",
    )
    print(ours.report + "\n" if options.reports else "", end="")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench trainers", description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sequence")
    parser.add_argument("--steps", type=int, default=50, help="in a run that is timed")
    parser.add_argument("--peak-steps", type=int, default=5, help="in a run for the peak")
    parser.add_argument("--budget", type=int, metavar="MIB", help="default: target less margin")
    parser.add_argument("--margin", type=int, default=32, metavar="MIB", help="for all but tensors")
    parser.add_argument("--exact", action="store_true", help="attach with exact=True")
    parser.add_argument("--reports", action="store_true", help="print refleet's reports")
    options = parser.parse_args(arguments)

    be_quiet()
    warnings.filterwarnings("ignore", module="lightning|peft|torch.utils.data")
    pretrained(options.model)
    header(
        *("Job", "Budget, MiB", "Peer's peak", "Our peak", "Target"),
        *("Peer's steps", "Our time", "Target", "Our processor time", "Losses differ by"),
    )
    with tempfile.TemporaryDirectory() as folder:
        shape = options.layers, options.batch, options.length, options.steps
        for name in options.jobs or JOBS:
            compare(name, Sizes(options.model, *shape, folder), options)
