"""Measures attach() in real trainers, beside their own gradient checkpointing."""

import argparse
import ctypes
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from multiprocessing.connection import Connection

import refleet
from measure import reset_high_water_mark, status_bytes
from tables import MIB, header, row
from trainer_jobs import JOBS, Sizes, be_quiet, pretrained

# mallopt's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, with the values of tables.RETURNING_MALLOC.
RETURNING_MALLOPT = {-3: 32768, -1: 0}
TURN_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Way:
    # None leaves the job to its gradient checkpointing.
    budget: int | None = None
    exact: bool = True
    returns_memory: bool = False


@dataclasses.dataclass
class Result:
    peak_bytes: int
    gradient_bytes: int
    loss: float
    report: str
    seconds: float = 0


def _run(name: str, sizes: Sizes, way: Way, parent: Connection) -> None:
    libc = ctypes.CDLL(None)
    for parameter, value in RETURNING_MALLOPT.items() if way.returns_memory else ():
        libc.mallopt(parameter, value)
    job = JOBS[name](sizes)
    gc.collect()
    libc.malloc_trim(0)
    base = status_bytes("VmRSS")
    reset_high_water_mark()
    parent.send(None)
    parent.recv()
    attached = refleet.attach(job.target, way.budget, exact=way.exact) if way.budget else None
    try:
        loss = job.run()
    except refleet.BudgetError as error:
        parent.send(error)
        return
    gradients = sum(weight.nbytes for weight in job.model.parameters() if weight.requires_grad)
    report = str(attached.report()) if attached else ""
    parent.send(Result(status_bytes("VmHWM") - base, gradients, loss, report))


def measure(name: str, sizes: Sizes, *ways: Way) -> list[Result]:
    """Runs each way in a process of its own, which is forked, since trainers take long to import.

    The processes take turns, so that a machine whose speed changes slows them all alike.
    """
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in ways]
    workers = [
        context.Process(target=_run, args=(name, sizes, way, theirs))
        for way, (_, theirs) in zip(ways, pipes, strict=True)
    ]
    seconds = [0.0 for _ in ways]
    results: dict[int, Result] = {}
    try:
        for worker, (ours, theirs) in zip(workers, pipes, strict=True):
            worker.start()
            theirs.close()
            ours.recv()
        while waiting := [index for index in range(len(ways)) if index not in results]:
            index = min(waiting, key=seconds.__getitem__)
            pipe, pid = pipes[index][0], workers[index].pid
            assert pid is not None
            start = time.perf_counter()
            os.kill(pid, signal.SIGCONT) if seconds[index] else pipe.send(None)
            is_done = pipe.poll(TURN_SECONDS)
            seconds[index] += time.perf_counter() - start
            if not is_done:
                os.kill(pid, signal.SIGSTOP)
            elif isinstance(result := pipe.recv(), Exception):
                raise result
            else:
                results[index] = dataclasses.replace(result, seconds=seconds[index])
    finally:
        for worker in filter(multiprocessing.process.BaseProcess.is_alive, workers):
            worker.kill()
            worker.join()
    return [results[index] for index in range(len(ways))]


@functools.cache
def least_peak(name: str, sizes: Sizes) -> Result:
    """The peer at its best: glibc returns each freed block. The first batch is the longest."""
    return measure(name, dataclasses.replace(sizes, steps=2), Way(returns_memory=True))[0]


def target_bytes(name: str, sizes: Sizes) -> int:
    peer = least_peak(name, sizes)
    if name.startswith("whole"):
        return peer.gradient_bytes + target_bytes(name.replace("whole", "lora"), sizes)
    return peer.peak_bytes // (3 if name.startswith("lora") else 1 if name == "lightning" else 2)


def compare(name: str, sizes: Sizes, options: argparse.Namespace) -> None:
    target = target_bytes(name, sizes)
    budget = options.budget * MIB if options.budget else target - options.margin * MIB
    try:
        peer, ours = measure(name, sizes, Way(), Way(budget, options.exact))
    except refleet.BudgetError as error:
        row(name, f"{budget / MIB:.0f}", str(error).splitlines()[0])
        print(error if options.reports else "", end="")
        return
    peaks = least_peak(name, sizes).peak_bytes, peer.peak_bytes, target, budget, ours.peak_bytes
    row(
        name,
        *(f"{size / MIB:.0f}" for size in peaks),
        f"{peer.seconds:.0f} s",
        f"{ours.seconds / peer.seconds:.2f}",
        f"{abs(ours.loss - peer.loss):.0e}",
    )
    print(ours.report + "\n" if options.reports else "", end="")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench trainers", description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=192, help="the most tokens in a sequence")
    parser.add_argument("--steps", type=int, default=50, help="in a run that is timed")
    parser.add_argument("--budget", type=int, metavar="MIB", help="default: target less margin")
    parser.add_argument("--margin", type=int, default=64, metavar="MIB", help="for all but tensors")
    parser.add_argument("--exact", action="store_true", help="attach with exact=True")
    parser.add_argument("--reports", action="store_true", help="print refleet's reports")
    options = parser.parse_args(arguments)

    be_quiet()
    warnings.filterwarnings("ignore", module="lightning|peft|torch.utils.data")
    pretrained(options.model)
    header(
        *("Job", "Peer's least peak, MiB", "Peer's peak", "Target", "Budget", "Our peak"),
        *("Peer's time", "Our time", "Losses differ by"),
    )
    with tempfile.TemporaryDirectory() as folder:
        shape = options.layers, options.batch, options.length, options.steps
        for name in options.jobs or JOBS:
            compare(name, Sizes(options.model, *shape, folder), options)
