"""Steps whose own code looks at no values are captured once, whatever torch does inside its ops."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from devices import DEVICE
from harness import Twins, rows

COMPLEX = {
    "product": lambda h: torch.exp(1j * h),
    "quotient": lambda h: h / (2 - 1j),
    "numerator": lambda h: 1j / (h + 1j),
    "in place": lambda h: h.cfloat().mul_(0.5j).square(),
    "power": lambda h: (1 + 1j) ** h,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_python_numbers(name):
    Twins(lambda: nn.Linear(32, 8), lambda m, x: COMPLEX[name](m(x)).real.mean()).train(rows)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("shape", [(300,), (7, 9), (2, 200, 200)])
@pytest.mark.parametrize("autocast", [False, True])
def test_class_weights_with_label_smoothing_on_padded_labels(shape, autocast, budget):
    def loss(model, x, y):
        with torch.autocast("cpu", enabled=autocast):
            return F.cross_entropy(model(x).movedim(-1, 1), y, weights, label_smoothing=0.1)

    def batch():
        padded = torch.rand(shape) < next(shares)
        return torch.randn(*shape, 4), torch.randint(5, shape).masked_fill(padded, -100)

    weights, shares = torch.rand(5), iter([0.5, 0, 0.1, 0.9, 0.3])
    twins = Twins(lambda: nn.Linear(4, 5), loss, budget).train(batch, steps=5)
    assert "guard(" not in twins.step.program


def test_the_same_selection_in_the_users_code_keeps_its_guard():
    def loss(model, x, y):
        kept = y.masked_select(y >= 0)
        return F.cross_entropy(model(x), y) * weights.gather(0, kept).sum() / len(kept)

    def batch():
        return rows(), torch.randint(5, (256,)).index_fill(0, torch.arange(next(counts)), -100)

    weights, counts = torch.rand(5), itertools.cycle([3, 3, 3, 9])
    Twins(lambda: nn.Linear(32, 5), loss).train(batch)


def test_one_hot_needs_a_guard_only_to_find_its_width():
    def loss(model, x, y, width):
        return (model(x)[:, :1] * F.one_hot(y, width)).square().mean()

    twins = Twins(lambda: nn.Linear(32, 1), loss)
    for _ in range(8):
        twins.check_step(rows(4), torch.randint(1000, (4,)), 1000)
    assert "guard(" not in twins.step.program
    for wrong, step in itertools.product([-1, 1000], [twins.step, None]):
        step = step or fleet.compile(twins.bound(twins.model), twins.model)
        with pytest.raises(RuntimeError, match="out of bounds"):
            step(rows(4), torch.full((4,), wrong), 1000)
    for highest in (5, 5, 5, 8):
        twins.check_step(rows(4), torch.tensor([0, 1, 2, highest]), -1)


@pytest.mark.device
def test_class_weights_with_label_smoothing_on_a_device():
    def loss(model, x, y):
        return F.cross_entropy(model(x), y, weights, label_smoothing=0.1)

    def batch():
        y = torch.randint(5, (256,)).masked_fill(torch.rand(256) < 0.3, -100)
        return rows().to(DEVICE), y.to(DEVICE)

    weights = torch.rand(5).to(DEVICE)
    twins = Twins(lambda: nn.Linear(32, 5).to(DEVICE), loss).train(batch)
    assert "guard(" not in twins.step.program
