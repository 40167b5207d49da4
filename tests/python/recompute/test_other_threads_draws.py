"""A replay gets its first run's random numbers, although another thread draws meanwhile."""

import concurrent.futures
import contextlib
import functools
import threading

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from devices import DEVICE
from harness import mlp, rows
from regions import assert_equals_plain

DEVICES = ["cpu", pytest.param(DEVICE, marks=pytest.mark.device)]
# Each multiplies by noise, so that the gradient of its sum at x = 1 equals its result.
NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rand": lambda x: x * torch.rand(x.shape, device=x.device),
    "randn_like": lambda x: x * torch.randn_like(x),
    "randint": lambda x: x * torch.randint(9, x.shape, device=x.device).float(),
    "randperm": lambda x: x * torch.randperm(len(x), device=x.device).float(),
    "normal": lambda x: x * torch.normal(0, 1, x.shape, device=x.device),
    "poisson": lambda x: x * torch.poisson(x.detach()),
}


def in_another_thread(action):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


def under_budget(function, x):
    with fleet.memory_budget("min") as budget:
        y = function(x)
        y.sum().backward()
    assert budget.report().recomputed_ops > 0
    return y


def in_region(function, x, **options):
    y = fleet.recompute(function, x, **options)
    y.sum().backward()
    return y


WAYS = {
    "region": in_region,
    "reentrant": functools.partial(in_region, use_reentrant=True),
    "nested": lambda function, x: in_region(functools.partial(fleet.recompute, function), x),
    "budget": under_budget,
}


@contextlib.contextmanager
def another_thread_drawing(device="cpu"):
    """Gives the numbers that the thread has drawn."""
    done, drawn = threading.Event(), []

    def draw():
        while not done.wait(1e-5):
            drawn.append(torch.randint(1 << 62, (), device=device).item())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield drawn
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", DEVICES)
def test_draws_at_any_moment(way, device):
    with another_thread_drawing(device):
        for name, noise in NOISES.items():
            x = torch.ones(50_000, device=device, requires_grad=True)
            y = WAYS[way](lambda x, noise=noise: sum(noise(x) for _ in range(4)), x)
            assert torch.allclose(x.grad, y, atol=1e-5), name


def compiled_noise(noise, device):
    """Returns a function that runs a step, and says whether its gradient fits its loss."""
    weight = torch.nn.Parameter(torch.ones(20_000, device=device))
    model = torch.nn.ParameterList([weight])

    def loss():
        return sum(noise(weight).square().sum() for _ in range(12))

    # The smallest plan draws its noise again.
    with pytest.raises(fleet.BudgetError) as refusal:
        fleet.compile(loss, model, 1)()
    step = fleet.compile(loss, model, refusal.value.smallest_bytes, fallback=False)

    def is_right():
        weight.grad = None
        # The loss is quadratic in the weight.
        return torch.allclose(2 * step(), weight.grad.sum(), rtol=1e-5)

    assert is_right() and is_right()
    assert step.report().recomputed_ops > 0
    return is_right


# A device's meter also counts what the other thread allocates.
@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.parametrize("name", NOISES)
@pytest.mark.parametrize("device", DEVICES)
def test_draws_during_a_compiled_step(name, device):
    is_right = compiled_noise(NOISES[name], device)
    with another_thread_drawing(device) as drawn:
        assert all(is_right() for _ in range(10))
    assert drawn


def test_the_eager_budget_never_gives_the_other_thread_a_number_twice():
    with another_thread_drawing() as drawn:
        for noise in NOISES.values():
            x = torch.ones(50_000, requires_grad=True)
            under_budget(lambda x, noise=noise: sum(noise(x) for _ in range(4)), x)
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", DEVICES)
def test_draws_between_ops_of_the_first_run(way, device):
    def block(x):
        for _ in range(6):
            x = F.dropout(x, 0.5)
            if not fleet.is_recomputing():
                in_another_thread(lambda: torch.rand(7, device=device))
        return x

    x = torch.ones(20_000, device=device, requires_grad=True)
    assert torch.equal(WAYS[way](block, x), x.grad)


def test_a_warm_up_that_only_the_first_run_makes(region):
    def scenario(model, way):
        def block(x):
            if not fleet.is_recomputing():
                with torch.no_grad(), torch.random.fork_rng():
                    F.dropout(F.dropout(F.dropout(x)))
            return F.dropout(model(x))

        way(block, rows()).square().sum().backward()

    assert_equals_plain(mlp, scenario, region)


def test_code_in_a_replay_finds_the_generator_as_it_was(region):
    states = []

    def block(x):
        x = F.dropout(x)
        states.append(torch.get_rng_state())
        return x.sin()

    region(block, rows().requires_grad_()).sum().backward()
    assert torch.equal(*states)
