"""Measures parts of the GPU benchmark. gpu.py starts it, and starts another if it dies."""

import contextlib
import dataclasses
import faulthandler
import importlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import gpu_tables
import gpu_ways
import refleet
import workloads
from gpu_meter import Meter
from gpu_parts import CHECKPOINT, EAGER, PEERS, is_ours, kind_of
from gpu_results import FAILED, MEASURED, MISSING, OUT_OF_MEMORY, Record, Results

_REPORTED = (
    "budget_bytes",
    "peak_bytes",
    "plain_peak_bytes",
    "capture_peak_bytes",
    "measured_peak_bytes",
    "recomputed_ops",
    "predicted_overhead",
)


@dataclasses.dataclass
class Job:
    results: str
    details: str | None
    device: str
    plugin: str | None
    is_small: bool
    way_seconds: float
    part_seconds: float
    # The keys of the next two are the names of parts.
    rounds: dict[str, int]
    ways: dict[str, list[str]]
    # Once true, a way may find its kernels already loaded, even with an empty cache on disk.
    has_run_refleet: bool = False


class Reference:
    """One step's loss and gradients, against which the other ways' errors are measured."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = list(model.parameters())
        # Allocated before any step, so that they do not keep a step's segments reserved.
        self._gradients = [torch.empty_like(weight) for weight in self._weights]
        self._loss = 0.0

    def _present(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for weight, kept in zip(self._weights, self._gradients, strict=True):
            yield torch.zeros_like(weight) if weight.grad is None else weight.grad, kept

    def keep(self, loss: torch.Tensor) -> None:
        self._loss = loss.item()
        for gradient, kept in self._present():
            kept.copy_(gradient)

    def errors(self, loss: torch.Tensor) -> Record:
        """Returns the relative errors of the loss, and of all gradients taken as one vector."""
        norms = [
            torch.linalg.vector_norm(tensor, dtype=torch.float32)
            for gradient, kept in self._present()
            for tensor in (gradient - kept, kept)
        ]
        error, size = torch.stack(norms).cpu().view(-1, 2).square().sum(0).sqrt().tolist()
        return {"loss_error": abs(loss.item() / self._loss - 1), "gradient_error": error / size}


class PartRun:
    """Measures one workload: warms up each way by itself, and then times the ways in turn."""

    def __init__(self, name: str, job: Job, meter: Meter, results: Results) -> None:
        self._name, self._job, self._meter, self._results = name, job, meter, results
        self._part = results.parts[name]
        self._part.setdefault("deadline", time.time() + job.part_seconds)
        self._part.pop("reference", None)
        self._part |= {"machine": _describe(meter), "is_small": job.is_small}
        self._rows: dict[str, Record] = self._part.setdefault("ways", {})
        self._workload = workloads.build(name, job.device, job.is_small)
        self._batches = [self._workload.batch(seed) for seed in range(2)]
        self._reference = Reference(self._workload.model)
        self._steps: dict[str, gpu_ways.Step] = {}

    def run(self) -> None:
        ways = self._job.ways[self._name]
        for way in ways:
            self._try_to_start(way)
            if way == EAGER and EAGER not in self._steps and CHECKPOINT not in ways:
                self._try_to_start(CHECKPOINT)
        # A checkpoint whose forward raised keeps its saved-tensor hooks on until it is collected.
        self._meter.clean()
        self._time_in_turn()
        self._part["is_done"] = True
        self._results.save()
        gpu_tables.show(self._name, self._part)
        if self._job.details:
            # Profile last, so that no results are lost if the profiler fails or hangs.
            faulthandler.dump_traceback_later(self._job.way_seconds, exit=True)
            for way in sorted(self._steps.keys() - PEERS) + [EAGER] * (EAGER in self._steps):
                self._write_details(way, "time by kernel", self._profile(way))
            faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def _attempt(self, way: str) -> Iterator[None]:
        """Gives the way up if the body raises. A hang or a broken device ends the process."""
        self._part["running"] = way
        self._results.save()
        seconds = min(self._job.way_seconds, self._part["deadline"] - time.time())
        faulthandler.dump_traceback_later(max(seconds, 0.001), exit=True)
        try:
            yield
        except Exception as error:
            # A peer that runs out of memory is a result, not a failure.
            is_result = isinstance(error, torch.OutOfMemoryError) and not is_ours(way)
            if not is_result:
                traceback.print_exc()
            message = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            self._rows[way] |= {"outcome": OUT_OF_MEMORY if is_result else FAILED, "error": message}
            self._results.save()
            self._steps.pop(way, None)
        self._workload.model.zero_grad()
        self._meter.wait()
        faulthandler.cancel_dump_traceback_later()
        del self._part["running"]

    def _try_to_start(self, way: str) -> None:
        if self._rows.get(way, {}).get("outcome") not in (None, MEASURED):
            return
        if way.startswith("liger") and importlib.util.find_spec("liger_kernel") is None:
            self._rows[way] = {"outcome": MISSING}
            return
        found: Record = {}
        self._rows[way] = found
        began = time.perf_counter()
        with self._attempt(way), warnings.catch_warnings(record=True) as caught:
            self._start(way, found)
            found["warnings"] = sorted({str(w.message) for w in caught if _is_worth_keeping(w)})
        self._results.save()
        brief = [found["outcome"], f"in {time.perf_counter() - began:.0f} s"]
        if found["outcome"] == MEASURED:
            brief += [f"{found['seconds'][0] * 1e3:.1f} ms a step", f"peak {found['peak']}"]
        print(f"{self._name}, {way}: {', '.join(brief)}", file=sys.stderr, flush=True)

    def _start(self, way: str, found: Record) -> None:
        self._meter.clean()
        before = self._meter.requested()
        own = gpu_ways.with_own_modules(self._workload, self._name, self._job.is_small)
        self._steps[way] = step = gpu_ways.make_step(own, self._with_budget(way))
        if isinstance(step, refleet.Step):
            os.environ["REFLEET_CACHE"] = tempfile.mkdtemp(dir=os.environ["REFLEET_CACHE"])
            found["is_first_in_process"] = not self._job.has_run_refleet
            self._job.has_run_refleet = True

        # refleet captures in its second step too, so its start-up is two steps.
        starts: list[float] = found.setdefault("starting_seconds", [])
        found["starting_peak"] = self._meter.peak(
            lambda: starts.extend(self._time(way, n)[0] for n in range(2 if is_ours(way) else 1))
        )
        if is_ours(way):
            self._time(way, 0)
        if "reference" not in self._part and way in (EAGER, CHECKPOINT):
            self._reference.keep(self._seeded_step(way))
            self._workload.model.zero_grad()
            self._part["reference"] = way

        losses = []
        found["peak"] = self._meter.peak(lambda: losses.append(self._seeded_step(way)))
        if "reference" in self._part:
            found |= self._reference.errors(losses.pop())
        self._workload.model.zero_grad()
        seconds, host_seconds = self._time(way, 1)
        self._meter.clean()
        found |= {
            "seconds": [seconds],
            "host_seconds": [host_seconds],
            "kept_bytes": self._meter.requested() - before,
            "idle_reserved_bytes": self._meter.reserved() - self._meter.requested(),
        }
        if isinstance(step, refleet.Step):
            found["report"] = {field: getattr(step.report(), field) for field in _REPORTED}
            self._write_details(way, "report", str(step.report()))
            self._write_details(way, "program", step.program)
        found["outcome"] = MEASURED

    def _with_budget(self, way: str) -> str:
        if not way.endswith(f"={CHECKPOINT}"):
            return way
        if CHECKPOINT not in self._steps:
            raise RuntimeError("its budget is checkpointing's peak, which could not be measured")
        return f"{kind_of(way)}={self._rows[CHECKPOINT]['peak']['requested']}"

    def _seeded_step(self, way: str) -> torch.Tensor:
        torch.manual_seed(1)
        return self._steps[way](*self._batches[0])

    def _time(self, way: str, number: int) -> tuple[float, float]:
        taken = self._meter.time(lambda: self._steps[way](*self._batches[number % 2]))
        self._workload.model.zero_grad()
        return taken

    def _time_in_turn(self) -> None:
        """Each round runs every way once, and starts with a different one."""
        timings: dict[str, list[tuple[float, float]]] = {way: [] for way in self._steps}
        for number in range(self._job.rounds[self._name] if self._steps else 0):
            ways = list(self._steps)
            first = number % max(len(ways), 1)
            for way in ways[first:] + ways[:first]:
                with self._attempt(way):
                    reserved = self._meter.ever_reserved()
                    taken = self._time(way, number)
                    # If the allocator had to grow, another way may be the cause, so time it again.
                    if self._meter.ever_reserved() != reserved:
                        taken = self._time(way, number)
                    timings[way].append(taken)
            for way in self._steps:
                self._rows[way]["seconds"] = [taken[0] for taken in timings[way]]
                self._rows[way]["host_seconds"] = [taken[1] for taken in timings[way]]

    def _profile(self, way: str) -> str:
        on_cuda = self._meter.device.type == "cuda"
        with profile(
            activities=[ProfilerActivity.CUDA if on_cuda else ProfilerActivity.CPU]
        ) as run:
            self._time(way, 0)
        events = [
            (e.self_device_time_total if on_cuda else e.self_cpu_time_total, e.count, e.key)
            for e in run.key_averages()
        ]
        events = sorted((event for event in events if event[0] > 0), reverse=True)
        events.insert(0, (sum(e[0] for e in events), sum(e[1] for e in events), "all"))
        return f"{'ms':>9} {'calls':>6} {'us a call':>10}  name\n" + "\n".join(
            f"{total / 1e3:9.3f} {count:6} {total / max(count, 1):10.1f}  {name[:240]}"
            for total, count, name in events
        )

    def _write_details(self, way: str, title: str, text: str) -> None:
        if self._job.details:
            with Path(self._job.details).open("a") as file:
                print(f"===== {self._name}, {way}: {title}\n{text}\n", file=file)


def _is_worth_keeping(warning: warnings.WarningMessage) -> bool:
    """Selects RuntimeWarnings, with which refleet reports that it cannot use a kernel."""
    return issubclass(warning.category, RuntimeWarning)


def _describe(meter: Meter) -> dict[str, str]:
    machine = {"device": meter.name(), "torch": str(torch.__version__)}
    for package in ("transformers", "liger-kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def main(job: Job) -> None:
    faulthandler.enable()
    if job.plugin:
        importlib.import_module(job.plugin)
    meter, results = Meter(job.device), Results(Path(job.results))
    for name in job.ways:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["REFLEET_CACHE"] = cache
            PartRun(name, job, meter, results).run()
        torch.compiler.reset()
        meter.clean()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
