"""Fused kernels against ATen's ops: generated ones on a device, and the CPU's in 16 bits."""

import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from devices import DEVICE, IS_SIMULATED
from harness import Twins, assert_same, squared

# The simulated device computes these with another library than its ATen ops do.
FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "erf": torch.erf,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
}
ARITHMETIC = {
    "numbers": lambda a: (0.3 - a * 1.7 + 0.044715) / 0.7,
    "tensors": lambda a: (a - a.flip(0)) * a / (a.flip(0) + a),
    "alpha": lambda a: torch.add(a, a.flip(0), alpha=0.3).sub(a, alpha=1.1),
    "powers": lambda a: a**2 + a**3 - a**-2,
    "relu": lambda a: -a.relu(),
    "where": lambda a: torch.where(a > 0, a, a * 3).masked_fill(a < -1, 0.1),
    "casts": lambda a: ((a.float() * 1.1).half() * 3).bfloat16().to(a.dtype),
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ON_DEVICE = pytest.param(DEVICE, marks=pytest.mark.device)


def weights(device, dtype, *shapes):
    return nn.ParameterList([torch.randn(shape) for shape in shapes]).to(device, dtype)


def kernels_of(step):
    return re.findall(r"refleet::fused\(.*<(.*)>\)", step.program)


def hard_numbers(count):
    numbers = torch.randn(count) * 2 ** torch.randint(-6, 5, (count,))
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, 3e38, -6e4])
    numbers[::17] = special.repeat(count)[: len(numbers[::17])]
    return numbers


def run_both(function, dtype, exact):
    """The step, and its result and gradient beside ATen's."""
    model = weights(DEVICE, dtype, 20_011)

    def loss_fn(x):
        y = function(x * model[0]) * 2
        return y.float().sum(), y

    step = fleet.compile(loss_fn, model, exact=exact, fallback=False)
    step.prepare(torch.ones(20_011, device=DEVICE, dtype=dtype))
    x = hard_numbers(20_011).to(DEVICE, dtype)
    ours = [step(x)[1], model[0].grad]
    loss, y = loss_fn(x)
    return (
        step,
        [t.cpu() for t in ours],
        [t.cpu() for t in (y, *torch.autograd.grad(loss, model[0]))],
    )


@pytest.mark.device
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*ARITHMETIC, *FUNCTIONS])
def test_each_op_keeps_atens_bits_on_hard_numbers(name, dtype):
    step, ours, theirs = run_both((ARITHMETIC | FUNCTIONS)[name], dtype, exact=True)
    assert_same(*([t.nan_to_num(7, torch.inf, -torch.inf) for t in ts] for ts in (ours, theirs)))
    assert kernels_of(step) or (IS_SIMULATED and name in FUNCTIONS)
    if not IS_SIMULATED:
        assert "Not fused" not in str(step.report())


@pytest.mark.device
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_close_to_atens(name, monkeypatch):
    # oneDNN's GELU, which the simulated device would run, makes NaN of inf.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    step, ours, theirs = run_both(FUNCTIONS[name], torch.float32, exact=False)
    assert name in " ".join(kernels_of(step)).split()
    # Where a product overflows, the order of the factors decides between inf and NaN.
    usual = theirs[0].abs().nan_to_num(0, 0).lt(1e30) & theirs[1].abs().lt(1e6)
    torch.testing.assert_close(ours[0], theirs[0], equal_nan=True, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours[1][usual], theirs[1][usual], rtol=1e-3, atol=1e-3)


def rotated(a):
    half = a.size(-1) // 2
    return torch.cat([-a[..., half:], a[..., :half]], -1)


