"""A module that holds its step can be copied. The copy's step never trains the original."""

import copy
import functools
import itertools
import pickle
import sys

import pytest
import torch
from torch import nn

import refleet as fleet
from harness import assert_same, mlp, rows, squared, state_of

TICKS = itertools.count()


def global_loss(x):
    return squared(GLOBAL_MODEL.net, x)


GLOBAL_MODEL = None
LOSSES = {
    "method": lambda self: self.loss,
    "partial": lambda self: functools.partial(squared, self.net),
    "closure": lambda self: lambda x: squared(self.net, x),
    "default": lambda self: lambda x, net=self.net: squared(net, x),
    "decorated": lambda self: torch.enable_grad()(self.loss),
    "global": lambda self: global_loss,
}


class Holder(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.net = mlp(dropout=0)
        self.step = fleet.compile(LOSSES[kind](self), self, "90%", fallback=False, **options)

    def loss(self, x):
        next(TICKS)
        return squared(self.net, x)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def averaged(model):
    return torch.optim.swa_utils.AveragedModel(model).module


@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [
        *itertools.product(["method", "partial"], [copy.deepcopy, pickled]),
        *itertools.product(["closure", "default", "decorated"], [averaged]),
    ],
)
def test_the_copy_trains_itself(kind, duplicate):
    original = Holder(kind)
    original.step(rows())
    original.zero_grad()
    before, plain = state_of(original.net), copy.deepcopy(original.net)
    twin = duplicate(duplicate(original))
    for x in [rows() for _ in range(3)]:
        expected = squared(plain, x)
        expected.backward()
        assert_same((twin.step(x), state_of(twin.net)), (expected, state_of(plain)))
    assert twin.step.report().budget_bytes == original.step.report().budget_bytes
    assert_same(state_of(original.net) | {"generators": 0}, before | {"generators": 0})


@pytest.mark.parametrize(
    ("kind", "duplicate", "cause"),
    [
        ("global", copy.deepcopy, "still refers to the original"),
        ("global", pickled, "still refers to the original"),
        ("closure", pickled, "lambda or a local function"),
    ],
)
def test_a_copy_that_cannot_follow_its_model_refuses_to_run(kind, duplicate, cause, monkeypatch):
    original = Holder(kind)
    monkeypatch.setattr(sys.modules[__name__], "GLOBAL_MODEL", original)
    twin, x = duplicate(duplicate(original)), rows()
    assert_same(twin.net(x), original.net(x))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"is a copy.*{cause}"):
            twin.step(x)
    assert all(weight.grad is None for weight in original.parameters())
    original.step(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_no_optimizer(duplicate):
    model = mlp()
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters()))
    model.step = fleet.compile(functools.partial(squared, model), model, optimizer=optimizer)
    with pytest.raises(RuntimeError, match="an optimizer cannot be copied"):
        duplicate(model).step(rows())


def test_holding_its_step_does_not_make_a_model_look_changed():
    model, first = Holder("method", verify_every=100), next(TICKS)
    for _ in range(6):
        model.step(rows())
        model.zero_grad()
    assert next(TICKS) - first - 1 == 2
