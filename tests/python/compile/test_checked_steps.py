"""By default a step's Python runs once at every step, and the program does what that code would."""

import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import os
import queue
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, rows, seed_all, squared, state_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
small = functools.partial(mlp, depth=1)


@dataclasses.dataclass
class Options:
    other: float = 1.0


def hidden_settings():
    """Pairs of a function that scales a tensor, and one that sets the scale."""
    options, variable, local = Options(), contextvars.ContextVar("scale"), threading.local()
    box, large, array = queue.LifoQueue(), [1.0] * 5000, np.ones(5 << 20, "f")

    def peek():
        box.put(value := box.get())
        return value

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: -peek() * grad)

    def hooked(x):
        x.register_hook(lambda grad: grad * peek())
        return x

    alias, set_option = Reversal.apply, functools.partial(setattr, options, "other")
    return {
        "alias of a function": (lambda x: alias(x), box.put),
        "tensor hook": (hooked, box.put),
        "unpacked object": (lambda x: torch.mul(x, **vars(options)), set_option),
        "built name": (lambda x: x * getattr(options, "".join(["oth", "er"])), set_option),
        "context variable": (lambda x: x * variable.get(), variable.set),
        "thread's own": (lambda x: x * local.scale, functools.partial(setattr, local, "scale")),
        "long list": (lambda x: x * large[4500], functools.partial(large.__setitem__, 4500)),
        "large array": (lambda x: x * torch.from_numpy(array[-1:])[0], array.fill),
        "constant": (lambda x: x * torch.tensor([peek()])[0], box.put),
        "choice of op": (lambda x: x.sin() if peek() > 1 else x.cos(), box.put),
        "choice of view": (lambda x: torch.stack([x, 2 * x])[int(peek() > 1)], box.put),
        "detaching": (lambda x: x * (x.detach() if peek() > 1 else x), box.put),
        "another tensor": (lambda x: x * peek(), lambda value: box.put(torch.tensor(value))),
        "environment": (
            lambda x: x * float(os.environ["REFLEET_TEST_SCALE"]),
            lambda value: os.environ.update(REFLEET_TEST_SCALE=str(value)),
        ),
    }


@pytest.mark.parametrize("name", hidden_settings())
def test_a_setting_is_followed_however_it_is_reached(name):
    scaled, set_scale = hidden_settings()[name]
    calls = collections.defaultdict(itertools.count)

    def loss_fn(model, x):
        next(calls[model])
        return scaled(squared(model, x))

    twins = Twins(small, loss_fn)
    for scale in (1.0, 1.0, 1.0, 8.0, 8.0, 1.0, 0.5):
        set_scale(scale)
        twins.check_step(rows())
    assert next(calls[twins.model]) == 7


class Logging(nn.Module):
    """Reads values in forward and backward, and keeps tensors, as a trainer's logging does."""

    def __init__(self):
        super().__init__()
        self.body, self.calls, self.log = mlp(), 0, []
        self.hidden = torch.zeros(256, 32)

    def forward(self, x):
        self.calls += 1
        self.hidden = self.body(x + self.hidden.detach()).tanh()
        self.hidden.register_hook(lambda grad: self.log.append((grad.norm().item(), grad[0])))
        loss = self.hidden.square().mean()
        assert not loss.isnan()
        self.log.append((self.calls, loss.item(), loss.detach(), float(torch.rand(()))))
        if self.calls % 3 == 0:
            self.log.append((self.hidden.argmax().item(), self.body[1].running_mean[0].item()))
        return loss, {"logged": loss.item()}


def test_logs_hold_true_values_and_are_written_once(budget):
    twins = Twins(Logging, lambda model, x: model(x), budget)
    for number in range(10):
        twins.check_step(rows())
        assert_same(twins.model.hidden, twins.plain.hidden)
        if number == 0:
            # A first capture may have to start again, and hooks cannot be taken back.
            twins.model.log, twins.plain.log = [], []
        if number % 2:
            twins.update()
    assert_same(twins.model.log, twins.plain.log)
    assert twins.model.calls == 10


def test_a_kept_tensor_is_the_one_that_was_returned():
    model, kept = small(), []

    def loss_fn(x):
        y = model(x)
        kept.append(y.detach()[:2])
        return y.sum(), y

    step = fleet.compile(loss_fn, model)
    for _ in range(3):
        step(rows())[1].fill_(7)
    assert all(bool((each == 7).all()) for each in kept)


