"""A step sees what Python has attached to its argument tensors, and notices when that changes."""

import types

import pytest
import torch
from torch import nn

import refleet as fleet
from harness import Twins, assert_same, mlp, rows, squared

ATTRIBUTES = {
    "number": (lambda n: float(n), lambda value: value),
    "tensor": (lambda n: torch.tensor(float(n)), lambda value: value),
    "dict": (lambda n: {"scale": [n]}, lambda value: value["scale"][0]),
    "object": (lambda n: types.SimpleNamespace(scale=n), lambda value: value.scale),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_each_step_reads_the_present_attribute(kind, requires_grad):
    make, read = ATTRIBUTES[kind]

    def loss(model, x):
        # No code mentions the whole name, as when a library reads it.
        value = getattr(x, "_".join(["loss", "weight"]), None)
        return squared(model, x) * (1 if value is None else read(value))

    twins = Twins(mlp, loss)
    for number in (5, 5, 5, 7, None, 5):
        x = rows().requires_grad_(requires_grad)
        if number is not None:
            x.loss_weight = make(number)
        twins.check_step(x)


def test_a_tensor_in_an_attribute_needs_no_new_capture():
    calls = iter(range(10))

    def loss(x):
        next(calls)
        return (model(x) * x.mask).sum()

    model = nn.Linear(32, 32)
    step = fleet.compile(loss, model, fallback=False, verify_every=100)
    for _ in range(5):
        x = rows()
        x.mask = torch.rand(256, 32) < 0.5
        assert_same(step(x), (model(x) * x.mask).sum())
        model.zero_grad()
    assert next(calls) == 2


def test_the_step_sets_attributes_as_plain_code_does():
    def loss(x):
        x.features, x.passes = model(x), x.passes + 1
        del x.note
        return x.features.sum()

    model = nn.Linear(32, 2)
    step = fleet.compile(loss, model, fallback=False)
    for _ in range(4):
        x = rows()
        x.passes, x.note = 1, "new"
        step(x)
        assert_same(vars(x), {"features": model(x), "passes": 2})


def test_a_frozen_parameter_stays_a_parameter():
    twins = Twins(mlp, lambda model, x: squared(model, x) * (1 + isinstance(x, nn.Parameter)))
    for wraps in (True, True, True, False):
        twins.check_step(nn.Parameter(rows(), requires_grad=False) if wraps else rows())


def test_another_hook_on_an_argument_is_noticed():
    model = nn.Linear(32, 1)
    step = fleet.compile(lambda x: model(x).sum(), model, fallback=False)
    for scale in (2, 2, 2, 4):
        x = rows().requires_grad_()
        x.register_hook(lambda gradient, scale=scale: gradient * scale)
        step(x)
        model.zero_grad()
        assert_same(x.grad, scale * model.weight.expand(256, 32))
