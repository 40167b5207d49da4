"""Starts two ranks and takes one measurement on them. Rank 0 prints the result as JSON."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.multiprocessing.spawn import start_processes
from torch.utils.checkpoint import checkpoint

import refleet
import workloads

RANKS = 2
WARM_STEPS = 2
PERIOD = 4

SWITCHES: dict[str, dict[str, Any]] = {
    "dense": {},
    "program": {},
    "sharding": {"hybrid_configs": {"sharding_degree": RANKS}},
    "stage 2": {"sharding": True, "sharding_configs": {"sharding_degree": RANKS, "stage": 2}},
    "fp16_allreduce": {"fp16_allreduce": True},
    "dgc": {"dgc": True, "dgc_configs": {"sparsity": [0.999]}},
    "localsgd": {"localsgd": True, "localsgd_configs": {"k_steps": PERIOD, "begin_step": 0}},
}


def _trainer(name: str, way: str, length: int | None, uses_adamw: bool) -> Callable[[], object]:
    """Returns a training step with AdamW or momentum SGD. `way` is torch's, or in SWITCHES."""
    workload = workloads.build(name)
    model, batch = workload.model, workload.batch(dist.get_rank(), length)
    if way == "fsdp2":
        _fully_shard(workload, reshard_after_forward=False)
    kind: Any = torch.optim.AdamW if uses_adamw else torch.optim.SGD
    settings = {"lr": 1e-3} if uses_adamw else {"lr": 1e-3, "momentum": 0.9}
    inner = kind(model.parameters(), **settings)
    if way == "zero":
        sharded: Any = ZeroRedundancyOptimizer
        zero = sharded(model.parameters(), kind, **settings)
        return _ddp_trainer(workload, zero, batch)
    if way == "ddp":
        return _ddp_trainer(workload, inner, batch)
    if way == "fsdp2":
        return functools.partial(_plain_step, lambda: workload.loss(*batch), inner)
    strategy = refleet.DistributedStrategy()
    for key, value in SWITCHES[way].items():
        setattr(strategy, key, value)
    optimizer = refleet.distributed_optimizer(inner, strategy, model)
    if way == "program":
        step = refleet.compile(workload.loss, model, optimizer=optimizer)
        return lambda: step(*batch)
    return lambda: optimizer.minimize(workload.loss(*batch))


def _fully_shard(workload: workloads.Workload, **options: Any) -> None:
    mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), "cpu")
    for module in (*workload.blocks, workload.model):
        fully_shard(module, mesh=mesh, **options)


def _plain_step(loss: Callable[[], Any], optimizer: torch.optim.Optimizer) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def _ddp_trainer(
    workload: workloads.Workload, optimizer: torch.optim.Optimizer, batch: workloads.Batch
) -> Callable[[], None]:
    class Loss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.model

        def forward(self) -> torch.Tensor:
            return workload.loss(*batch)

    # DDP's fastest settings: no copy out of its buckets, and no buffers sent.
    ddp = torch.nn.parallel.DistributedDataParallel(
        Loss(), gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    return functools.partial(_plain_step, ddp, optimizer)


def _over_steps(step: Callable[[], object], count: int, read: Callable[[], float]) -> float:
    """Runs `count` steps, and returns how much the counter `read` grows per step."""
    dist.barrier()
    start = read()
    dist.barrier()
    for _ in range(count):
        step()
    dist.barrier()
    return (read() - start) / count


def _interleave(
    steps: dict[str, Callable[[], object]], rounds: int, count: int
) -> dict[str, list[float]]:
    ways = list(steps)
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for number in range(rounds):
        first = number % len(ways)
        for way in ways[first:] + ways[:first]:
            seconds[way].append(_over_steps(steps[way], count, time.perf_counter))
    return seconds


def _warm(
    name: str, ways: list[str], length: int | None, uses_adamw: bool = False
) -> dict[str, Callable[[], object]]:
    steps = {way: _trainer(name, way, length, uses_adamw) for way in ways}
    for step in steps.values():
        _over_steps(step, WARM_STEPS, time.perf_counter)
    return steps


def against_ddp(name: str, rounds: str) -> dict[str, list[float]]:
    return _interleave(_warm(name, ["ddp", "dense", "program"], None), int(rounds), 1)


def sharding(name: str, rounds: str, size: str) -> dict[str, list[float]]:
    length = 32 if size == "short" else None
    steps = _warm(name, ["zero", "sharding", "fsdp2", "stage 2"], length, uses_adamw=True)
    return _interleave(steps, int(rounds), 1)


def _fsdp2_backward(name: str, scope: Any, checkpoints: bool = False) -> Callable[[], object]:
    """Returns a forward and backward, which gives the local gradients."""
    workload = workloads.build(name)
    if checkpoints:
        for block in workload.blocks:
            vars(block)["forward"] = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )
    _fully_shard(workload)
    batch = workload.batch(dist.get_rank())

    def step() -> list[torch.Tensor]:
        workload.model.zero_grad()
        torch.manual_seed(dist.get_rank())
        with scope:
            torch.autograd.backward(workload.loss(*batch))
        gradients: list[Any] = [weight.grad for weight in workload.model.parameters()]
        return [gradient.to_local() for gradient in gradients]

    return step


