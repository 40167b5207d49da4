"""A BudgetError names the way out, and tools take it for running out of memory."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import find_executable_batch_size
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, mlp, rows, squared, state_of


def error_of(loss_fn, model, budget, **options):
    with pytest.raises(fleet.BudgetError) as caught:
        fleet.compile(loss_fn, model, budget, **options)()
    return caught.value


@pytest.fixture
def head():
    model, x, labels = nn.Linear(16, 2000), rows(512, 16), torch.randint(2000, (512,))
    return model, lambda: model(x), labels


def test_it_names_exact_false_where_that_fits(head):
    model, logits, labels = head

    def loss_fn():
        return F.cross_entropy(logits(), labels)

    assert re.search("exact=False.* fits this budget", str(error_of(loss_fn, model, "40%")))
    fleet.compile(loss_fn, model, "40%", exact=False)()
    needed = re.search(r"exact=False.* needs .*\((\d+) bytes", str(error_of(loss_fn, model, 1)))
    fleet.compile(loss_fn, model, int(needed[1]), exact=False)()


@pytest.mark.parametrize("exact", [True, False])
def test_it_names_what_stopped_tiling(head, exact):
    model, logits, _ = head
    message = str(error_of(lambda: logits().cumprod(1).sum(), model, "10%", exact=exact))
    assert re.search(r"f32\[512, 2000\].* aten::cumprod \(.*test_budget_errors.py:\d+\)", message)
    assert "fits this budget" not in message
    error = error_of(lambda: ((y := logits()).square().mean(), y), model, "10%", exact=exact)
    assert "the step returns it" in str(error)


def test_it_does_not_ask_for_the_memory_of_tiles_that_save_nothing():
    model = nn.Linear(512, 512, dtype=torch.bfloat16)
    x = rows(64, 512).bfloat16()
    exact, inexact = (
        error_of(lambda: model(x).tanh().sum(), model, 1, exact=exact) for exact in (True, False)
    )
    assert inexact.smallest_bytes <= exact.smallest_bytes
    fleet.compile(lambda: model(x).tanh().sum(), model, inexact.smallest_bytes, exact=False)()


def test_it_does_not_advise_a_budget_above_the_plain_steps():
    model = nn.Linear(4, 4)
    model.register_buffer("queue", torch.zeros(1 << 18))

    def loss_fn(model=model):
        return model(model.queue.add_(1)[:4].clone()).sum()

    message = str(error_of(loss_fn, model, "50%", fallback=False))
    assert "without compile" in message
    assert "raise the budget" not in message

    plain = copy.deepcopy(model)
    needed = error_of(loss_fn, model, "50%").smallest_bytes
    assert needed <= allocator_peak(lambda: loss_fn(plain).backward())
    step = fleet.compile(loss_fn, model, needed)
    with pytest.warns(RuntimeWarning, match="run eagerly.* keeps copies.* Trying took 1.. MiB"):
        step()
    assert_same(state_of(model), state_of(plain))
    model.zero_grad()
    assert allocator_peak(step) <= needed


@pytest.mark.parametrize("compiled", [True, False])
def test_batch_size_finders_retry(compiled):
    model, errors = mlp(depth=1), []

    @find_executable_batch_size(starting_batch_size=4096)
    def train(count):
        x = rows(count if not errors else 8)
        try:
            if compiled:
                return fleet.compile(lambda: squared(model, x), model, "256KiB")()
            with fleet.memory_budget("256KiB"):
                return squared(model, x).backward()
        except torch.OutOfMemoryError as error:
            errors.append(error)
            raise

    train()
    (error,) = errors
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, fleet.BudgetError) and isinstance(each, RuntimeError)
        # This is what Lightning's finder asks.
        assert len(each.args) == 1 and "CUDA" in each.args[0] and "out of memory" in each.args[0]
        assert (each.args, each.smallest_bytes) == (error.args, error.smallest_bytes)
        assert "CUDA" not in str(each)
        # Programs may also read both arguments, or make the error anew from them.
        message, smallest = each.args
        assert smallest == each.args[1] == each.smallest_bytes
        assert str(fleet.BudgetError(*each.args)) == str(each) and message.startswith(str(each))
    error.args = ("at step 3", *error.args[1:])
    assert (str(error), error.args[1]) == ("at step 3", error.smallest_bytes)


def test_the_eager_budget_suggests_no_more_than_the_plain_step_needs(head):
    _, logits, labels = head

    def evaluate():
        with torch.no_grad():
            F.cross_entropy(logits(), labels)

    with pytest.raises(fleet.BudgetError) as caught, fleet.memory_budget("1MiB"):
        evaluate()
    assert caught.value.smallest_bytes <= allocator_peak(evaluate)
    with fleet.memory_budget(caught.value.smallest_bytes):
        evaluate()
