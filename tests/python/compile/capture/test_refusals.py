"""What a program cannot follow is refused, with its cause, and changes nothing."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from harness import Twins, assert_same, mlp, rows, squared, state_of
from refused_steps import REFUSED_AT_ONCE, REFUSED_IF_UNCHECKED, Wrapper

compile_strictly = functools.partial(fleet.compile, fallback=False)

LIBRARY = torch.library.Library("refleet_refusals", "DEF")
LIBRARY.define("shrink(Tensor weight) -> Tensor")
LIBRARY.impl("shrink", lambda weight: weight.data.mul_(0.9).clone(), "CPU")
LIBRARY.define("count(Tensor counter) -> Tensor")
LIBRARY.impl("count", lambda counter: counter.add_(1).clone(), "CPU")


@pytest.mark.parametrize("name", REFUSED_AT_ONCE | REFUSED_IF_UNCHECKED)
def test_refused_at_once(name):
    head, message = (REFUSED_AT_ONCE | REFUSED_IF_UNCHECKED)[name]
    every = 100 if name in REFUSED_IF_UNCHECKED else None
    model, x = mlp(), rows()
    before = state_of(model), random.getstate(), np.random.get_state()[1:3]
    with pytest.raises(fleet.CaptureError, match=message):
        compile_strictly(lambda x: head(model(x), x), model, verify_every=every)(x)
    assert_same(state_of(model), before[0])
    assert random.getstate() == before[1]
    assert np.random.get_state()[2] == before[2][1]
    # Data access is allowed again, and no hook stays.
    squared(model, x).backward()
    assert np.isfinite(model[0].weight.grad.numpy()).all()
    assert x.tolist()


def assigns_data(model, x):
    model[1].running_mean.data = x.mean(0)
    return squared(model, x)


def clears_gradients(model, x):
    model.zero_grad()
    return squared(model, x)


def freezes(model, x):
    model[0].bias.requires_grad_(False)
    return squared(model, x)


def writes_history_into_a_buffer(model, x):
    loss = squared(model, x)
    model.total += loss
    return loss


def makes_a_parameter(model, x):
    model.scale = nn.Parameter(torch.ones(()))
    return squared(model, x) * model.scale


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (assigns_data, r"assigns to \.data"),
        (clears_gradients, r"clears \.grad"),
        (lambda model, x: model.zero_grad(False) or squared(model, x), r"writes a \.grad"),
        (freezes, "changes requires_grad"),
        (writes_history_into_a_buffer, "needs a gradient into"),
        (makes_a_parameter, "`model.scale` a new parameter"),
        (
            lambda model, x: squared(model, x) * torch.ops.refleet_refusals.count(model.total),
            "does not mark as written",
        ),
    ],
)
def test_change_that_a_program_would_not_repeat(loss, message):
    model, x = mlp(), rows()
    model.register_buffer("total", torch.zeros(()))
    squared(model, x).backward()
    before = state_of(model)
    with pytest.raises(fleet.CaptureError, match=message):
        every = 100 if loss is makes_a_parameter else None
        compile_strictly(lambda x: loss(model, x), model, verify_every=every)(x)
    assert_same(state_of(model), before)
    assert all(p.requires_grad for p in model.parameters())
    assert not model.total.requires_grad


def test_clearing_gradients_is_refused_once_there_are_some():
    model = mlp()
    step = compile_strictly(lambda x: clears_gradients(model, x), model)
    for _ in range(3):
        model.zero_grad()
        step(rows())
    with pytest.raises(fleet.CaptureError, match=r"clears \.grad"):
        step(rows())


def test_saved_tensor_hooks_around_the_step():
    model = mlp()
    step = compile_strictly(lambda x: squared(model, x), model)
    with torch.autograd.graph.save_on_cpu(), pytest.raises(fleet.CaptureError, match="hooks"):
        step(rows())


def test_assigning_data_of_an_inference_tensor():
    model = mlp()
    with torch.inference_mode():
        model.register_buffer("mean", torch.zeros(32))

    def loss(x):
        model.mean.data = x.mean(0)
        return squared(model, x)

    with pytest.raises(fleet.CaptureError, match=r"assigns to \.data"):
        compile_strictly(loss, model)(rows())
    assert not model.mean.any()


def test_sparse_gradient():
    twins = Twins(lambda: nn.Embedding(50, 8, sparse=True), squared)
    twins.assert_refused(lambda: torch.randint(50, (9,)), "sparse tensor.*sparse=False")


class Plain(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make_argument", "message"),
    [
        (lambda: rows().to_sparse(), "sparse"),
        (lambda: Wrapper(rows()), "subclass Wrapper"),
        (lambda: rows().as_subclass(Plain), "subclass Plain"),
        (lambda: rows().requires_grad_() * 2, "autograd history"),
    ],
)
def test_argument(make_argument, message):
    model = mlp()
    with pytest.raises(fleet.CaptureError, match=message):
        compile_strictly(lambda x: squared(model, x), model)(make_argument())


def test_subclassed_parameter():
    model = nn.Linear(32, 32)
    model.scale = Wrapper(torch.ones(32)).requires_grad_()
    # Later releases of torch show a dispatch mode only the subclass's own ops.
    with pytest.raises(fleet.CaptureError, match=r"subclassed tensor|without an op"):
        compile_strictly(lambda x: (model(x) * model.scale).sum(), model)(rows())


def test_closure_tensor_with_a_history():
    model = mlp()
    scale = model[0].bias.sum()
    with pytest.raises(fleet.CaptureError, match="history from outside the step"):
        compile_strictly(lambda x: squared(model, x) * scale, model)(rows())


def test_write_to_an_argument_that_overlaps_another():
    model, data = mlp(), rows(257)
    step = compile_strictly(lambda x, y: F.mse_loss(model(x.mul_(2)), y), model)
    before = data.clone()
    with pytest.raises(fleet.CaptureError, match="shares memory"):
        step(data[:-1], data[1:])
    assert_same(data, before)


def test_hook_on_gradient_accumulation_until_it_is_removed():
    twins = Twins(mlp, squared).train(rows, steps=3)
    handle = twins.model[0].weight.register_post_accumulate_grad_hook(lambda p: None)
    with pytest.raises(fleet.CaptureError, match="hook on the accumulation"):
        twins.step(rows())
    handle.remove()
    twins.train(rows)


def test_ddp_and_collectives():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(mlp())
        with pytest.raises(fleet.CaptureError, match="DDP"):
            compile_strictly(lambda x: squared(wrapped, x), wrapped)(rows())

        def reduces(x):
            torch.distributed.all_reduce(x)
            return squared(model, x)

        model = mlp()
        with pytest.raises(fleet.CaptureError, match="collective"):
            compile_strictly(reduces, model)(rows())
    finally:
        torch.distributed.destroy_process_group()


def test_step_inside_a_step():
    model = mlp()
    inner = compile_strictly(lambda x: squared(model, x), model)
    with pytest.raises(fleet.CaptureError, match="inside itself"):
        compile_strictly(lambda x: inner(x) + squared(model, x), model)(rows())


def test_lazy_module():
    model = nn.LazyLinear(3)
    with pytest.raises(fleet.CaptureError, match="Run the model once"):
        compile_strictly(lambda x: squared(model, x), model)(rows())


def test_second_capture_finds_what_no_guard_can():
    model, counter = mlp(), itertools.count(1)
    step = compile_strictly(lambda x: squared(model, x) * next(counter), model, verify_every=100)
    step(rows())
    x = rows()
    before = state_of(model)
    with pytest.raises(fleet.CaptureError, match=r"two captures.*aten::mul.*, 1\).*, 2\)"):
        step(x)
    assert_same(state_of(model), before)


def test_verify_every_finds_a_later_change():
    model, scales = mlp(), iter([1, 1, 1, 2])
    step = compile_strictly(lambda x: squared(model, x) * next(scales), model, verify_every=3)
    for _ in range(7):
        step(rows())
    with pytest.raises(fleet.CaptureError, match="two captures"):
        step(rows())


def test_generator_of_the_users_reseeded_inside():
    model, generator = mlp(), torch.Generator()

    def loss(x):
        return squared(model, x + torch.randn(32, generator=generator.manual_seed(1)))

    with pytest.raises(fleet.CaptureError, match="seeded or set"):
        compile_strictly(loss, model)(rows())


def logs_the_loss(model, x):
    loss = squared(model, x)
    assert f"{loss.item():.3f}"
    return loss


def counts_its_calls(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return squared(model, x) / model.calls


@pytest.mark.parametrize(
    ("loss", "every", "message"),
    [
        (logs_the_loss, 100, r"do not settle.*test_refusals\.py:\d+.*log line, leave out verify"),
        (counts_its_calls, 100, "do not settle.*`model.calls`"),
        (lambda model, x: model(x)[x > 0].sum(), None, "do not settle.*aten::index"),
        (lambda model, x: squared(model, x) * x.sum().item(), None, "do not settle.*_local_scalar"),
    ],
)
def test_guards_that_never_settle(loss, every, message):
    Twins(mlp, loss, verify_every=every).assert_refused(rows, message, steps=8)


def test_ops_that_never_settle():
    model, counter = mlp(), itertools.count(1)
    step = compile_strictly(lambda x: squared(model, x) * next(counter), model)
    for _ in range(6):
        step(rows())
    with pytest.raises(fleet.CaptureError, match=r"ops do not settle.*aten::mul.*, 6\).*, 7\)"):
        step(rows())


def test_an_array_that_is_refilled_between_two_ops():
    model, array = mlp(), np.zeros(32, "f")
    staged = torch.from_numpy(array)

    def loss(x):
        for array[:] in (1, 2):
            x = x + staged
        return squared(model, x)

    with pytest.raises(fleet.CaptureError, match="without an op after an op has read it"):
        compile_strictly(loss, model)(rows())


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda model, x: model(x), ValueError, r"must be a scalar.*f32\[256, 32\]"),
        (lambda model, x: squared(model, x).detach(), ValueError, "does not require a gradient"),
        (lambda model, x: {"loss": squared(model, x)}, TypeError, "of type dict"),
        (lambda model, x: model(x) is None or None, TypeError, "of type NoneType"),
        (lambda model, x: model(x)[1000].sum(), IndexError, "out of bounds"),
    ],
)
def test_bad_loss_function(loss, error, message):
    model, x = mlp(), rows()
    before = state_of(model)
    with pytest.raises(error, match=message):
        compile_strictly(lambda x: loss(model, x), model)(x)
    assert_same(state_of(model), before)


def test_error_in_a_running_program_applies_nothing():
    twins = Twins(mlp, lambda model, x, labels: F.cross_entropy(model(x), labels), "min")
    twins.train(lambda: (rows(), torch.randint(32, (256,))))
    x = rows()
    before = state_of(twins.model)
    with pytest.raises(IndexError, match="out of bounds"):
        twins.step(x, torch.full((256,), 99))
    assert_same(state_of(twins.model), before)
    twins.train(lambda: (rows(), torch.randint(32, (256,))))


def test_an_undeclared_write_to_a_weight_is_undone():
    model = mlp()
    before = state_of(model)
    step = compile_strictly(lambda: torch.ops.refleet_refusals.shrink(model[0].weight).sum(), model)
    with pytest.raises(fleet.CaptureError, match="does not mark as written"):
        step()
    assert_same(state_of(model), before)