LAYOUTS = [
    lambda a, b: a * b + 0.1,
    lambda a, b: rotated(a) * b[0, 0] + a * b[:1],
    lambda a, b: torch.cat([a[:, 1:] * 2, b[:, :1]], 1) - b,
    lambda a, b: torch.cat([a, b, a * 3])[1 : len(a) + 1] * 0.5,
    lambda a, b: torch.cat([a, b], -1)[..., ::2] * b,
    lambda a, b: (a.transpose(0, 1) * 3).contiguous().transpose(0, 1) * b,
    lambda a, b: (a.transpose(0, 2) - 1).contiguous().transpose(0, 2) * b,
    lambda a, b: (a.reshape(-1, a.size(-1)) * b[0, 0]).view(a.shape),
    lambda a, b: F.pad((a * b).flatten()[3:] * 0.5, (0, 3)).view(a.shape),
    lambda a, b: a * (b[..., :1] * 2 + 1) + b[0, 0, 0],
    lambda a, b: (a.float() * b.float().mean(-1, keepdim=True)).to(a.dtype),
    lambda a, b: (a * 2).add_(b).relu_(),
    lambda a, b: F.dropout(a, 0.25) + b,
]
SHAPES = [(3, 5, 301), (67, 41, 3), (4, 16, 64), (2, 33, 130), (1, 8, 520)]


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("device", ["cpu", ON_DEVICE])
@pytest.mark.parametrize("seed", range(12))
def test_views_and_broadcasts_keep_atens_bits(device, seed):
    choose = random.Random(seed)
    shape, dtype = choose.choice(SHAPES), DTYPES[seed % 3]
    steps = [(choose.choice(LAYOUTS), choose.randrange(known)) for known in range(2, 8)]

    def loss_fn(model, x):
        values = [x, model[0]]
        for step, other in steps:
            values.append(step(values[-1], values[other].clamp(-2, 2)))
        return values[-1].float().mean(), values[-1]

    budget = "min" if seed % 2 else None
    twins = Twins(lambda: weights(device, dtype, shape), loss_fn, budget)
    twins.train(lambda: torch.randn(shape).to(device, dtype), 3)
    assert kernels_of(twins.step)


@pytest.mark.device
def test_one_program_serves_a_batch_at_any_address():
    model = weights(DEVICE, torch.bfloat16, 4096)
    step = fleet.compile(lambda x: (model[0].sum(), (x * model[0] + 1) * x), model, fallback=False)
    data = torch.randn(5000).to(DEVICE, torch.bfloat16)
    for first in (0, 8, 16, 1, 4, 7):
        x = data[first : first + 4096]
        assert_same(step(x)[1], (x * model[0] + 1) * x)
    assert kernels_of(step)


@pytest.mark.device
def test_elements_past_two_to_the_31():
    spacing = 2**30 + 8
    far = torch.empty(4 * spacing + 64, dtype=torch.bool, device=DEVICE).as_strided(
        (5, 64), (spacing, 1)
    )
    far.copy_(torch.rand(5, 64) < 0.5)
    twins = Twins(
        lambda: weights(DEVICE, torch.float32, (5, 64)), lambda m, x: ((x * m[0]) * far * 3).sum()
    )
    twins.check_step(torch.randn(5, 64, device=DEVICE))
    assert "aten::mul" not in twins.step.program


@pytest.mark.cuda
def test_results_of_more_than_two_to_the_32_elements():
    model = weights("cuda", torch.bfloat16, 2**16 + 8)
    x = torch.randn(2**16, 1, device="cuda", dtype=torch.bfloat16)
    step = fleet.compile(lambda x: (model[0].sum(), x * model[0].detach() + 1), model)
    assert torch.equal(step(x)[1][-3:], x[-3:] * model[0] + 1)
    assert kernels_of(step)


def rms_norm(model, x):
    upcast = x.float() if x.dtype != torch.float64 else x
    return model[1] * (upcast * torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
        x.dtype
    )


def cross_entropy(model, x, **options):
    classes = torch.arange(x.size(0) * x.size(1), device=x.device) * 7 % x.size(2)
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.cross_entropy(upcast.flatten(0, 1), classes, ignore_index=14, **options)


# With the most kernels that forward and backward may take together.
BLOCKS = {
    "rms_norm": (rms_norm, 3),
    "layer_norm": (lambda model, x: F.layer_norm(x, x.shape[-1:], model[1], model[2]), 2),
    "rotary": (lambda model, x: x * model[1].detach() + rotated(x) * model[2].detach(), 2),
    "swiglu": (lambda model, x: F.silu(x) * (x @ model[0]), 3),
    "softmax": (lambda model, x: (x * 0.3).softmax(-1), 2),
    "cross_entropy": (cross_entropy, 1),
    "cross_entropy_by_row": (lambda model, x: cross_entropy(model, x, reduction="none"), 2),
}
ELEMENTWISE = r"aten::(add|mul|div|neg|pow|cat|silu\w*|_to_copy|\w*softmax\w*|nll\w*|mean)\b"


