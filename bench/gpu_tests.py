"""Runs the device tests as a part of `./dev gpu`."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from gpu_results import Record

ROOT = Path(__file__).resolve().parent.parent
# Limited, since each process takes device memory for its own context and allocator.
_MOST_PROCESSES = 8
_MOST_SECONDS_FOR_A_TEST = 180


def _command(report: Path, seconds: float, arguments: list[str]) -> list[str]:
    # Other files may import packages that this machine lacks.
    files = sorted(
        str(path)
        for path in (ROOT / "tests" / "python").rglob("test_*.py")
        if re.search(r"\bmark\.(device|cuda)\b", path.read_text())
    )
    command = [sys.executable, "-m", "pytest", *files, "-m", "device or cuda"]
    command += [f"--junit-xml={report}", "--tb=short"]
    if importlib.util.find_spec("xdist"):
        processes = max(1, min(_MOST_PROCESSES, (os.cpu_count() or 1) // 2))
        command.append(f"--numprocesses={processes}")
    if importlib.util.find_spec("pytest_timeout"):
        # Time out from a thread, since a signal does not interrupt a wait for the device.
        most = min(seconds, _MOST_SECONDS_FOR_A_TEST)
        command += [f"--timeout={most}", "--timeout-method=thread"]
    return command + arguments


def _read(report: Path) -> Record:
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    failures = {}
    for case in ElementTree.parse(report).iter("testcase"):
        if problems := case.findall("failure") + case.findall("error"):
            message = problems[0].get("message", "").partition("\n")[0]
            failures[f"{case.get('classname')}::{case.get('name')}"] = message
        counts["failed" if problems else "skipped" if case.findall("skipped") else "passed"] += 1
    return {"counts": counts, "failures": failures}


def run(seconds: float, arguments: list[str]) -> Record:
    environment = {"OMP_NUM_THREADS": "2", **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = _command(report, seconds, arguments)
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr) as tests:
            try:
                status = tests.wait(seconds)
                error = f"pytest ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                error = f"stopped after {seconds:.0f} s"
                _stop(tests)
        return (_read(report) if report.exists() else {}) | ({"error": error} if error else {})


def _stop(tests: subprocess.Popen[bytes]) -> None:
    """Interrupts pytest before killing it, so that it can still write its report."""
    tests.send_signal(signal.SIGINT)
    try:
        tests.wait(15)
    except subprocess.TimeoutExpired:
        tests.kill()
