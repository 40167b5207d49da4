"""Runs clang-tidy on every C++ file, in the batches in which the build compiles them."""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Batch:
    sources: list[Path]
    flags: list[str]

    def files(self) -> list[Path]:
        """The sources and our headers that they include."""
        rules = subprocess.check_output(
            ["c++", "-MM", *self.flags, "-xc++", "-"], input=self.includes(), text=True
        )
        return [Path(word).resolve() for word in shlex.split(rules.replace("\\\n", " "))[1:]]

    def includes(self) -> str:
        return "".join(f'#include "{source}"\n' for source in self.sources)

    def complaints(self) -> str:
        """Some checks skip included files, so this joins the sources, and maps lines back."""
        lines = [
            (source, number, line)
            for source in self.sources
            for number, line in enumerate(source.read_text().splitlines(keepends=True), start=1)
        ]
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
            joined.writelines(line for _, _, line in lines)
            joined.flush()
            command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", joined.name]
            result = subprocess.run(
                [*command, "--", *self.flags], capture_output=True, text=True, check=False
            )
        if result.returncode == 0:
            return ""
        return re.sub(
            rf"{re.escape(joined.name)}:(\d+)",
            lambda place: "{}:{}".format(*lines[int(place[1]) - 1]),
            result.stdout or result.stderr or "clang-tidy failed",
        )


def read_batch(entry: dict[str, str], prefix: Path) -> Batch:
    words = shlex.split(entry["command"])
    # The flags that decide what a file means. The environment's compiler adds the first unasked.
    flags = [f"-isystem{prefix}/include"] + [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.startswith(("-I", "-D", "-std", "-isystem")) or before == "-isystem"
    ]
    file = Path(entry["file"])
    if file.parent.name != "batches":
        return Batch([file.resolve()], flags)
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    names = re.findall(r'#include "(.+)"', file.read_text())
    return Batch(
        [next(f / name for f in folders if (f / name).exists()).resolve() for name in names], flags
    )


def all_tidy(files: list[Path], prefix: Path) -> bool:
    """A batch that has passed is not checked again unchanged. That is noted in the environment
    at `prefix`, which also holds the other headers."""
    passed = prefix / "var" / "clang-tidy-passed"
    passed.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    batches = [read_batch(entry, prefix) for entry in entries]
    batches = [batch for batch in batches if set(batch.sources) & set(files)]
    batches.sort(key=lambda batch: -sum(source.stat().st_size for source in batch.sources))
    unseen = set(files)

    def is_tidy(batch: Batch) -> bool:
        digest = hashlib.sha256(" ".join(batch.flags).replace(str(ROOT), "").encode())
        for path in (ROOT / ".clang-tidy", *batch.files()):
            digest.update(path.read_bytes())
            unseen.discard(path)
        stamp = passed / digest.hexdigest()
        if not stamp.exists() and (complaints := batch.complaints()):
            print(complaints, flush=True)
            return False
        stamp.touch()
        return True

    print(f"clang-tidy: {len(files)} files in {len(batches)} batches", flush=True)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(is_tidy, batches))
    for path in sorted(unseen):
        print(
            f"{path}: nothing builds it, so it was not checked; see refleet_batch in CMakeLists.txt"
        )
    return all(results) and not unseen
