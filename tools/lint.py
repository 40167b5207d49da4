"""Runs clang-format, clang-tidy, ruff, mypy and the check of layers. --fix formats first."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import layers
import tidy

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(os.environ.get("CONDA_PREFIX") or sys.exit("lint needs micromamba, mamba or conda"))
CPP_FOLDERS = ("include", "src", "tests", "examples")


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def layers_hold() -> bool:
    faults = list(layers.faults(ROOT / "src"))
    for fault in faults:
        print(fault)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true")
    sources = [
        path
        for folder in CPP_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp")
    ]
    if parser.parse_args().fix:
        succeeds("clang-format", "-i", *sources)
        succeeds("ruff", "check", "--fix-only")
        succeeds("ruff", "format")
    results = {
        "clang-format": succeeds("clang-format", "--dry-run", "--Werror", *sources),
        "ruff format": succeeds("ruff", "format", "--check"),
        "ruff": succeeds("ruff", "check"),
        "mypy": succeeds("mypy"),
        "layers": layers_hold(),
        "clang-tidy": tidy.all_tidy(sources, PREFIX),
    }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
