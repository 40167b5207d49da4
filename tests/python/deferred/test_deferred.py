"""With exact=False logits are computed in tiles, in any step."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import refleet as fleet
from deferred_steps import (
    BUDGET,
    CLASSES,
    LENGTH,
    LOGITS_BYTES,
    WIDTH,
    Language,
    compare,
    cross_entropy,
    gradients,
    simple,
    tokens,
)
from devices import DEVICE, device_peak


def products_with_the_head(action):
    """How many times the action multiplies all rows with the head, or with its gradient."""
    with torch.profiler.profile(record_shapes=True) as profile:
        action()
    work = 0
    for event in profile.events():
        # A product that has run has called its kernel's helpers, and a deferred one has not.
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_") and any(
            child.name == "aten::resolve_conj" for child in event.cpu_children
        ):
            (rows, inner), (_, columns) = [s for s in event.input_shapes if len(s) == 2][-2:]
            work += rows * inner * columns
    return round(work / (4 * LENGTH * WIDTH * CLASSES))


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"bias": False, "tied": True}, {"dropout": 0.3}], ids=str
)
def test_a_loss_fits_in_a_third_of_its_logits(options):
    budget, peak = compare(simple, Language(**options))
    assert peak <= BUDGET
    assert "is computed in tiles" in str(budget.report())
    assert budget.report().plain_peak_bytes > 2 * LOGITS_BYTES


def test_the_same_budget_fails_when_exact_and_names_the_way_out():
    with pytest.raises(fleet.BudgetError, match="exact=False"), fleet.memory_budget(BUDGET):
        simple(Language(), tokens())


def test_a_frozen_head_is_tiled():
    model = Language()
    model.head.requires_grad_(False)
    assert compare(simple, model)[1] <= BUDGET


@pytest.mark.parametrize("budget", ["20%", "min"])
def test_relative_budgets_tile(budget):
    assert compare(simple, budget=budget)[1] <= LOGITS_BYTES * 3 // 5


def test_an_ample_budget_defers_nothing():
    budget, _ = compare(simple, budget="1GiB", rtol=0, atol=0)
    assert "tiles" not in str(budget.report())


def test_half_precision_is_as_close_to_float64_as_the_plain_step():
    x, plain = tokens(), Language().bfloat16()
    model, exact = copy.deepcopy(plain), copy.deepcopy(plain).double()
    simple(plain, x)
    F.cross_entropy(exact(x).view(-1, CLASSES), x.view(-1)).backward()
    with fleet.memory_budget(BUDGET, exact=False):
        simple(model, x)
    for name, truth in gradients(exact).items():
        ours, theirs = ((gradients(each)[name] - truth).norm() for each in (model, plain))
        assert ours <= 2 * theirs, name


def test_autocast():
    def step(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model(x), x)
        loss.backward()
        return loss

    assert compare(step, rtol=0.02, atol=1e-3)[1] <= BUDGET


def scaled(model, x):
    loss = cross_entropy(model(x), x).mean() / 4
    (loss * 128).backward()
    return loss.detach()


def masked(model, x):
    mask = x.view(-1) % 3 > 0
    rows = F.cross_entropy(model(x).view(-1, CLASSES), x.view(-1), reduction="none")
    loss = (rows * mask).sum() / mask.sum()
    loss.backward()
    return loss


def with_metrics(model, x):
    logits = model(x)
    loss = cross_entropy(logits, x)
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == x).float().mean()
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    loss.backward()
    return loss, accuracy, entropy


def logged_before_backward(model, x):
    loss = cross_entropy(model(x), x)
    seen = loss.item(), loss.tolist(), float(loss.detach().numpy())
    loss.backward()
    return torch.tensor(seen)


def squared_error(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss


def divided_in_place(model, x):
    logits = model(x)
    logits /= 0.7
    loss = cross_entropy(logits, x)
    loss.backward()
    return loss


def two_forwards(model, x):
    loss = cross_entropy(model(x), x) - 0.5 * cross_entropy(model(x.flip(1)), x)
    loss.backward()
    return loss


def by_autograd_grad(model, x):
    return torch.autograd.grad(cross_entropy(model(x), x), list(model.parameters()))


def two_backwards(model, x):
    loss = cross_entropy(model(x), x)
    loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(model, x):
    checkpoint(lambda x: cross_entropy(model(x), x), x, use_reentrant=False).backward()


def recomputed(model, x):
    fleet.recompute(lambda x: cross_entropy(model(x), x), x).backward()


@pytest.mark.parametrize(
    "step",
    [
        scaled,
        masked,
        with_metrics,
        logged_before_backward,
        squared_error,
        divided_in_place,
        two_forwards,
        by_autograd_grad,
        two_backwards,
        checkpointed,
        recomputed,
    ],
)
def test_steps_as_people_write_them(step):
    assert compare(step)[1] <= BUDGET


@pytest.mark.parametrize(
    ("step", "products"),
    [(simple, 3), (scaled, 3), (masked, 3), (with_metrics, 3), (logged_before_backward, 4)],
)
def test_logits_are_computed_once_unless_the_loss_is_read_before_backward(step, products):
    model, x, budget = Language(), tokens(), fleet.memory_budget(BUDGET, exact=False)

    def run():
        with budget:
            step(model, x)

    assert products_with_the_head(run) == products


def test_a_wrong_label_raises_and_the_budget_goes_on():
    model, x, budget = Language(), tokens(), fleet.memory_budget(BUDGET, exact=False)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"), budget:
        cross_entropy(model(x), x + CLASSES).backward()
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"), budget:
        model.head(torch.ones(4 * LENGTH, WIDTH, dtype=torch.float64))
    with budget:
        loss = simple(model, x)
    torch.testing.assert_close(loss, cross_entropy(model(x), x))


def test_second_derivatives():
    def step(model, x):
        loss = cross_entropy(model(x), x)
        (gradient,) = torch.autograd.grad(loss, model.body[0].weight, create_graph=True)
        (loss + gradient.square().sum()).backward()

    compare(step, budget="60MiB")


def test_a_copy_of_the_budget_is_inexact_too():
    with pickle.loads(pickle.dumps(fleet.memory_budget(BUDGET, exact=False))):
        loss = simple(Language(), tokens())
    assert loss.isfinite()
    with pytest.raises(TypeError, match="exact must be True or False"):
        fleet.memory_budget(BUDGET, exact="no")


def test_a_compiled_step_that_falls_back_is_still_tiled():
    model, x = Language(), tokens()
    plain = copy.deepcopy(model)

    def loss_of(model, x):
        hidden = model.body(model.embedding(x))
        return cross_entropy(model.head(hidden * float(hidden.detach().numpy().std())), x)

    step = fleet.compile(lambda x: loss_of(model, x), model, BUDGET, exact=False)
    with pytest.warns(RuntimeWarning, match="eagerly"):
        loss = step(x)
    (expected := loss_of(plain, x)).backward()
    torch.testing.assert_close((loss, gradients(model)), (expected, gradients(plain)))
    assert step.report().measured_peak_bytes <= BUDGET


@pytest.mark.device
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("step", [simple, with_metrics, squared_error])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_device(step, dtype):
    model = Language(bias=False).to(DEVICE, dtype)
    batches = [tokens(length, DEVICE) for length in (LENGTH, 211)]
    tolerance = {"rtol": 0.03, "atol": 3e-3} if dtype == torch.bfloat16 else {}
    assert compare(step, model, batches=batches, peak_of=device_peak, **tolerance)[1] <= BUDGET


def test_a_meta_tensor_of_the_logits_size():
    def step(model, x):
        logits = model(x)
        assert torch.empty(logits.shape, device="meta").is_meta
        cross_entropy(logits, x).backward()

    compare(step)


def test_wide_layers_with_dropout_fit_what_they_fit_when_exact():
    layers = [nn.Linear(16, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 16)]
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(8) for layer in layers))
    batches = [torch.randn(1024, 16) for _ in range(2)]
    _, peak = compare(
        lambda model, x: model(x).sum().backward(), model, 6 << 20, batches, rtol=1e-4, atol=1e-3
    )
    assert peak <= 6 << 20


def test_the_profiler_can_record_shapes(capfd):
    model, x = Language(), tokens()
    with (
        torch.profiler.profile(record_shapes=True) as profile,
        fleet.memory_budget(BUDGET, exact=False),
    ):
        simple(model, x)
    shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::log_softmax"]
    assert [4 * LENGTH, CLASSES] in shapes
    assert "RecordFunction" not in capfd.readouterr().err
