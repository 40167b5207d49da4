"""Under exact=False, a tied embedding's gradient is added to the head's with no third tensor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from devices import DEVICE, device_peak

CLASSES, WIDTH = 4000, 128
WEIGHT_BYTES = CLASSES * WIDTH * 4
BUDGET = WEIGHT_BYTES * 7 // 4


def loss_of(embedding, x, head=None):
    logits = embedding(x).tanh() @ (embedding.weight.t() if head is None else head)
    return F.cross_entropy(logits.float().flatten(0, 1), x.flatten().long().roll(1))


def twins(device="cpu", **options):
    torch.manual_seed(0)
    plain = nn.Embedding(CLASSES, WIDTH, **options).to(device)
    nn.init.normal_(plain.weight, std=0.1)
    return copy.deepcopy(plain), plain


def check(x, peak_of=allocator_peak, **options):
    model, plain = twins(x.device, **options)

    def step():
        with fleet.memory_budget(BUDGET, exact=False):
            loss_of(model, x).backward()

    # The second step adds to a gradient that exists.
    for _ in range(2):
        loss_of(plain, x).backward()
        assert peak_of(step) <= BUDGET
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("distinct", [1, 7, CLASSES])
def test_one_gradient_of_the_weight_is_alive(options, distinct):
    check(torch.randint(distinct, (2, 64), dtype=torch.int32), **options)


@pytest.mark.device
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_device():
    check(torch.randint(9, (2, 64), device=DEVICE), device_peak, padding_idx=3)


@pytest.mark.parametrize("place", ["tensor", "node", "alias"])
def test_a_gradient_that_a_hook_has_kept_is_not_written(place):
    x, kept = torch.randint(CLASSES, (2, 64)), []

    def step(model):
        head = model.weight.t()
        if place == "node":
            head.grad_fn.register_hook(lambda gradients, _: kept.append(gradients[0]))
        else:
            head.register_hook(
                lambda grad: kept.append(grad if place == "tensor" else grad.detach())
            )
        loss_of(model, x, head).backward()
        return kept[-1], model.weight.grad

    model, plain = twins()
    with fleet.memory_budget(4 * WEIGHT_BYTES, exact=False):
        found = step(model)
    torch.testing.assert_close(found, step(plain))