def test_a_logged_loss_keeps_a_tiled_budget():
    model, log, budget = nn.Linear(32, 2000), [], 1024 * 2000

    def loss_fn(x, labels):
        loss = F.cross_entropy(model(x), labels)
        log.append(loss.item())
        return loss

    step = fleet.compile(loss_fn, model, budget, exact=False, fallback=False)
    for count in [1024] * 8 + [900, 1000]:
        batch = rows(count), torch.randint(2000, (count,))
        model.zero_grad()
        assert allocator_peak(functools.partial(step, *batch)) <= budget
        expected = F.cross_entropy(model(batch[0]), batch[1])
        assert log.pop() == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(model.bias.grad, torch.autograd.grad(expected, model.bias)[0])
    assert not log


RUNS = itertools.count()


@torch.library.custom_op("refleet_checked::noisy", mutates_args=())
def noisy(x: torch.Tensor, draws: bool) -> torch.Tensor:
    next(RUNS)
    return x + torch.rand_like(x) if draws else x.clone()


noisy.register_autograd(lambda ctx, grad: (grad, None))


@pytest.mark.parametrize("draws", [False, True])
def test_a_custom_op_runs_once_a_step(draws):
    def loss_fn(model, x):
        block = lambda x: F.dropout(noisy(model(x), draws))  # noqa: E731
        return checkpoint(block, x, use_reentrant=False).square().mean()

    twins = Twins(small, loss_fn).train(rows, steps=2)
    counts = []
    for run in (lambda x: loss_fn(twins.plain, x).backward(), twins.step):
        before = next(RUNS)
        run(rows())
        counts.append(next(RUNS) - before)
    assert counts[0] == counts[1]


def test_pythons_generator_is_drawn_from_once():
    model = small()
    plain = copy.deepcopy(model)

    def loss_fn(model, x):
        return squared(model, x.flip(0) if random.random() < 0.5 else x)

    step = fleet.compile(functools.partial(loss_fn, model), model, fallback=False)
    for seed, x in enumerate([rows() for _ in range(8)]):
        seed_all(seed)
        loss_fn(plain, x).backward()
        expected = state_of(plain), random.random()
        seed_all(seed)
        step(x)
        assert_same((state_of(model), random.random()), expected)


def test_an_error_after_a_value_changes_nothing_and_keeps_the_budget():
    model, hidden_log = mlp(depth=12), queue.SimpleQueue()
    model.losses = []

    def loss_fn(x):
        loss = squared(model, x)
        model.losses.append(loss.detach())
        if x.isnan().any():
            hidden_log.put(loss.detach())
            raise FloatingPointError
        return loss

    step = fleet.compile(loss_fn, model, "40%")
    for _ in range(3):
        step(rows())
    x = rows().fill_(torch.nan)
    before = state_of(model)

    def fail():
        with pytest.raises(FloatingPointError):
            step(x)

    assert allocator_peak(fail) <= step.report().budget_bytes
    assert_same(state_of(model), before)
    assert len(model.losses) == 3
    with pytest.raises(RuntimeError, match="has no values"):
        hidden_log.get().item()


@pytest.mark.parametrize("way", ["error", "prepare"])
def test_a_hidden_cache_is_filled_by_a_step_that_does_not_run(way):
    model = small()
    table = functools.cache(lambda count: torch.arange(count * 32.0).cos().view(count, 32))

    def loss_fn(x, fails=False):
        loss = squared(model, x * table(len(x)))
        if fails:
            raise FloatingPointError
        return loss

    step = fleet.compile(loss_fn, model)
    step(rows())
    if way == "prepare":
        step.prepare(rows(300))
    else:
        with pytest.raises(FloatingPointError):
            step(rows(300), fails=True)
    assert_same(table(300), table.__wrapped__(300))


