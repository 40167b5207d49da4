"""A small language model, trained under memory_budget(exact=False) beside plain PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, random_state

CLASSES, WIDTH, LENGTH = 2000, 16, 256
LOGITS_BYTES = 4 * LENGTH * CLASSES * 4
BUDGET = LOGITS_BYTES // 3


class Language(nn.Module):
    def __init__(self, bias=True, tied=False, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(WIDTH, CLASSES, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


def tokens(length=LENGTH, device="cpu"):
    return torch.randint(CLASSES, (4, length), device=device)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1))


def simple(model, x):
    loss = cross_entropy(model(x), x)
    loss.backward()
    return loss


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def compare(step, model=None, budget=BUDGET, batches=None, peak_of=allocator_peak, **tolerance):
    """Trains beside plain PyTorch. Returns the budget, and its highest peak from outside."""
    model = Language() if model is None else model
    plain, limited = copy.deepcopy(model), fleet.memory_budget(budget, exact=False)
    results, peak = [], 0

    def under_budget(x):
        with limited:
            results.append(step(model, x))

    for number, x in enumerate(batches or [tokens(), tokens(211)]):
        torch.manual_seed(number)
        expected, expected_state = step(plain, x), random_state()
        torch.manual_seed(number)
        peak = max(peak, peak_of(lambda x=x: under_budget(x)))
        torch.testing.assert_close(results[-1], expected, **tolerance)
        torch.testing.assert_close(gradients(model), gradients(plain), **tolerance)
        assert_same(random_state(), expected_state)
    return limited, peak
