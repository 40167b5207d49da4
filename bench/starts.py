"""What `compile` costs beside its programs: first steps, new lengths and the check at each step."""

import json
import random
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

import refleet
from measure import WARM_STEPS, Runner, status_bytes
from tables import DEFAULT_MALLOC, KEEPING_MALLOC, MIB, header, measure, paired_ratio, row

NEW_LENGTHS = 9
MANY_LENGTHS = 500
LENGTHS_IN_ROW = 100


def start(name: str, budget: str) -> dict[str, float]:
    """The seconds of the first step, of a later one, and of that step's dry run."""
    runner = Runner(name, budget)
    first, *later = (runner.step() for _ in range(WARM_STEPS + 5))
    assert runner.compiled is not None
    # Steps that differ by a percent are hard to tell apart, so time `prepare`. It does all that a
    # step does before its program runs.
    checks, batch = [], runner.workload.batch(0)
    for _ in range(9):
        before = time.perf_counter()
        runner.compiled.prepare(*batch)
        checks.append(time.perf_counter() - before)
    return {
        "first": first,
        "step": statistics.median(later[WARM_STEPS - 1 :]),
        "check": statistics.median(checks),
    }


def new_lengths(name: str, budget: str) -> dict[str, list[float]]:
    """The seconds of steps at lengths not seen before, after four others."""
    runners = {way: Runner(name, way) for way in (budget, "eager")}
    workload = runners["eager"].workload
    shorter = random.Random(0).sample(range(workload.length // 2, workload.length), NEW_LENGTHS + 3)
    batches = [workload.batch(0, length) for length in (workload.length, *shorter)]
    seconds = [[runner.step(batch) for runner in runners.values()] for batch in batches][4:]
    return {"ours": [ours for ours, _ in seconds], "plain": [plain for _, plain in seconds]}


def many_lengths(way: str) -> list[tuple[float, int]]:
    """For each hundred lengths: their time beside the plain step's, and the resident memory."""
    config = transformers.LlamaConfig(
        vocab_size=4096, hidden_size=128, intermediate_size=256, num_hidden_layers=2
    )
    config.num_attention_heads = config.num_key_value_heads = 2
    config.head_dim = 64
    model: Any = transformers.LlamaForCausalLM(config)  # type: ignore[no-untyped-call]

    def loss(tokens: torch.Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    step = refleet.compile(loss, model, "16MiB", exact=False, fallback=False)
    ours = step if way == "compile" else lambda tokens: step.forward(tokens).backward()
    lengths = random.Random(0).sample(range(200, 200 + MANY_LENGTHS), MANY_LENGTHS)
    found = []
    for first in range(0, MANY_LENGTHS, LENGTHS_IN_ROW):
        seconds = [0.0, 0.0]
        for length in lengths[first : first + LENGTHS_IN_ROW]:
            tokens = torch.randint(config.vocab_size, (1, length))
            for index, run in enumerate((lambda tokens: loss(tokens).backward(), ours)):
                before = time.perf_counter()
                run(tokens)
                seconds[index] += time.perf_counter() - before
                model.zero_grad()
        found.append((seconds[1] / seconds[0], status_bytes("VmRSS")))
    return found


def show_starts(budgets: dict[str, str]) -> None:
    header("Workload", "Step", "First step", "With its plan cached", "New length", "Check")
    for name, budget in budgets.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = DEFAULT_MALLOC | {"REFLEET_PLAN_CACHE": folder}
            cold, warm = (
                measure(settings, "start", name, budget, script="starts.py") for _ in range(2)
            )
        lengths = measure(KEEPING_MALLOC, "new_lengths", name, budget, script="starts.py")
        row(
            name,
            f"{warm['step']:.2f} s",
            *(
                f"{run['first']:.1f} s, {run['first'] / run['step']:.1f} steps"
                for run in (cold, warm)
            ),
            paired_ratio(lengths["ours"], lengths["plain"]),
            f"{1000 * warm['check']:.0f} ms, {warm['check'] / warm['step']:.1%}",
        )


def show_many_lengths() -> None:
    ends = range(LENGTHS_IN_ROW, MANY_LENGTHS + 1, LENGTHS_IN_ROW)
    header("Time, resident MiB", *(f"To length {end}" for end in ends))
    for way in ("compile", "forward"):
        found = measure(DEFAULT_MALLOC, "many_lengths", way, script="starts.py")
        row(way, *(f"{ratio:.2f}, {resident / MIB:.0f}" for ratio, resident in found))


if __name__ == "__main__":
    measurements: Any = {each.__name__: each for each in (start, new_lengths, many_lengths)}
    print(json.dumps(measurements[sys.argv[1]](*sys.argv[2:])))
