"""Checks that the parts of src/ depend on each other in one direction only."""

import re
from collections.abc import Iterator
from pathlib import Path

# A part may include its own files and those of earlier rows. Parts in one row are independent.
ROWS = (
    ("base",),
    ("interop",),
    ("backend",),
    ("ir", "plan", "comm", "report"),
    ("compile/cost", "recompute"),
    ("compile/capture", "compile/passes", "compile/execute"),
    ("compile/schedule",),
    ("deferred",),
    ("eager_budget",),
    ("train",),
    ("compile",),
    ("python", "cli"),
)
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row}

TORCH = (r"#include <(ATen|c10|torch)/", "works on plain data, and may not include torch")
DEVICE = (r"\bis_(cpu|cuda)\(\)", "may not test for a device; ask supports(device, Feature)")
BANNED = {"base": TORCH, "plan": TORCH, "compile/passes": DEVICE}


def part_of(path: Path) -> str | None:
    """The innermost part that holds a path below src/."""
    return next((folder for folder in map(str, path.parents) if folder in ROW_OF), None)


def faults_in_line(part: str, line: str) -> Iterator[str]:
    included = re.match(r'#include "(.+)"', line)
    other = included and part_of(Path(included[1]))
    if other and other != part and ROW_OF[other] >= ROW_OF[part]:
        yield f"{part} may not include {other}, which is not in an earlier row of tools/layers.py"
    if part in BANNED and re.search(BANNED[part][0], line):
        yield f"{part} {BANNED[part][1]}"


def faults(src: Path) -> Iterator[str]:
    for path in sorted([*src.rglob("*.h"), *src.rglob("*.cpp")]):
        part = part_of(path.relative_to(src))
        if part is None:
            yield f"{path}: its folder has no row in tools/layers.py"
            continue
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            yield from (f"{path}:{number}: {fault}" for fault in faults_in_line(part, line))