def budget_under_fsdp2(name: str, rounds: str) -> dict[str, Any]:
    """Times a budget of the peak that FSDP2 has with a checkpoint for each block."""
    # With no limit, a budget only measures. It also sees the blocks that Gloo's threads free.
    meters = [refleet.memory_budget(None) for _ in range(2)]
    steps = {
        "plain": _fsdp2_backward(name, meters[0]),
        "checkpoints": _fsdp2_backward(name, meters[1], checkpoints=True),
    }
    for step in steps.values():
        _over_steps(step, WARM_STEPS, time.perf_counter)
    peaks = [meter.report().peak_bytes for meter in meters]
    budget = refleet.memory_budget(peaks[1])
    steps = {
        "plain": _fsdp2_backward(name, contextlib.nullcontext()),
        "checkpoints": _fsdp2_backward(name, contextlib.nullcontext(), checkpoints=True),
        "budget": _fsdp2_backward(name, budget),
    }
    for step in steps.values():
        _over_steps(step, 2 * WARM_STEPS, time.perf_counter)
    seconds = _interleave(steps, int(rounds), 1)
    pairs: Any = steps["budget"](), steps["plain"]()
    is_same = all(map(torch.equal, *pairs))
    return {"seconds": seconds, "peaks": [*peaks, budget.report().peak_bytes], "same": is_same}


def _loopback_bytes() -> float:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.strip().startswith("lo:"))


def wire_bytes(name: str) -> dict[str, float]:
    """Measures the bytes that each rank sends in a step, including TCP's and IP's headers."""
    steps = _warm(name, ["dense", "fp16_allreduce", "dgc", "localsgd"], 32)
    return {
        way: _over_steps(step, 2 * PERIOD, _loopback_bytes) / RANKS for way, step in steps.items()
    }


def on_links(name: str, rounds: str, *megabits: str) -> dict[str, dict[str, list[float]]]:
    """Times steps on sequences of 128 tokens, over links of these speeds in each direction."""
    steps, seconds = _warm(name, ["dense", "fp16_allreduce", "dgc", "localsgd"], 128), {}
    for speed in megabits:
        if dist.get_rank() == 0:
            # Both directions share the loopback's one queue.
            shaping = f"tbf rate {RANKS * int(speed)}mbit burst 1mb latency 100ms"
            subprocess.check_call(["tc", "qdisc", "replace", "dev", "lo", "root", *shaping.split()])
        seconds[speed] = _interleave(steps, int(rounds), PERIOD)
    return seconds


def _run_rank(rank: int, store: str, measurement: str, *arguments: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // RANKS, 1))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    measurements: dict[str, Callable[..., object]] = {
        "against_ddp": against_ddp,
        "sharding": sharding,
        "budget_under_fsdp2": budget_under_fsdp2,
        "wire_bytes": wire_bytes,
        "on_links": on_links,
    }
    result = measurements[measurement](*arguments)
    if rank == 0:
        print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Restart in a new network namespace, whose loopback carries nothing else and may be slowed.
    if os.environ.get("REFLEET_BENCH_OWN_NETWORK") is None:
        os.environ["REFLEET_BENCH_OWN_NETWORK"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    with tempfile.TemporaryDirectory() as folder:
        spawn: Any = start_processes
        spawn(_run_rank, (f"{folder}/store", *sys.argv[1:]), RANKS, start_method="fork")
