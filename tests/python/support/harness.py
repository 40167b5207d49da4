"""Runs a compiled step beside plain PyTorch and compares all that a step changes."""

import contextlib
import copy
import random
import re

import numpy as np
import pytest
import torch

import refleet as fleet
from devices import accelerator


def assert_same(actual, expected, what="result"):
    """Bit for bit, through any nesting."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), what
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
        as_bytes = [t.detach().flatten().contiguous().view(torch.uint8) for t in (actual, expected)]
        assert torch.equal(*as_bytes), what
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), what
        for key in expected:
            assert_same(actual[key], expected[key], f"{what}.{key}")
    elif isinstance(expected, tuple | list):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), what
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{what}[{index}]")
    else:
        assert actual == expected, what


@contextlib.contextmanager
def threads(count):
    """Runs torch's CPU kernels on `count` threads. Another count may round differently."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def seed_all(seed):
    for seed_one in (torch.manual_seed, np.random.seed, random.seed):
        seed_one(seed)


def random_state():
    """Of the CPU's generator, and of the device's once that is in use."""
    on_device = [accelerator.get_rng_state()] if accelerator.is_initialized() else []
    return [torch.get_rng_state(), *on_device]


def set_random_state(states):
    for setter, state in zip(
        (torch.set_rng_state, accelerator.set_rng_state), states, strict=False
    ):
        setter(state)


def state_of(model):
    """A copy of the weights, gradients, buffers and generators."""
    return copy.deepcopy(
        {
            "weights": {name: p.detach() for name, p in model.named_parameters()},
            "gradients": {name: p.grad for name, p in model.named_parameters()},
            "buffers": {name: b.detach() for name, b in model.named_buffers()},
            "generators": random_state(),
        }
    )


class Twins:
    """Two equal models, from `make_model()`. `loss_fn` takes the model and then the batch."""

    def __init__(self, make_model, loss_fn, budget=None, **options):
        self.models = []
        for _ in range(2):
            torch.manual_seed(0)
            self.models.append(make_model())
        self.model, self.plain = self.models
        self.loss_fn = loss_fn
        options.setdefault("fallback", False)
        self.step = fleet.compile(self.bound(self.model), self.model, budget, **options)

    def bound(self, model):
        loss_fn = self.loss_fn
        return lambda *args, **kwargs: loss_fn(model, *args, **kwargs)

    def check_step(self, *args, **kwargs):
        start = random_state()
        expected = self.loss_fn(self.plain, *copy.deepcopy(args), **kwargs)
        (expected[0] if isinstance(expected, tuple) else expected).backward()
        expected_state = state_of(self.plain)
        set_random_state(start)
        result = self.step(*args, **kwargs)
        assert_same(result, expected)
        assert_same(state_of(self.model), expected_state, "state")
        report = self.step.report()
        assert report.measured_peak_bytes <= report.peak_bytes
        return result

    def update(self):
        for model in self.models:
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()

    def train(self, make_batch, steps=4):
        """The third step is the first that runs with no capture."""
        for _ in range(steps):
            batch = make_batch()
            self.check_step(*(batch if isinstance(batch, tuple) else (batch,)))
            self.update()
        return self

    def assert_refused(self, make_batch, match, steps=1):
        """Steps equal plain until one raises CaptureError and changes nothing."""
        for _ in range(steps):
            batch = make_batch()
            before = state_of(self.model)
            try:
                self.check_step(*(batch if isinstance(batch, tuple) else (batch,)))
            except fleet.CaptureError as error:
                assert re.search(match, str(error)), str(error)
                assert_same(state_of(self.model), before, "state")
                return
            self.update()
        pytest.fail(f"not refused within {steps} steps")


def mlp(width=32, depth=3, dropout=0.2):
    layers = []
    for _ in range(depth):
        layers += [
            torch.nn.Linear(width, width),
            torch.nn.BatchNorm1d(width),
            torch.nn.ReLU(inplace=True),
            torch.nn.Dropout(dropout),
        ]
    return torch.nn.Sequential(*layers)


def squared(model, x):
    return model(x).square().mean()


def rows(count=256, width=32):
    """Large enough that a capture frees the activations, and that masks are packed."""
    return torch.randn(count, width)


def in_float64(batch):
    if isinstance(batch, dict):
        return {key: in_float64(value) for key, value in batch.items()}
    return batch.double() if batch.is_floating_point() else batch


def smallest_budget(loss_fn, model, batch):
    with pytest.raises(fleet.BudgetError) as caught:
        fleet.compile(loss_fn, model, 1, exact=False)(batch)
    return caught.value.smallest_bytes


def convolutions(memory_format, **options):
    layers = [torch.nn.Conv2d(4, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1)]
    for _ in range(3):
        layers += [
            torch.nn.Conv2d(16, 16, 3, padding=1, **options),
            torch.nn.BatchNorm2d(16),
            torch.nn.ReLU(),
        ]
    return torch.nn.Sequential(*layers).to(memory_format=memory_format)
