"""Times the dry run that checks a compiled step, beside the whole step.

Two steps that differ by a few percent are hard to tell apart, so this times `prepare`. That does
all that a step does before its program runs, and then also takes back what the code has changed.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import refleet
import workloads

WARM_STEPS = 3


def _median_seconds(action: Callable[[], object], rounds: int, clock: Callable[[], float]) -> float:
    seconds = []
    for _ in range(rounds):
        start = clock()
        action()
        seconds.append(clock() - start)
    return statistics.median(seconds)


def measure(name: str, budget: str, rounds: int, clock: Callable[[], float]) -> str:
    workload = workloads.build(name)
    step = refleet.compile(workload.loss, workload.model, budget, exact=False, fallback=False)
    batch = workload.batch(0)

    def train() -> None:
        step(*batch)
        workload.model.zero_grad()

    _median_seconds(train, WARM_STEPS, clock)
    whole = _median_seconds(train, rounds, clock)
    check = _median_seconds(lambda: step.prepare(*batch), 3 * rounds, clock)
    return f"| {name} | {1000 * whole:.0f} | {1000 * check:.1f} | {check / whole:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2", "llama", "resnet50"])
    parser.add_argument("--budget", default="60%")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on one thread")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print("| Workload | Step, ms | Check, ms | Share |\n| --- | --- | --- | --- |")
    for name in options.workloads:
        print(measure(name, options.budget, options.rounds, clock), flush=True)


if __name__ == "__main__":
    main()
