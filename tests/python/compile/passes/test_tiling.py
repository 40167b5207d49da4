"""exact=False: tiled steps keep the random draws, and round no worse than twice the plain step."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from architectures import ARCHITECTURES, loss, without_repeated_blocks
from harness import (
    assert_same,
    convolutions,
    in_float64,
    random_state,
    set_random_state,
    smallest_budget,
    squared,
    state_of,
)

KIB = 1 << 10
# The smallest budgets of tiny models are below what a capture runs whole.
captures_may_overrun = pytest.mark.filterwarnings("ignore:capturing the step took")


def gradients_of(model):
    return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}


def check_error(model, loss_fn, step, *batch):
    """Against a float64 run with the same masks."""
    start, outcomes = random_state(), []
    for twin, arguments in [
        (copy.deepcopy(model).double(), map(in_float64, batch)),
        (copy.deepcopy(model), batch),
    ]:
        set_random_state(start)
        result = loss_fn(twin, *arguments)
        result.backward()
        outcomes.append((result.item(), gradients_of(twin)))
    end = random_state()
    set_random_state(start)
    ours = step(*batch).item(), gradients_of(model)
    assert_same(random_state(), end)
    model.zero_grad()
    (true_loss, truth), plain = outcomes
    assert ours[1].keys() == truth.keys()
    errors = [
        torch.stack([(found[name] - truth[name]).norm() for name in truth])
        for found in (ours[1], plain[1])
    ]
    assert errors[0].norm() <= 2 * errors[1].norm()
    # By itself, a small tensor's or the loss's error is luck.
    slack = 4 * torch.finfo(next(model.parameters()).dtype).eps
    norms = torch.stack([gradient.norm() for gradient in truth.values()])
    assert (errors[0] <= 4 * errors[1] + 1e-3 * errors[1].norm() + slack * norms).all()
    assert abs(ours[0] - true_loss) <= 2 * abs(plain[0] - true_loss) + slack * abs(true_loss)


def train(model, loss_fn, make_batch, budget, steps=3):
    step = fleet.compile(lambda *batch: loss_fn(model, *batch), model, budget, exact=False)
    for _ in range(steps):
        batch = make_batch()
        check_error(model, loss_fn, step, *(batch if isinstance(batch, tuple) else (batch,)))
        assert step.report().measured_peak_bytes <= step.report().peak_bytes
    return step


# Planning the larger two takes long.
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"swin", "convnext"}))
@captures_may_overrun
def test_architectures(name):
    make_model, make_batch = ARCHITECTURES[name]
    # These two cover what passes from block to block: T5 shares its position bias.
    model = make_model() if name in ("llama-eager", "t5") else without_repeated_blocks(make_model())
    budget = smallest_budget(lambda batch: loss(model, batch), model, make_batch())
    program = train(model, loss, make_batch, budget, 2).program
    # In the others, what is left whole sets the floor, so the untiled variant may win.
    assert "tile=" in program or name not in ("gpt2", "llama-eager", "bert")


def head(classes=1000):
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, classes))


def labelled(count):
    return torch.randn(count, 16), torch.randint(1000, (count,)).index_fill(0, torch.arange(9), 7)


LOSSES = {
    "mean": lambda y, t: F.cross_entropy(y, t, ignore_index=7),
    "sum": lambda y, t: F.cross_entropy(y, t, reduction="sum"),
    "rows": lambda y, t: (F.cross_entropy(y, t, reduction="none") * (t % 3)).mean(),
    "weights": lambda y, t: F.cross_entropy(y, t, torch.arange(1000).to(y), ignore_index=7),
    "smoothing": lambda y, t: F.cross_entropy(y, t, label_smoothing=0.1),
    "capped": lambda y, t: F.cross_entropy((y / 3).tanh() * 3, t) + y.logsumexp(-1).square().mean(),
    "squares": lambda y, t: F.dropout(y, 0.2).square().mean(),
}


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", LOSSES)
def test_logits_never_exist_whole_not_even_while_compiling(name):
    count = 1021
    logit_bytes = count * 1000 * 4
    # Dropout draws its noise whole.
    budget = int(logit_bytes * (2.2 if name == "squares" else 0.5))
    model = head()
    step = train(model, lambda m, x, t: LOSSES[name](m(x), t), lambda: labelled(count), budget)
    batch = labelled(count)
    step.reset()
    assert allocator_peak(lambda: [step(*batch) for _ in range(3)]) <= budget + 80 * KIB
    assert step.report().capture_peak_bytes <= budget


def test_a_batch_with_no_label_gives_nan_as_in_torch():
    model = head()
    step = fleet.compile(lambda x, t: F.cross_entropy(model(x), t), model, "25%", exact=False)
    assert step(torch.randn(512, 16), torch.full((512,), -100)).isnan()
    assert not any(p.grad.any() for p in model.parameters())
    with pytest.raises(IndexError, match="out of bounds"):
        step(torch.randn(512, 16), torch.full((512,), 1000))


@pytest.mark.usefixtures("two_threads")
def test_one_long_sequence_with_its_attention_scores():
    config = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(**config, num_hidden_layers=2, vocab_size=1024, attn_implementation="eager")
    )

    def tokens():
        ids = torch.randint(1024, (1, 509))
        return {"input_ids": ids, "labels": ids}

    # Any untiled plan holds two tensors of scores.
    assert "tile=" in train(model, loss, tokens, int(1.6 * 2 * 509**2 * 4)).program


def test_a_step_that_looks_at_its_values_or_returns_its_logits_is_captured_in_full():
    def loss_fn(model, x, t):
        y = model(x)
        return F.cross_entropy(y if y.abs().sum() > 1 else y * 0, t)

    model = head()
    assert "tile=" in train(model, loss_fn, lambda: labelled(512), "50%").program
    step = fleet.compile(lambda x: ((y := model(x)).square().mean(), y), model, "min", exact=False)
    x = torch.randn(2048, 16)
    torch.testing.assert_close(step(x)[1], model(x))


def test_tensors_that_the_step_keeps_count_and_can_be_read():
    model, leaked = head(), set()
    model[2].register_forward_hook(lambda module, _, y, add=leaked.add: add(y.detach()))
    x, t = labelled(1024)
    with pytest.raises(fleet.BudgetError, match="or keeps it"):
        fleet.compile(lambda: F.cross_entropy(model(x), t), model, "2MiB", exact=False)()
    leaked.clear()
    fleet.compile(lambda: F.cross_entropy(model(x), t), model, "6MiB", exact=False)()
    (logits,) = leaked
    torch.testing.assert_close(logits, model(x))


ROW_OPS = [
    lambda a, b, w: a * b.tanh(),
    lambda a, b, w: a @ w / 10,
    lambda a, b, w: F.linear(a, w / 10, w[0]),
    lambda a, b, w: (a @ b.transpose(1, 2) / 10).softmax(-1) @ b,
    lambda a, b, w: F.layer_norm(a, [96], w[1], w[2]),
    lambda a, b, w: F.dropout(F.gelu(a), 0.2),
    lambda a, b, w: (a + 1).mul_(b.detach().sign()).relu_(),
    lambda a, b, w: a - a.mean(1, keepdim=True) + b.sum(0) / 3,
    lambda a, b, w: a - b.amax(-1, keepdim=True),
    lambda a, b, w: torch.cat([a[..., 48:], b[..., :48]], -1),
    lambda a, b, w: torch.cat([a[:, 1:] * 2, b[:, :1]], 1),
    lambda a, b, w: a.transpose(0, 1).contiguous().sin().transpose(0, 1),
    lambda a, b, w: a.reshape(5, -1, 96).log_softmax(1).view(a.shape) / 4,
    lambda a, b, w: a.flip(1).masked_fill(b.detach().round(decimals=-3) > 1, 0),
]


@pytest.mark.parametrize("seed", range(4, 14))
@captures_may_overrun
def test_random_programs_in_float64_and_the_smallest_budget_is_one_that_works(seed):
    choose = random.Random(seed)
    shape = (*choose.choice([(1, 115), (3, 35), (10, 13)]), 96)
    steps = [(choose.choice(ROW_OPS), choose.randrange(known)) for known in range(1, 7)]
    weight = nn.Parameter(torch.randn(96, 96, dtype=torch.float64))

    def loss_fn(x):
        values = [x @ weight / 10]
        for op, other in steps:
            values.append(op(values[-1], values[other], weight))
        return values[-1].square().mean()

    model = nn.ParameterList([weight])
    budget = smallest_budget(loss_fn, model, torch.randn(shape, dtype=torch.float64))
    step = fleet.compile(loss_fn, model, budget, exact=False)
    for _ in range(2):
        x, start = torch.randn(shape, dtype=torch.float64), random_state()
        expected = loss_fn(x)
        (gradient,) = torch.autograd.grad(expected, weight)
        set_random_state(start)
        torch.testing.assert_close(
            (step(x), weight.grad), (expected, gradient), rtol=1e-9, atol=1e-11
        )
        weight.grad = None
    assert step.report().measured_peak_bytes <= budget


@torch.library.custom_op("tiling::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_autograd(lambda _, gradient: twice(gradient))

AWKWARD = {
    "norm of a transpose": (
        lambda m, y: m[1](y.view(64, 8, -1).transpose(0, 1)).sin().sum(),
        1.2e6,
    ),
    "custom op": (lambda m, y: twice(y).sin().sum(), 2e6),
    "byte targets": (lambda m, y: F.cross_entropy(y, (torch.arange(512) % 4 + 155).byte()), 8e5),
    "overlapping view": (lambda m, y: (y[:16].unfold(1, 200, 1) * 2).tanh().sum(), 3e6),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_operands(name):
    after, budget = AWKWARD[name]
    model = nn.ModuleList([nn.Linear(8, 256), nn.LayerNorm(256)])
    train(model, lambda m, x: after(m, m[0](x)), lambda: torch.randn(512, 8), budget)


@pytest.mark.usefixtures("two_threads")
def test_split_batch_norm_keeps_its_statistics():
    model = convolutions(torch.contiguous_format)
    plain = copy.deepcopy(model)
    step = fleet.compile(lambda x: squared(model, x), model, "min", exact=False)
    for x in torch.randn(3, 4, 4, 32, 32):
        step(x), squared(plain, x).backward()
    assert "aten::native_batch_norm(" not in step.program
    torch.testing.assert_close(state_of(model), state_of(plain))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("length", [256, 301])
def test_causal_attention_in_blocks(length):
    def loss_fn(model, x):
        q, k, v = model(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.7, enable_gqa=True)
        return y.sin().mean()

    step = train(nn.Linear(8, 64), loss_fn, lambda: torch.randn(2, length, 8), None)
    assert step.program.count("attention_for_cpu_backward(") == -(-length // 128)


@pytest.mark.parametrize("position", [100, 130, 299])
@pytest.mark.parametrize("key", [torch.nan, torch.inf, 3e38])
def test_causal_attention_in_blocks_hides_what_comes_later(key, position):
    def loss_fn(x, keys):
        y = F.scaled_dot_product_attention(model(x), keys, x, is_causal=True)[:, :, :position]
        return y.square().mean(), y

    model, (x, keys) = nn.Linear(8, 8), torch.randn(2, 1, 2, 300, 8)
    keys[:, 1, position] = key
    step = fleet.compile(loss_fn, model, exact=False)
    torch.testing.assert_close(step(x, keys), loss_fn(x, keys))
    assert "refleet::causal_attention(" in step.program


WRONG_SHAPES = {
    "cat": lambda h: torch.cat([h.sum(), h[0]]),
    "sum": lambda h: h.sum(-3),
    "softmax": lambda h: h.softmax(-3),
    "vector": lambda h: torch.mm(h[0], h.T),
    "bias": lambda h: torch.addmm(h[None], h, h[:64]),
    "rows of bias": lambda h: torch.addmm(h[:7], h, h[:64]),
    "inner size": lambda h: h @ h[:96],
    "broadcast": lambda h: h + h[:7],
    "layer_norm": lambda h: torch.native_layer_norm(h, (1, 1, 64), None, None, 1e-5),
    "targets": lambda h: F.nll_loss(h, torch.zeros(5000, dtype=torch.long), reduction="none"),
}


@pytest.mark.parametrize("name", WRONG_SHAPES)
def test_wrong_shapes_raise_what_torch_does(name):
    model, x = nn.Linear(64, 64), torch.randn(4096, 64)

    def loss_fn(x):
        with torch.no_grad():
            WRONG_SHAPES[name](x)
        return model(x).sum()

    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        loss_fn(x)
    with pytest.raises(expected.type) as found:
        fleet.compile(loss_fn, model, "1MiB", exact=False)(x)
    assert str(found.value) == str(expected.value)
