"""Seeded random chains of tensor ops, with views, in-place writes and random draws."""

import random

import torch
import torch.nn.functional as F
from torch import nn

SIDE = 72


def scale_rows(a, b):
    y = a + 1
    y[::2].mul_(0.5)
    return y


def assign_block(a, b):
    y = a * 0.5
    y[:8, 8:24] = b.t()[8:16, :16]
    return y


def write_through_reshape(a, b):
    y = (a - b).contiguous()
    seen = y.mean()
    y.view(-1)[5:500].zero_()
    return y + seen


def chain_in_place(a, b):
    return (a + 0.1).add_(b).neg_().relu_()


OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: (a @ b) / SIDE,
    lambda a, b: a.t(),
    lambda a, b: a[3].expand(SIDE, SIDE),
    lambda a, b: a.detach(),
    lambda a, b: a.reshape(8, -1).flip(0).view(SIDE, SIDE),
    lambda a, b: torch.cat([a.chunk(2)[1], b.chunk(2)[0]]),
    lambda a, b: a.sin() - a.sin().t(),
    lambda a, b: F.gelu(a),
    lambda a, b: a.softmax(-1) + b.log_softmax(0) / 8,
    lambda a, b: F.layer_norm(a, [SIDE], b[0]),
    lambda a, b: a.sort(1)[0],
    lambda a, b: torch.where(a > b, a, 0.5 * b),
    lambda a, b: a.double().cos().float(),
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: F.dropout(a + b, 0.1, inplace=True),
    lambda a, b: a + torch.randn_like(b),
    lambda a, b: a[torch.randperm(SIDE)],
    lambda a, b: a * torch.empty(SIDE).uniform_(),
    scale_rows,
    assign_block,
    write_through_reshape,
    chain_in_place,
]


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        self.weights = nn.ParameterList(torch.randn(SIDE, SIDE) for _ in range(2))
        self.norm = nn.BatchNorm1d(SIDE)
        self.register_buffer("trace", torch.zeros(SIDE, SIDE))
        self.steps = [
            (choose.randrange(-2, len(OPS)), -1 - choose.randrange(2), choose.randrange(known))
            for known in range(3, 3 + choose.randint(6, 30))
        ]

    def forward(self, x):
        values = [x, *self.weights]
        for op, first, second in self.steps:
            a, b = values[first], values[second]
            if op == -1:
                values.append(self.norm(a))
            elif op == -2:
                self.trace.mul_(0.5).add_(b.detach())
                values.append(a + self.trace)
            else:
                values.append(OPS[op](a, b))
        return sum(value.square().mean() for value in values[-3:]) + values[1].mean()


def run(model, x):
    return model(x)
