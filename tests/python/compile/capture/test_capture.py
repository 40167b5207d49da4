"""Constructs that a capture must follow, each against plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import refleet as fleet
from harness import Twins, assert_same, mlp, rows, squared, state_of


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class ReturnsWhatItSaved(torch.autograd.Function):
    """Its gradient is the saved tensor itself, which autograd must not add into."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(slope)
        return (x * slope).sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0], None


@torch.library.custom_op("refleet_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 2)


double.register_autograd(lambda ctx, grad: double(grad))


def in_place_on_views(h):
    h = h.clone()
    h[:, :8].mul_(2)
    h.t()[3].zero_()
    h[5:9] = h[:4] * 3
    return h.view(-1, 4).relu_().sum()


def old_version_needed_later(h):
    h = h * 2
    early = h.sum(0)
    h.add_(1).tanh_()
    return (h * early).sum()


def write_through_data(h):
    # Autograd does not see this write, so backward reads the changed values.
    y = h.exp()
    y.data.mul_(0.5)
    return y.sum()


def accumulating_constant(h):
    total = torch.tensor(0.0)
    total += h.square().mean()
    return total


def out_argument(h):
    scale = torch.empty(0)
    torch.mean(h.detach(), 0, out=scale)
    return (h * scale).sum()


def shared_saved_gradient(h):
    slope = h.detach().cos()
    return (h * slope).sin().sum() + h.square().sum() + ReturnsWhatItSaved.apply(h, slope)


def gradient_penalty(h):
    (slope,) = torch.autograd.grad(h.tanh().abs().sum(), h, create_graph=True)
    return slope.square().sum()


def hooked(h):
    h.register_hook(lambda grad: grad.clamp(-0.001, 0.001))
    return h.square().mean()


def partly_without_gradients(h):
    with torch.no_grad():
        target = h.roll(1, 0).softmax(1)
    with torch.inference_mode():
        scale = F.dropout(h.reshape(-1)).to(torch.float64).abs().mean()
    return F.kl_div(h.log_softmax(1), target, reduction="sum") * scale.clone()


def profiled(h):
    with torch.profiler.record_function("region"):
        return h.square().mean()


def rewound_generator(h):
    state = torch.get_rng_state()
    first = torch.rand_like(h)
    torch.set_rng_state(state)
    return (h * first * torch.rand_like(h) + torch.randn_like(h)).square().sum()


def unused_draw(h):
    torch.rand(7)
    with torch.random.fork_rng():
        h = F.dropout(h)
    return F.dropout(h).sum()


HEADS = {
    "custom function": lambda h: Cube.apply(h).mean(),
    "custom op": lambda h: double(h.sin()).square().mean(),
    "several outputs": lambda h: h.sort(1)[0][:, -3:].sum() + torch.var_mean(h, 0)[0].sum(),
    "lists": lambda h: torch.cat(h.chunk(4, 1)[::-1]).cumsum(0).mean() + h[[1, 5], 2:].sum(),
    "complex": lambda h: (torch.fft.rfft(h).conj() @ torch.fft.rfft(h).mT).imag.abs().mean(),
    "linear algebra": lambda h: torch.linalg.cholesky(h.T @ h + torch.eye(32)).trace(),
    "backward that looks at values": lambda h: (1 + 0.1 * h).prod(1).sum(),
    "backward that finds zeros": lambda h: h.prod(1).sum() + h[:, :2].cumprod(1).sum(),
    "empty tensors": lambda h: torch.cat([h[:0], h]).sum() + h[:, :0].sum(),
    "uninitialised": lambda h: torch.addmm(h.new_empty(256, 256), h, h.T, beta=0).square().mean(),
    "numpy constant": lambda h: (h * torch.from_numpy(np.arange(32, dtype="f"))).sum(),
    "random ops": lambda h: (F.rrelu(h - 1, training=True)[torch.randperm(256)] * h).sum(),
    "draw with no generator argument": lambda h: torch.native_dropout(h, 0.3, True)[0].exp().sum(),
    "functional grad": lambda h: (torch.func.grad(lambda v: v.sin().sum())(h) * h).sum(),
    "vmap": lambda h: torch.vmap(torch.dot)(h, h.cos()).sum(),
    **{
        head.__name__: head
        for head in (
            in_place_on_views,
            old_version_needed_later,
            write_through_data,
            accumulating_constant,
            out_argument,
            shared_saved_gradient,
            gradient_penalty,
            hooked,
            partly_without_gradients,
            profiled,
            rewound_generator,
            unused_draw,
        )
    },
}


@pytest.mark.parametrize("name", HEADS)
def test_construct(name, budget):
    head = HEADS[name]
    twins = Twins(lambda: mlp(depth=2), lambda model, x: head(model(x)), budget)
    for _ in range(4):
        twins.check_step(rows())
        for model in twins.models:
            model.zero_grad()
            model[0].weight.data.mul_(0.9).add_(0.01)


def tied():
    model = mlp()
    model[8].weight = model[0].weight
    return model


def partly_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    model[5].bias.requires_grad_(False)
    return model


def with_unused_parameter():
    model = mlp()
    model.unused = nn.Parameter(torch.ones(3))
    return model


def transposed_weight():
    model = mlp()
    model[4].weight = nn.Parameter(model[4].weight.detach().t())
    return model


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(32, 32)), mlp())


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (2, 4, 4)),
        nn.Conv2d(2, 8, 3, padding=1),
        nn.InstanceNorm2d(8, track_running_stats=True),
        nn.Dropout2d(0.2),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
    ).to(memory_format=torch.channels_last)


