"""Under no_grad or inference mode a step runs forward alone, within its budget."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, rows, squared, state_of
from rank_pool import on_ranks
from training import optimize

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def check_evaluation(step, model, plain, loss_fn, mode):
    x, seed = rows(), torch.randint(1000, ()).item()
    with mode():
        torch.manual_seed(seed)
        expected = loss_fn(plain, x), state_of(plain)
        torch.manual_seed(seed)
        assert_same((step(x), state_of(model)), expected)


@MODES
@pytest.mark.parametrize("budget", [None, "60%", "min"])
def test_between_training_steps(mode, budget):
    def loss_fn(model, x):
        y = model(x)
        return y.square().mean(), y.argmax(1)

    twins = Twins(functools.partial(mlp, depth=6), loss_fn, budget)
    for training in (True, False, False):
        twins.check_step(rows())
        for model in twins.models:
            model.train(training)
        check_evaluation(twins.step, twins.model, twins.plain, loss_fn, mode)
        assert "accumulate_grad" not in twins.step.program
        for model in twins.models:
            model.train()


@MODES
def test_logits_are_tiled(mode):
    model, labels = nn.Linear(32, 2000), torch.randint(2000, (1024,))
    budget = 1024 * 2000
    step = fleet.compile(lambda x: F.cross_entropy(model(x), labels), model, budget, exact=False)
    for x in [rows(1024) for _ in range(3)]:
        with mode():
            assert allocator_peak(functools.partial(step, x)) <= budget
            torch.testing.assert_close(step(x), F.cross_entropy(model(x), labels))
    assert model.weight.grad is None


def bypassing(model, x):
    return squared(model, x) * x[0].tolist()[0]


@MODES
@pytest.mark.parametrize("budget", ["1MiB", "60%"])
def test_after_a_fallback(mode, budget):
    model = mlp(depth=8)
    step = fleet.compile(functools.partial(bypassing, model), model, budget)
    with pytest.warns(RuntimeWarning, match="run eagerly"):
        step(rows())
    model.zero_grad()
    check_evaluation(step, model, copy.deepcopy(model), bypassing, mode)


@pytest.mark.parametrize("loss_fn", [squared, bypassing])
@on_ranks(2)
def test_one_rank_evaluates_in_the_middle_of_an_accumulation(world, loss_fn):
    warnings.filterwarnings("ignore", "the step will run eagerly")

    def train(evaluates):
        torch.manual_seed(0)
        model = mlp(dropout=0).eval()
        optimizer = optimize(model, world, gradient_merge={"k_steps": 2})
        step = fleet.compile(functools.partial(loss_fn, model), model, optimizer=optimizer)
        torch.manual_seed(world.rank)
        for x in [rows() for _ in range(4)]:
            step(x)
            if evaluates:
                with torch.no_grad():
                    assert_same(step(x), loss_fn(model, x))
        return state_of(model)

    assert_same(train(evaluates=world.rank == 0), train(evaluates=False))
