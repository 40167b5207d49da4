"""The passes that keep every bit: clean-ups, fusion, packing and splitting."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, convolutions, mlp, rows, squared

pytestmark = pytest.mark.usefixtures("two_threads")


def weighted(*shape):
    return nn.ParameterList([torch.randn(shape)])


ARITHMETIC = [
    lambda a, b: a + b,
    lambda a, b: a - 0.1 * b,
    lambda a, b: a * b.sin(),
    lambda a, b: a / (b.square() + 1),
    lambda a, b: -a / 3,
    lambda a, b: (a.tanh() ** 3).tanh(),
    lambda a, b: a.relu() + 7,
    lambda a, b: torch.add(a, b, alpha=0.3),
    lambda a, b: (a * 2).add_(b).relu_(),
    lambda a, b: a * b.mean(-1, keepdim=True) + b[0, :, :1] * b[0, 0, 0],
    lambda a, b: a.transpose(0, 2).contiguous().transpose(0, 2) * b,
    lambda a, b: torch.cat([a, b], -1)[..., ::2] * b,
    lambda a, b: F.dropout(a, 0.25) + b,
]


@pytest.mark.parametrize("seed", range(24))
def test_fused_arithmetic_equals_aten(seed):
    choose = random.Random(seed)
    shape = choose.choice([(3, 5, 301), (67, 41, 3), (2, 2, 20011), (16, 16, 32)])
    steps = [(choose.choice(ARITHMETIC), choose.randrange(known)) for known in range(2, 12)]

    def loss_fn(model, x):
        values = [x, model[0]]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return (values[-1] / 1e3).sin().mean()

    twins = Twins(lambda: weighted(*shape), loss_fn).train(lambda: torch.randn(shape), 3)
    assert "refleet::fused" in twins.step.program


def test_fused_relu_keeps_signed_zeros_infinities_and_nans():
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-42, -1e-42])

    def loss_fn(model, x):
        y = (x * model[0].abs()).relu() * 2
        return y.sum(), y

    twins = Twins(lambda: weighted(7001), loss_fn)
    assert twins.check_step(special.repeat(1001)[:7001])[1].isnan().any()
    assert "aten::relu" not in twins.step.program


def test_dead_repeated_and_constant_work_is_removed():
    def loss_fn(model, x):
        x.cos()
        return (x.sin() * model[0]).sum() * x.sin().sum() + torch.arange(5.0).exp().sum()

    program = Twins(lambda: weighted(8), loss_fn).train(lambda: torch.randn(8)).step.program
    assert [program.count(f"aten::{name}(") for name in ("cos", "sin", "exp")] == [0, 1, 0]


def test_equal_results_stay_separate_tensors():
    def loss_fn(model, x):
        return model[0].sum(), x.sin(), x.sin()

    _, first, second = Twins(lambda: weighted(8), loss_fn).check_step(torch.randn(8))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("options", [{}, {"groups": 4}, {"dilation": 2}, {"bias": False}], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_split_convolutions_packed_signs_and_indices(options, memory_format, dtype):
    twins = Twins(lambda: convolutions(memory_format, **options).to(dtype), squared, "min")
    program = twins.train(lambda: torch.randn(4, 4, 32, 32, dtype=dtype), 3).step.program
    assert "[True, False, False]" in program
    assert "i16[4, 16, 16, 16]" in program
    assert ("refleet::pack_positive" in program) == (dtype == torch.float32)


def test_dropout_noise_is_kept_as_bits_with_no_budget():
    twins = Twins(lambda: nn.Sequential(nn.Linear(32, 32), *[nn.Dropout()] * 8), squared)
    x = rows(4096)
    twins.train(lambda: x, 2)
    plain_peak = allocator_peak(lambda: squared(twins.plain, x).backward())
    assert allocator_peak(lambda: twins.step(x)) < 0.35 * plain_peak


def test_without_graph_optimization_only_aten_runs():
    strategy = fleet.DistributedStrategy()
    strategy.without_graph_optimization = True
    twins = Twins(mlp, squared, "min", strategy=strategy, exact=False).train(rows, 2)
    assert "refleet::" not in twins.step.program


def test_attention_rows_with_every_key_masked():
    def loss_fn(model, x, mask):
        y = F.scaled_dot_product_attention(x * model[0], x, x, mask, dropout_p=0.1)
        return y.square().mean(), y

    def batch():
        mask = torch.rand(37, 37) < 0.5
        mask[torch.randint(37, (5,))] = False
        return torch.randn(2, 3, 37, 8), mask

    twins = Twins(lambda: weighted(8), loss_fn).train(batch)
    assert "refleet::safe_softmax" in twins.step.program


@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.5, 0.999])
def test_dropout_draws_from_any_place_in_the_generator(rate):
    twins = Twins(lambda: weighted(4992), lambda model, x: F.dropout(x * model[0], rate).sum())
    for words in (0, 1, 622, 1, 623, 624):
        torch.rand(words)
        twins.check_step(torch.ones(4992))
    assert "refleet::draw_mask" in twins.step.program
