"""The GPU benchmark, run on the CPU at a reduced size."""

import json
import os
import subprocess
import sys

import pytest

import gpu
import gpu_parts
import gpu_tables

ENDS_THE_PROCESS = """
import os
import ways
ways.checkpoint_selectively = lambda blocks: os._exit(7)
"""


def run_small(folder, *arguments):
    results = folder / "results.json"
    command = [sys.executable, gpu.__file__, *arguments, "--small", "--results", results]
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    run = subprocess.run(
        [*command, "--rounds", "2"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    return run, json.loads(results.read_text())


def test_a_small_run_goes_on_after_an_error_and_after_a_crash(tmp_path):
    (tmp_path / "ends_the_process.py").write_text(ENDS_THE_PROCESS)
    run, results = run_small(
        tmp_path,
        *("gpt2-124m", "--device", "cpu", "--plugin", "ends_the_process"),
        *("--ways", "checkpoint", "selective", "exact", "exact=1KiB"),
        *("--details", tmp_path / "details.txt"),
    )
    assert run.returncode == 1, run.stderr
    ways = results["gpt2-124m"]["ways"]
    assert "BudgetError" in ways["exact=1KiB"]["error"]
    assert "status 7" in ways["selective"]["error"]
    for way in ("eager", "checkpoint", "exact=checkpoint"):
        assert len(ways[way]["seconds"]) == 2
        assert ways[way]["loss_error"] == ways[way]["gradient_error"] == 0
        assert f"| {way} |" in run.stdout
    assert ways["checkpoint"]["peak"]["requested"] < ways["eager"]["peak"]["requested"]
    details = (tmp_path / "details.txt").read_text()
    for section in ("report", "program", "time by kernel"):
        assert f"exact=checkpoint: {section}" in details


def test_a_budget_of_checkpointings_peak_brings_that_peer_in():
    part = gpu_parts.PARTS["llama-1b"]
    assert gpu_parts.select_ways(part, ["exact"], []) == ["eager", "checkpoint", "exact=checkpoint"]
    assert gpu_parts.select_ways(part, ["inexact=6GiB"], []) == ["eager", "inexact=6GiB"]
    assert "compile" not in gpu_parts.select_ways(part, None, ["compile"])


@pytest.mark.parametrize(("ours", "verdict"), [(1.1, "0.25 | met"), (1.3, "0.75 | missed")])
def test_a_target_on_overhead_is_judged_above_eager(ours, verdict, capsys):
    peak = {"requested": 1, "reserved": 1}
    common = {"outcome": "measured", "host_seconds": [1], "peak": peak, "starting_peak": peak}
    common |= {"starting_seconds": [1, 1], "is_first_in_process": True, "kept_bytes": 0}
    ways = {
        way: common | {"seconds": [seconds], "report": {"budget_bytes": 1}}
        for way, seconds in {"eager": 1, "checkpoint": 1.4, "exact=checkpoint": ours}.items()
    }
    gpu_tables.show("vit", {"ways": ways, "reference": "eager", "is_small": False})
    assert f"checkpoint's overhead | {verdict} |" in capsys.readouterr().out
