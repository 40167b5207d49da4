"""Compares the planner's schedules with a lower bound, and times it on large graphs."""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import highspy  # type: ignore[import-untyped]

from tables import header, row

BUDGETS = ("90%", "80%", "70%")
# The lower bound examines memory at this many nodes, the cuts.
CUTS = 24
SIZES = (5_000, 50_000)


def _plan(graph: Path, budget: str) -> tuple[Any, float]:
    """Returns the plan, or None if nothing fits, and the seconds that planning took."""
    start = time.perf_counter()
    command = ["refleet", "plan", str(graph), "--budget", budget, "--json"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0 and "no schedule fits" not in run.stderr:
        raise RuntimeError(run.stderr)
    return json.loads(run.stdout or "null"), time.perf_counter() - start


def _ancestors(nodes: list[Any]) -> list[set[int]]:
    found: list[set[int]] = []
    for node in nodes:
        found.append(set(node["inputs"]).union(*(found[each] for each in node["inputs"])))
    return found


def _needed_later(nodes: list[Any], ancestors: list[set[int]], cut: int) -> set[int]:
    later = (node for node, before in zip(nodes, ancestors, strict=True) if cut in before)
    return {each for node in later for each in node["inputs"]} & ancestors[cut]


def _bound_at(nodes: list[Any], before: set[int], needed: set[int], cut: int, budget: int) -> float:
    """Returns a lower bound on the recomputation that lets the node `cut` run within the budget.

    In any order, its ancestors have run by then and its descendants have not. So each ancestor that
    a descendant reads must be in memory or run again, as must the inputs of one that runs again.
    """
    model: Any = highspy.Highs()
    model.silent()
    model.setOptionValue("time_limit", 1.0)
    resident = {each: model.addBinary() for each in before}
    again = {each: model.addBinary(obj=nodes[each]["cost"]) for each in before}
    for each in before:
        model.addConstr(resident[each] + again[each] >= int(each in needed))
        model.addConstr(resident[each] >= int(each in nodes[cut]["inputs"]))
        for source in set(nodes[each]["inputs"]):
            model.addConstr(resident[source] + again[source] >= again[each])
    shares = (resident[each] * (nodes[each]["size"] / budget) for each in before)
    model.addConstr(model.qsum(shares) <= 1 - nodes[cut]["size"] / budget)
    model.run()
    return max(float(model.getInfo().mip_dual_bound), 0)


def lower_bound(nodes: list[Any], budget: int) -> float:
    """Bounds any schedule's overhead from below, using the cuts that need the most memory."""
    ancestors = _ancestors(nodes)
    needs = {cut: _needed_later(nodes, ancestors, cut) for cut in range(len(nodes))}
    sizes = {
        cut: sum(nodes[each]["size"] for each in {cut, *nodes[cut]["inputs"], *needed})
        for cut, needed in needs.items()
    }
    cuts = [cut for cut in sorted(sizes, key=lambda cut: -sizes[cut])[:CUTS] if sizes[cut] > budget]
    bounds = (_bound_at(nodes, ancestors[cut], needs[cut], cut, budget) for cut in cuts)
    return max(bounds, default=0) / float(sum(node["cost"] for node in nodes))


def show_gaps(folder: Path) -> None:
    header("Overhead, lower bound, seconds", *BUDGETS)
    for graph in sorted(folder.glob("*.json")):
        nodes, cells = json.loads(graph.read_text())["nodes"], []
        for plan, seconds in (_plan(graph, budget) for budget in BUDGETS):
            found = "none fits"
            if plan is not None:
                found = f"{plan['overhead']:.2%}, {lower_bound(nodes, plan['budget']):.2%}"
            cells.append(f"{found}, {seconds:.1f}")
        row(f"{graph.stem} ({len(nodes)} nodes)", *cells)


def _residual_network(count: int) -> list[dict[str, object]]:
    """Makes the forward and backward of residual blocks of ten ops with random sizes and costs."""
    choose, half = random.Random(0), count // 2
    inputs = [[i - 1, i - 10][: 1 + (i % 10 == 0)] if i else [] for i in range(half)]
    inputs += [[half + i - 1, *inputs[half - 1 - i]] for i in range(half)]
    sizes = [choose.choice((1, 1, 4)) for _ in range(half)]
    return [
        {"cost": choose.choice((1, 1, 1, 10)) * size, "size": size, "inputs": own}
        for size, own in zip(sizes + sizes[::-1], inputs, strict=True)
    ]


def show_scaling() -> None:
    header("Ops, at half the plain peak", "Overhead", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.json")
        for count in SIZES:
            graph.write_text(json.dumps({"nodes": _residual_network(count)}))
            plan, seconds = _plan(graph, "50%")
            row(f"{count:,}", f"{plan['overhead']:.1%}" if plan else "none fits", f"{seconds:.1f}")
