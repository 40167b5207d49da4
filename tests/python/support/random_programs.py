"""Seeded random steps: views, in-place writes, shared weights, autocast, masks, random draws and
custom functions. They draw the same numbers in float64 as in float32."""

import functools
import itertools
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


def attend(a, b):
    queries, keys = (each.reshape(1, SIDE, 4, -1).transpose(1, 2) for each in (a, b))
    y = F.scaled_dot_product_attention(queries.tanh(), keys.tanh(), keys, is_causal=True)
    return y.transpose(1, 2).reshape(SIDE, SIDE)


def masked_softmax(a, b):
    hidden = torch.ones(SIDE, SIDE, dtype=torch.bool).triu(1)
    return a.masked_fill(hidden, -torch.inf).softmax(-1) @ b


class Gate(torch.autograd.Function):
    """Saves an input and an intermediate result."""

    @staticmethod
    def forward(ctx, a, b):
        gate = b.sigmoid()
        ctx.save_for_backward(a, gate)
        return a * gate

    @staticmethod
    def backward(ctx, grad):
        a, gate = ctx.saved_tensors
        return grad * gate, (grad * a).mul_(gate * (1 - gate))


class TanhInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.mark_dirty(a)
        ctx.save_for_backward(a.tanh_())
        return a

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


SMOOTH_OPS = [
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
    lambda a, b: a.double().cos().to(a.dtype),
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: F.dropout(a + b, 0.1, inplace=True),
    lambda a, b: a + torch.randn_like(b, dtype=torch.float32),
    lambda a, b: a[torch.randperm(SIDE)],
    lambda a, b: a * torch.empty(SIDE).uniform_(),
    lambda a, b: torch.where(torch.rand(SIDE, 1) < 0.8, a, b),
    lambda a, b: TanhInPlace.apply(a + b),
    Gate.apply,
    attend,
    masked_softmax,
    scale_rows,
    assign_block,
    write_through_reshape,
]
# Their gradients jump, so another rounding can change those by any amount.
JUMPING_OPS = [
    lambda a, b: a.sort(1)[0],
    lambda a, b: torch.where(a > b, a, 0.5 * b),
    chain_in_place,
]


def normalize(model, a, b):
    return model.norm(a)


def write_buffer(model, a, b):
    model.trace.mul_(0.5).add_(b.detach())
    return a + model.trace


def tied_layers(model, a, b):
    return model.decoder(model.encoder(a).tanh())


def transposed_weight(model, a, b):
    return F.linear(a, model.encoder.weight.t())


MODEL_OPS = [normalize, write_buffer, tied_layers, transposed_weight]


class RandomProgram(nn.Module):
    """Each step applies an op to two earlier values, of which it keeps those that are read later.

    In a third of the programs, some steps run under autocast.
    """

    def __init__(self, seed, smooth=False):
        super().__init__()
        choose = random.Random(seed)
        self.weights = nn.ParameterList(torch.randn(SIDE, SIDE) for _ in range(2))
        self.encoder, self.decoder = nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)
        self.decoder.weight = self.encoder.weight
        self.norm = nn.BatchNorm1d(SIDE)
        self.register_buffer("trace", torch.zeros(SIDE, SIDE))
        ops = MODEL_OPS + SMOOTH_OPS + ([] if smooth else JUMPING_OPS)
        self.steps = {
            known: (
                choose.choice(ops),
                (known - 1 - choose.randrange(2), choose.randrange(known)),
                seed % 3 == 0 and choose.random() < 0.6,
            )
            for known in range(3, 3 + choose.randint(6, 30))
        }
        self.end = max(self.steps) + 1
        self.bounds = [3, *sorted(choose.sample(range(4, self.end), 3)), self.end]

    def forward(self, x, region=None):
        """`region`, such as `recompute`, is given each of four parts of the steps."""
        values = dict(enumerate([x, *self.weights]))
        for first, end in itertools.pairwise(self.bounds):
            part = functools.partial(self.run_steps, range(first, end))
            values = region(part, values) if region else part(values)
        return sum(value.square().mean() for value in values.values()) + self.weights[0].mean()

    def run_steps(self, numbers, values):
        for number in numbers:
            op, sources, casts = self.steps[number]
            with torch.autocast("cpu", enabled=casts):
                result = op(*[self] * (op in MODEL_OPS), *(values[each] for each in sources))
            values = {**values, number: result.to(self.trace.dtype)}
            values = {key: values[key] for key in values if self.is_read_after(key, number)}
        return values

    def is_read_after(self, value, number):
        later = range(number + 1, self.end)
        return value >= self.end - 3 or any(value in self.steps[each][1] for each in later)


def run(model, x):
    return model(x)
