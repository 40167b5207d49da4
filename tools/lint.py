"""Runs clang-format, clang-tidy, ruff and mypy. With --fix, formats and fixes first."""

import argparse
import concurrent.futures
import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(os.environ.get("CONDA_PREFIX") or sys.exit("lint needs micromamba, mamba or conda"))
CPP_FOLDERS = ("include", "src", "tests", "examples")
# clang-tidy takes long on torch's headers, so a file that passed is not checked again unchanged.
PASSED = PREFIX / "var" / "clang-tidy-passed"


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def parsing_flags(command: str) -> list[str]:
    """The compiler's flags that decide what a file means, less gcc's precompiled header."""
    words = shlex.split(command)
    # The environment's compiler searches this folder unasked.
    return [f"-isystem{PREFIX}/include"] + [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.startswith(("-I", "-D", "-std", "-isystem")) or before == "-isystem"
    ]


def fingerprint(source: str, flags: list[str]) -> str:
    """Covers the file and our headers. The environment, which holds the rest, holds the cache."""
    rule = subprocess.check_output(["c++", "-MM", *flags, source], text=True)
    files = shlex.split(rule.replace("\\\n", " "))[1:]
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    for path in (ROOT / ".clang-tidy", *map(Path, files)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def is_tidy(source: str, flags: list[str]) -> bool:
    stamp = PASSED / fingerprint(source, flags)
    if stamp.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def all_tidy(sources: list[Path]) -> bool:
    PASSED.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    flags = {
        entry["file"]: parsing_flags(entry["command"])
        for entry in entries
        if Path(entry["file"]).resolve() in sources
    }
    print(f"clang-tidy: {len(flags)} files", flush=True)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return all([*pool.map(is_tidy, flags, flags.values()), flags])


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
        "clang-tidy": all_tidy(sources),
    }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