@pytest.mark.device
@pytest.mark.parametrize(("width", "dtype"), [(256, torch.bfloat16), (131, torch.float32)], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_become_few_kernels_that_are_as_accurate(name, width, dtype):
    block, most_kernels = BLOCKS[name]
    model = weights(DEVICE, dtype, (width, width), width, width)
    model[0].data /= width**0.5

    def loss_fn(model, x, direction):
        y = block(model, x @ model[0])
        return y if y.dim() == 0 else y.flatten() @ direction[: y.numel()].to(y.dtype)

    def gradients(model):
        return torch.cat([p.grad.flatten().cpu().double() for p in model if p.grad is not None])

    plain, precise = copy.deepcopy(model), copy.deepcopy(model).cpu().double()
    step = fleet.compile(lambda *batch: loss_fn(model, *batch), model, exact=False, fallback=False)
    batch = [torch.randn(size).to(DEVICE, dtype) for size in ((4, 131, width), 524 * width)]
    step.prepare(*map(torch.ones_like, batch))
    step(*batch)
    loss_fn(plain, *batch).backward()
    loss_fn(precise, *(t.cpu().double() for t in batch)).backward()
    ours, theirs = ((gradients(m) - gradients(precise)).norm() for m in (model, plain))
    assert ours <= 2 * theirs
    # Activations have a row for each of the 4 x 131 tokens.
    is_activation = re.compile(rf"[^=]*\[(4, 131|524), {width}\]").match
    large = "\n".join(filter(is_activation, step.program.splitlines()))
    assert not re.search(ELEMENTWISE, large)
    assert 0 < large.count("refleet::fused") <= most_kernels


@pytest.mark.device
@pytest.mark.parametrize("columns", [3, 40, 256, 1000, 4099, 32_768])
def test_rows_of_any_length_are_shared_among_threads(columns):
    model = weights(DEVICE, torch.float32, (3, columns))

    def loss_fn(x):
        y = (x * model[0]).softmax(-1)
        return (y * x).sum(), y

    step = fleet.compile(loss_fn, model, exact=False, fallback=False)
    step.prepare(torch.ones(3, columns, device=DEVICE))
    x = torch.randn(3, columns, device=DEVICE)
    loss, y = loss_fn(x)
    torch.testing.assert_close(step(x)[1], y, rtol=1e-4, atol=0)
    torch.testing.assert_close(model[0].grad, torch.autograd.grad(loss, model[0])[0])
    assert "softmax" not in re.sub("#.*", "", step.program)


@pytest.mark.device
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_loss_keeps_atens_bits(reduction, dtype):
    def loss_fn(model, x, classes):
        return F.cross_entropy((x @ model[0]).to(dtype), classes, reduction=reduction).sum()

    def batch():
        classes = torch.randint(5003, (64,)).masked_fill(torch.rand(64) < 0.2, -100)
        return torch.randn(64, 16).to(DEVICE, torch.bfloat16), classes.to(DEVICE)

    twins = Twins(lambda: weights(DEVICE, torch.bfloat16, (16, 5003)), loss_fn).train(batch, 3)
    assert "aten::nll_loss_backward" not in twins.step.program
    assert "aten::_log_softmax_backward" not in twins.step.program or IS_SIMULATED


@pytest.mark.device
def test_a_scalar_filled_from_a_tensor():
    def loss_fn(model, x):
        loss = (model[0] * x).sum()
        return loss.masked_fill(loss > 1e9, x[0]) * 2

    twins = Twins(lambda: weights(DEVICE, torch.float32, 8), loss_fn)
    twins.train(lambda: torch.randn(8, device=DEVICE))


@pytest.mark.device
def test_dropout_masks_are_kept_as_bits():
    def make_model():
        return nn.Sequential(nn.Linear(64, 64), *[nn.Dropout()] * 4).to(DEVICE)

    twins = Twins(make_model, lambda model, x: model(x).square().mean(), "min")
    twins.train(lambda: torch.randn(2048, 64, device=DEVICE), 3)
    assert twins.step.program.count("u8[16384]") >= 4
    assert any("bit" in kernel.split() for kernel in kernels_of(twins.step))


def normalized_block(dtype, layout):
    layers = nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers).to(DEVICE, memory_format=layout)
    model[0].to(dtype)
    nn.init.normal_(model[1].weight), nn.init.normal_(model[1].bias)
    return model


@pytest.mark.device
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("exact", [True, False])
def test_batch_norm_joins_the_kernel_of_its_relu(exact, layout, budget):
    def batch():
        return torch.randn(16, 8, 24, 24).to(DEVICE, torch.bfloat16, memory_format=layout)

    twins = Twins(lambda: normalized_block(torch.bfloat16, layout), squared, budget, exact=exact)
    if exact:
        twins.train(batch)
    else:
        for x in (batch(), batch()):
            twins.step(x)
            squared(twins.plain, x).backward()
        ours, plain = ([*m.buffers(), m[1].weight.grad, m[1].bias.grad] for m in twins.models)
        torch.testing.assert_close(ours, plain, rtol=0.02, atol=1e-3)
    # The CPU's kernel, which the simulated device runs, rounds otherwise than CUDA's.
    if not (exact and IS_SIMULATED):
        assert any(re.search("sub mul .* relu", kernel) for kernel in kernels_of(twins.step))
