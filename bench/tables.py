"""Starts measurements in processes of their own, and prints their results as Markdown."""

import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

MIB = 1 << 20

# For peaks: glibc returns every freed block to the system, so resident memory is live memory.
RETURNING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "0"}
# For times: glibc keeps every freed block, so that no way of running a step pays for page faults.
KEEPING_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
DEFAULT_MALLOC: dict[str, str] = {}


def measure(malloc: dict[str, str], *arguments: object, script: str = "measure.py") -> Any:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env={**environment, **malloc}))


def median_with_interval(samples: list[float]) -> str:
    """Formats the median with its 95% confidence interval, which comes from order statistics."""
    ordered = sorted(samples)
    count = len(ordered)
    left_out = 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) <= 0.025 * 2**count:
        left_out += 1
    low, high = ordered[left_out], ordered[-1 - left_out]
    return f"{statistics.median(ordered):.2f} ({low:.2f} to {high:.2f})"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def paired_ratio(ours: list[float], theirs: list[float]) -> str:
    return median_with_interval([a / b for a, b in zip(ours, theirs, strict=True)])