MODELS = [
    mlp,
    tied,
    partly_frozen,
    with_unused_parameter,
    transposed_weight,
    old_weight_norm,
    convolutions,
    pytest.param(lambda: nn.utils.spectral_norm(nn.Linear(32, 32)), id="old_spectral_norm"),
    pytest.param(
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), id="spectral_norm"
    ),
    pytest.param(lambda: nn.TransformerEncoderLayer(32, 4, 64), id="transformer"),
    pytest.param(lambda: nn.Sequential(nn.Linear(32, 32), nn.AlphaDropout()), id="alpha_dropout"),
]


@pytest.mark.parametrize("make_model", MODELS)
def test_model(make_model, budget):
    twins = Twins(make_model, squared, budget).train(rows)
    twins.check_step(rows())
    for ours, plain in zip(*(model.parameters() for model in twins.models), strict=True):
        assert ours.grad is None or ours.grad.stride() == plain.grad.stride()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent(kind, budget):
    twins = Twins(
        lambda: kind(32, 32, 2, dropout=0.2), lambda m, x: m(x)[0].square().mean(), budget
    )
    twins.train(lambda: torch.randn(6, 40, 32))


def test_weight_norm_on_an_lstm():
    def make_model():
        return nn.utils.parametrizations.weight_norm(nn.LSTM(32, 32), "weight_hh_l0")

    Twins(make_model, lambda m, x: m(x)[0].square().mean()).train(rows, steps=8)


def test_weights_that_forward_renormalises(budget):
    twins = Twins(lambda: nn.Embedding(50, 32, max_norm=1), squared, budget)
    twins.train(lambda: torch.randint(50, (64,)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpoint_with_dropout_and_a_shared_layer(reentrant, budget):
    def loss(model, x):
        for _ in range(3):
            x = checkpoint(model, x, use_reentrant=reentrant)
        return x.square().mean()

    twins = Twins(lambda: mlp(depth=1), loss, budget)
    # With no zero_grad between, each of the three gradients is added on its own.
    for _ in range(4):
        twins.check_step(rows().requires_grad_())


def test_gradients_accumulate_across_steps(budget):
    twins = Twins(tied, squared, budget)
    for number in range(7):
        twins.check_step(rows())
        if number == 3:
            twins.update()
        if number == 5:
            for model in twins.models:
                model[0].weight.grad = None


def test_gradients_are_not_shared_between_parameters(budget):
    def make_model():
        return nn.ParameterList([torch.randn(256, 32), torch.randn(256, 32)])

    twins = Twins(make_model, lambda model, x: ((model[0] + model[1]) * x).sum(), budget)
    for _ in range(4):
        twins.check_step(rows())


@pytest.mark.parametrize("where", ["inside", "around"])
def test_autocast(where, budget):
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=where == "inside" or around):
            hidden = model(model(x))
            # Autocast leaves this op alone, but reaches the ops inside its kernel.
            return F.bilinear(hidden.float(), x, x[:32].expand(2, 32, 32)).square().mean()

    around = where == "around"
    twins = Twins(mlp, loss, budget)
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16, enabled=around):
            twins.check_step(rows())
        twins.update()


def test_cast_cache_from_before_the_step_stays_out_of_the_program():
    twins = Twins(lambda: nn.Linear(32, 32), squared)
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            for model in twins.models:
                model(rows())
            twins.check_step(rows())
        twins.update()


def test_generator_of_the_users(budget):
    def make_model():
        model = mlp()
        model.generator = torch.Generator().manual_seed(3)
        return model

    def loss(model, x):
        return squared(model, x + torch.randn(x.shape, generator=model.generator))

    twins = Twins(make_model, loss, budget).train(rows)
    assert_same(*(model.generator.get_state() for model in twins.models))


def test_leaf_inputs_get_gradients(budget):
    model = mlp(dropout=0).eval()
    step = fleet.compile(lambda x: squared(model, x), model, budget)
    for _ in range(4):
        x = rows().requires_grad_()
        step(x)
        assert_same(x.grad, torch.autograd.grad(squared(model, x), x)[0])


def test_writes_to_an_argument_reach_the_caller(budget):
    model = mlp()
    step = fleet.compile(lambda x: squared(model, x.mul_(2)), model, budget)
    data = rows(1024)
    expected = data.clone()
    for start in range(0, 768, 256):
        step(data[start : start + 256])
        expected[start : start + 256] *= 2
        assert_same(data, expected)


def test_prepare_changes_nothing(budget):
    model = mlp()
    squared(model, rows()).backward()
    x = rows()
    before, versions = state_of(model), [buffer._version for buffer in model.buffers()]
    step = fleet.compile(lambda x: squared(model, x.neg_()), model, budget)
    original = x.clone()
    step.prepare(x)
    assert_same(state_of(model), before)
    assert_same(x, original)
    assert [buffer._version for buffer in model.buffers()] == versions
    assert step.report().peak_bytes > 0


def test_capture_does_not_need_the_plain_peak():
    model = mlp(depth=24)
    step = fleet.compile(lambda x: squared(model, x), model)
    step.prepare(rows(2048))
    assert step.report().capture_peak_bytes < 0.1 * step.report().plain_peak_bytes


def test_overwriting_a_saved_tensor_raises_as_in_plain():
    model = mlp()

    def loss(x):
        hidden = model(x).exp()
        return hidden.add_(1).sum()

    x = rows()
    before = state_of(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fleet.compile(loss, model)(x)
    assert_same(state_of(model), before)


def test_a_constant_that_host_code_rewrites():
    def loss_fn(model, x):
        array = np.zeros(32, "f")
        scale, hidden = torch.from_numpy(array), model(x)
        for value in (1, 2):
            array[:] = value
            hidden = hidden + scale
        return hidden.square().sum()

    Twins(mlp, loss_fn, "min").train(rows)
