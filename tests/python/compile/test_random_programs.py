"""Seeded random steps give plain PyTorch's results in every mode, and keep their budgets.

REFLEET_TEST_SEEDS=100:400 runs those seeds in place of the usual few.
"""

import functools
import os
import re
import warnings

import pytest
import torch

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, seed_all, state_of
from random_programs import SIDE, RandomProgram

# The first two steps capture, and the third only runs the program.
STEPS = 3


def seeds(count):
    bounds = os.environ.get("REFLEET_TEST_SEEDS", f"0:{count}").split(":")
    return pytest.mark.parametrize("seed", range(*map(int, bounds)))


def make_model(seed, smooth=False):
    torch.manual_seed(seed)
    return RandomProgram(seed, smooth)


def plain_step(model, x, **options):
    loss = model(x, **options)
    loss.backward()
    return loss.detach()


def check_budget(action, budget, captures):
    """By torch's profiler. A capture may exceed the budget, if a warning says by how much."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = allocator_peak(action)
    text = " ".join(str(warning.message) for warning in caught)
    admitted = re.findall(r"capturing the step took .*?(\d+) bytes", text) if captures else []
    assert peak <= max([budget, *map(int, admitted)]), text


def train(model, step, budget=None, captures=0):
    """Returns each step's loss and state. The first `captures` steps capture."""
    outcomes, losses = [], []
    for number in range(STEPS):
        seed_all(number)
        x = torch.randn(SIDE, SIDE).to(model.trace.dtype)

        def run(x=x):
            losses.append(step(x))

        run() if budget is None else check_budget(run, budget, number < captures)
        outcomes.append((losses[-1], state_of(model)))
        model.zero_grad()
    return outcomes


def train_plainly(model):
    return train(model, functools.partial(plain_step, model))


def train_compiled(make, **options):
    """Yields the outcomes with no budget, the smallest one, one between them, and "min"."""

    def compiled(budget):
        model = make()
        return model, fleet.compile(model, model, budget, fallback=False, **options)

    with pytest.raises(fleet.BudgetError) as caught:
        train(*compiled(1))
    model, step = compiled(None)
    yield train(model, step)
    smallest, largest = caught.value.smallest_bytes, step.report().peak_bytes
    for budget in (smallest, (smallest + max(smallest, largest)) // 2):
        yield train(*compiled(budget), budget, captures=2)
    model, step = compiled("min")
    yield train(model, step)
    assert step.report().measured_peak_bytes <= largest


@seeds(8)
def test_compile(seed):
    expected = train_plainly(make_model(seed))
    for outcomes in train_compiled(lambda: make_model(seed)):
        assert_same(outcomes, expected)


@seeds(8)
def test_compile_inexactly(seed):
    """The draws are the same, and the error against float64 is at most twice the plain step's."""

    def numbers(loss, state):
        tensors = [loss, *state["gradients"].values(), *state["buffers"].values()]
        return torch.cat([each.double().flatten() for each in tensors if each is not None])

    make = functools.partial(make_model, seed, smooth=True)
    expected, truth = train_plainly(make()), train_plainly(make().double())
    for outcomes in train_compiled(make, exact=False):
        for ours, plain, true in zip(outcomes, expected, truth, strict=True):
            assert_same(ours[1]["generators"], plain[1]["generators"])
            error, plain_error = (
                (numbers(*each) - numbers(*true)).norm() for each in (ours, plain)
            )
            assert error <= 2 * plain_error + 1e-7 * numbers(*true).norm()


@seeds(12)
def test_eager_budget(seed):
    def train_under(limit):
        model, budget = make_model(seed), fleet.memory_budget(limit)

        def step(x):
            with budget:
                return plain_step(model, x)

        return train(model, step, limit)

    model = make_model(seed)
    expected = train_plainly(model)
    largest = allocator_peak(lambda: plain_step(model, torch.randn(SIDE, SIDE)))
    with pytest.raises(fleet.BudgetError) as caught:
        train_under(1)
    smallest = caught.value.smallest_bytes
    for limit in (smallest, (smallest + max(smallest, largest)) // 2):
        assert_same(train_under(limit), expected)


@seeds(24)
def test_recompute(seed, region):
    model = make_model(seed)
    outcomes = train(model, functools.partial(plain_step, model, region=region))
    assert_same(outcomes, train_plainly(make_model(seed)))


@seeds(24)
def test_recompute_under_compile(seed):
    model = make_model(seed)
    step = fleet.compile(functools.partial(model, region=fleet.recompute), model, fallback=False)
    assert_same(train(model, step), train_plainly(make_model(seed)))
