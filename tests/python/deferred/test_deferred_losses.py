"""Losses as people write them are tiled under memory_budget(exact=False)."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loss_idioms
import refleet as fleet
from deferred_steps import BUDGET, WIDTH, Language, compare, cross_entropy, simple


def logged_maximum(z):
    loss = z.amax(-1).mean()
    loss.item()
    return loss


def stable_logsumexp(z):
    top = z.amax(-1, keepdim=True)
    return ((z - top).exp().sum(-1, keepdim=True).log() + top).mean()


def own_comparison(z):
    top = z.detach().max(-1, keepdim=True).values
    top.sum().item()
    return (z * (z == top)).sum(-1).mean()


@pytest.mark.parametrize("loss_of", [logged_maximum, stable_logsumexp, own_comparison])
def test_a_maximum_equals_its_element_although_tiles_round_differently(loss_of):
    model, budget = nn.Linear(64, 1000), fleet.memory_budget("1MiB", exact=False)
    for count in range(380, 440):
        x = torch.randn(count, 64)
        expected = torch.autograd.grad(loss_of(model(x)), model.weight)
        with budget:
            found = torch.autograd.grad(loss_of(model(x)), model.weight)
        torch.testing.assert_close(found, expected)


def banned_class(z, x):
    z[..., 0] = -30
    return cross_entropy(z, x)


SLICES = {
    "banned class": banned_class,
    "one class": lambda z, x: z[..., 7].sigmoid().mean(),
    "last position": lambda z, x: F.cross_entropy(z[:, -1], x[:, 0]),
    "yes or no": lambda z, x: (z[:, -1, 5] - z[:, -1, 9]).mean(),
}


@pytest.mark.parametrize("name", SLICES)
def test_thin_slices_of_the_logits(name):
    assert compare(lambda model, x: SLICES[name](model(x), x).backward())[1] <= BUDGET


def test_a_head_right_after_a_deferred_layer():
    model = Language()
    model.body = nn.Sequential(nn.Linear(WIDTH, 512), nn.Tanh(), nn.Linear(512, WIDTH))
    assert compare(simple, model)[1] <= BUDGET


@pytest.mark.parametrize("name", loss_idioms.IDIOMS)
def test_losses_as_people_write_them(name):
    model = loss_idioms.make_model(torch.float32, "cpu")
    x, y = loss_idioms.make_batch(model, (3, 131))
    budget = 3 * 131 * loss_idioms.CLASSES * 4 * 3 // 4

    def step(model, _):
        results = loss_idioms.run(loss_idioms.IDIOMS[name], model, x, y)
        results[0].backward()
        return results

    assert compare(step, model, budget, [None], rtol=1e-4, atol=1e-4)[1] <= budget
