"""LARS and LAMB as plain optimizers."""

import copy
import io
import json
import math

import pytest
import torch
from torch.testing import assert_close

import refleet as fleet
from harness import threads
from paths import FIXTURES

pytestmark = pytest.mark.usefixtures("two_threads")
PADDLE = json.loads((FIXTURES / "paddle_numbers.json").read_text())


@pytest.fixture(params=[fleet.Lars, fleet.Lamb], ids=["lars", "lamb"])
def kind(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["fused", "ops"])
def dtype(request):
    return request.param


def train(optimizer, gradients):
    """Gives every weight the same gradients. Returns the first weight."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for gradient in gradients:
        for weight in weights:
            weight.grad = torch.as_tensor(gradient, dtype=weight.dtype)
        optimizer.step()
    return weights[0]


def assert_at(weight, expected, tolerance=1e-6):
    assert_close(weight, torch.as_tensor(expected, dtype=weight.dtype), rtol=0, atol=tolerance)


def lars_equations(p, gradients, lr, momentum, lars_coeff, weight_decay, eps):
    v = 0
    for g in gradients:
        local = lr
        if weight_decay > 0 and p.norm() > 0 and g.norm() > 0:
            local = lr * lars_coeff * p.norm() / (g.norm() + weight_decay * p.norm() + eps)
        v = momentum * v + local * (g + weight_decay * p)
        p = p - v
    return p


def lamb_equations(p, gradients, lr, betas, eps, weight_decay):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        r = m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps) + weight_decay * p
        p = p - lr * (p.norm() / r.norm() if p.norm() > 0 and r.norm() > 0 else 1) * r
    return p


def assert_follows_the_equations(optimizer, gradients, tolerance):
    group = optimizer.param_groups[0]
    equations = lars_equations if isinstance(optimizer, fleet.Lars) else lamb_equations
    settings = {key: group[key] for key in optimizer.defaults}
    expected = equations(group["params"][0].double(), [g.double() for g in gradients], **settings)
    assert_close(train(optimizer, gradients).double(), expected, rtol=tolerance, atol=tolerance)


def test_lars_worked_example(dtype):
    optimizer = fleet.Lars([torch.tensor([3, 4], dtype=dtype)], lr=0.1)
    assert_at(train(optimizer, [(0.6, -0.8)]), (2.9997, 4.000398))
    weight = train(optimizer, [(0.6, -0.8)])
    assert_at(weight, (2.99913, 4.0011542))
    assert_at(optimizer.state[weight]["velocity"], (5.7000821e-4, -7.5622037e-4), 1e-9)


def test_lamb_worked_example(dtype):
    optimizer = fleet.Lamb([torch.tensor([3, 4], dtype=dtype)], lr=0.1)
    assert_at(train(optimizer, [(0.6, -0.8)]), (2.6342363, 4.3409061))
    assert_at(train(optimizer, [(0.2, 0.4)]), (2.1414472, 4.4633216))


def test_matches_paddle(kind, dtype):
    for case in PADDLE[kind.__name__.lower()]:
        group = {"params": [torch.tensor(case["start"], dtype=dtype)]}
        if case["excluded"]:
            group["weight_decay"] = 0
        optimizer, done = kind([group], **case["settings"]), 0
        for step, expected in case["after"].items():
            weight = train(optimizer, PADDLE["gradients"][done : int(step)])
            assert_at(weight, expected, 2e-5 * max(map(abs, expected)))
            done = int(step)


LAYOUTS = {
    "scalar": lambda: torch.randn(()),
    "empty": lambda: torch.randn(0, 3),
    "blocks": lambda: torch.randn(3 * 16384 + 21),
    "channels_last": lambda: torch.randn(5, 4, 3, 3).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.randn(9, 14)[:, ::2],
    "float64": lambda: torch.randn(9, 7, dtype=torch.float64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("decay", [0, 0.1])
def test_follows_the_equations(kind, layout, decay):
    weight = LAYOUTS[layout]()
    gradients = [torch.randn_like(weight) for _ in range(50)]
    # For channels_last, these steps cannot be fused.
    gradients[::7] = [gradient.contiguous() for gradient in gradients[::7]]
    optimizer = kind([weight], lr=0.02, weight_decay=decay, eps=0.01)
    assert_follows_the_equations(optimizer, gradients, 1e-12 if layout == "float64" else 1e-5)


def test_a_weight_larger_than_lambs_buffer_for_directions():
    size = 2**21 + 20_001
    optimizer = fleet.Lamb([torch.randn(size)], lr=0.1, eps=0.01)
    assert_follows_the_equations(optimizer, torch.randn(2, size), 1e-5)


def test_the_thread_count_changes_no_bit(kind):
    start, gradients = torch.randn(200_003), torch.randn(3, 200_003)
    results = []
    for count in (1, 2, 3):
        with threads(count):
            results.append(train(kind([start.clone()], lr=0.1), gradients))
    assert all(torch.equal(result, results[0]) for result in results)


def test_other_devices_are_never_read(kind):
    weight = torch.ones(4, device="meta")
    weight.grad = torch.ones_like(weight)
    kind([weight], lr=0.1).step()
    assert weight._version > 0


def test_a_zero_weight_learns(kind, dtype):
    weight = train(kind([torch.zeros(2, dtype=dtype)], lr=0.1), [(1, -1)])
    assert_at(weight, (-0.1, 0.1))


@pytest.mark.parametrize("start", [(0, 0), (3, 4)])
def test_a_zero_gradient_moves_nothing_without_decay(kind, dtype, start):
    optimizer = kind([torch.tensor(start, dtype=dtype)], lr=0.1, weight_decay=0, eps=0)
    assert_at(train(optimizer, [(0, 0)] * 2), start, 0)


def test_without_decay_lars_loses_its_ratio_and_lamb_keeps_it(dtype):
    def first_step(kind):
        optimizer = kind([torch.tensor([3, 4], dtype=dtype)], lr=0.1, weight_decay=0, eps=0)
        return train(optimizer, [(0.6, -0.8)])

    assert_at(first_step(fleet.Lars), (2.94, 4.08))
    move = 0.1 * 5 / math.sqrt(2)
    assert_at(first_step(fleet.Lamb), (3 - move, 4 + move))


def test_lars_without_momentum(dtype):
    optimizer = fleet.Lars([torch.randn(9, dtype=dtype)], lr=5, momentum=0)
    assert_follows_the_equations(optimizer, torch.randn(5, 9, dtype=dtype), 1e-6)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_norm_beyond_the_half_range(kind, half):
    optimizer = kind([torch.full((1000,), 30000, dtype=half)], lr=0.25)
    optimizer.param_groups[0]["lars_coeff"] = 1
    gradient = torch.full((1000,), 20000, dtype=half)
    assert_follows_the_equations(optimizer, [gradient], torch.finfo(half).eps)


def test_exclusion_affects_only_its_group_under_recomputation(kind, region):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    region(model, torch.randn(3, 4, requires_grad=True)).pow(3).sum().backward()
    decays = {name: 0.5 if name == "0.weight" else 0 for name, _ in model.named_parameters()}
    expected = {
        name: train(kind([p.detach().clone()], lr=0.1, weight_decay=decays[name]), [p.grad])
        for name, p in model.named_parameters()
    }
    decayed, *excluded = model.parameters()
    groups = [{"params": [decayed]}, {"params": excluded, "weight_decay": 0}]
    kind(groups, lr=0.1, weight_decay=0.5).step()
    assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)


def test_closures_schedulers_and_unused_weights():
    weight, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    optimizer = fleet.Lars([weight, unused], lr=1, momentum=0, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    def closure():
        optimizer.zero_grad()
        loss = weight.sum()
        loss.backward()
        return loss

    for expected in (2, 0, -1):
        with torch.no_grad():
            assert optimizer.step(closure) == expected
        scheduler.step()
    assert unused not in optimizer.state


def test_autograd_notices_the_update(kind, dtype):
    weight = torch.ones(2, dtype=dtype, requires_grad=True)
    loss = weight.square().sum()
    train(kind([weight], lr=0.1), [(1, 2)])
    assert_at(weight.grad, (1, 2), 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16])
def test_resumes_bit_for_bit(kind, precision):
    gradients = torch.randn(6, 40)
    unbroken = kind([torch.randn(40, dtype=precision)], lr=0.1, weight_decay=0.2)
    resumed = kind([train(unbroken, gradients[:3]).clone()], lr=7)
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file))
    copied = copy.deepcopy(resumed)
    expected = train(unbroken, gradients[3:])
    for optimizer in (resumed, copied):
        assert torch.equal(train(optimizer, gradients[3:]), expected)
        assert_close(optimizer.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "sizes", "message"),
    [
        (None, (2, 3), r"Float\[3\]"),
        (None, (2,), "groups of"),
        (torch.optim.Adagrad, (2, 2), "not saved by"),
    ],
)
def test_loads_nothing_from_another_optimizer(kind, other, sizes, message):
    saved = (other or kind)([torch.ones(size) for size in sizes], lr=7)
    for weight in saved.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    saved.step()
    optimizer = kind([torch.ones(2), torch.ones(2)], lr=0.1)
    train(optimizer, [(1, 2)])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved.state_dict())
    assert_close(optimizer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        (fleet.Lamb, {"betas": (1, 0.9)}, "beta1"),
        (fleet.Lamb, {"betas": (0.9, 1)}, "beta2"),
        (fleet.Lamb, {"eps": -1}, "eps"),
        (fleet.Lamb, {"lr": math.nan}, "lr"),
        (fleet.Lars, {"momentum": -0.1}, "momentum"),
        (fleet.Lars, {"lars_coeff": math.inf}, "lars_coeff"),
        (fleet.Lars, {"weight_decay": -1}, "weight_decay"),
    ],
)
def test_refuses_settings_out_of_range(kind, settings, name):
    with pytest.raises(ValueError, match=name):
        kind([torch.ones(2)], **{"lr": 0.1, **settings})
    optimizer = kind([{"params": [torch.ones(2)]}, {"params": [torch.ones(2)]}], lr=0.1)
    optimizer.param_groups[1].update(settings)
    with pytest.raises(ValueError, match=name):
        train(optimizer, [(1, 2)])
    assert not optimizer.state


@pytest.mark.parametrize(
    ("weight", "gradient", "message"),
    [
        (torch.ones(2), torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, dtype=torch.cfloat), torch.ones(2, dtype=torch.cfloat), "complex"),
        (torch.ones(1).expand(2), torch.ones(2), "expanded"),
    ],
)
def test_one_bad_weight_stops_the_whole_step(kind, weight, gradient, message):
    first = torch.ones(2)
    first.grad, weight.grad = torch.ones(2), gradient
    optimizer = kind([first, weight], lr=0.1)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_at(first, (1, 1), 0)
    assert not optimizer.state


def test_refuses_a_weight_that_outgrew_its_state(kind):
    first, second = torch.ones(2), torch.ones(2)
    optimizer = kind([first, second], lr=0.1)
    before = train(optimizer, [(1, 2)]).clone()
    second.data = torch.ones(5)
    with pytest.raises(ValueError, match="its gradient is"):
        optimizer.step()
    second.grad = torch.ones(5)
    with pytest.raises(ValueError, match="optimizer state is"):
        optimizer.step()
    assert torch.equal(first, before)