def test_another_thread_may_read_weights_and_draw():
    model, seen = mlp(depth=1, dropout=0), []

    def look():
        seen.append((model[0].weight.tolist(), torch.rand(()).item()))

    def loss_fn(x, looks):
        if looks:
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
        return squared(model, x)

    step, x = fleet.compile(loss_fn, model, fallback=False), rows()
    for looks in (False, True, True):
        step(x, looks)
    assert seen[0][0] == model[0].weight.tolist()
    assert seen[0][1] != seen[1][1]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(300, 32), nn.Embedding(200, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.mix, self.head = nn.Conv1d(32, 32, 3, padding=1), nn.Linear(32, 300)
        self.calls = itertools.count()

    def forward(self, ids):
        next(self.calls)
        hidden = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        padding = None if (ids > 0).all() else ids == 0
        hidden = self.mix(self.block(hidden, src_key_padding_mask=padding).mT).mT
        if ids.shape[1] > 100:
            hidden = hidden / ids.shape[1]
        return F.cross_entropy(self.head(hidden)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@pytest.mark.parametrize("budget", [None, "70%"])
def test_new_lengths_run_the_code_once(budget):
    twins = Twins(Decoder, lambda model, ids: model(ids), budget)
    shapes = [(4, 64), (4, 50), (3, 77), (4, 120), (1, 90), (4, 50), (4, 33)]
    for number, shape in enumerate(shapes):
        ids = torch.randint(1, 300, shape)
        ids[0, -1] *= number % 3 != 2
        twins.check_step(ids)
        assert twins.step.report().capture_peak_bytes < twins.step.report().plain_peak_bytes
        twins.update()
    assert next(twins.model.calls) == len(shapes)


def test_a_kernel_that_fails_on_zeros_at_a_new_size():
    def loss_fn(model, x):
        hidden = model(x)
        return torch.linalg.cholesky(hidden @ hidden.T + torch.eye(len(x))).trace()

    twins = Twins(small, loss_fn)
    for count in (40, 50, 60):
        twins.check_step(rows(count))


NOISE = [0.0]


@torch.library.custom_op("checked_steps::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + NOISE[0] * (torch.randn_like if NOISE[0] else torch.zeros_like)(x)


jitter.register_autograd(lambda ctx, grad: grad)


@pytest.mark.parametrize("op", [jitter, functools.partial(F.rrelu, training=True)])
@pytest.mark.parametrize("every", [None, 100])
def test_a_checkpointed_op_that_starts_to_draw(op, every):
    def loss_of(model, x, shift):
        block = lambda x: op(model(x) + shift).square()  # noqa: E731
        return checkpoint(block, F.dropout(x), use_reentrant=False).sum()

    twins = Twins(lambda: nn.Linear(32, 32), loss_of, verify_every=every)
    for number in range(6):
        NOISE[0] = float(number >= 3)
        twins.check_step(rows(), torch.tensor(0.0 if number >= 3 else 100.0))


@pytest.mark.parametrize("count", [32, 32 << 10])
def test_a_late_write_without_an_op_is_refused(count):
    model, shift, calls = small(), torch.ones(count), itertools.count()

    def loss_fn(x):
        loss = squared(model, x + shift[:32])
        if next(calls) == 2:
            shift.numpy()[:] = 5
        return loss

    step = fleet.compile(loss_fn, model, fallback=False)
    step(rows())
    step(rows())
    with pytest.raises(fleet.CaptureError, match="without an op after an op has read it"):
        step(rows())


def test_a_large_hidden_cache_is_filled_under_a_share():
    model = mlp()
    table = functools.cache(lambda: torch.arange(32.0 * 32768).view(-1, 32).sin())
    step = fleet.compile(lambda x: squared(model, x + table()[: len(x)]), model, "99%")
    step.prepare(rows())
    assert_same(table(), table.__wrapped__())


def test_assigned_tensors_are_detached():
    def loss_fn(x):
        model.carried = model(x + model.carried)
        return model.carried.square().mean()

    model = small()
    model.carried = torch.zeros(())
    step = fleet.compile(loss_fn, model, fallback=False)
    for _ in range(4):
        loss = step(rows())
        assert not model.carried.requires_grad
        assert_same(model.carried.square().mean(), loss)


def test_garbage_is_not_kept():
    def loss_of(model, x):
        def extend(layers):
            if layers:
                results.append(layers[0](results[-1]))
                extend(layers[1:])

        results = [x]
        extend(list(model))
        return results[-1].square().mean()

    model = mlp(depth=8)
    step = fleet.compile(functools.partial(loss_of, model), model, "60%", fallback=False)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            step(rows(1024))
    assert step.report().measured_peak_bytes <= 0.6 * step.report().plain_peak_bytes


def test_a_compiled_teacher_is_part_of_the_step():
    teacher = small().eval()
    predict = fleet.compile(teacher, teacher)

    def loss_of(model, x):
        with torch.no_grad():
            target = predict(x)
        return F.mse_loss(model(x), target)

    Twins(small, loss_of).train(rows)
