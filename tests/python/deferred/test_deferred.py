"""With exact=False logits are computed in tiles, and whole for any code that needs that."""

import concurrent.futures
import copy
import ctypes
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import loss_idioms
import refleet as fleet
from allocations import allocator_peak
from devices import DEVICE, device_peak
from harness import assert_same, random_state

CLASSES, WIDTH, LENGTH = 2000, 16, 256
LOGITS_BYTES = 4 * LENGTH * CLASSES * 4
BUDGET = LOGITS_BYTES // 3


class Language(nn.Module):
    def __init__(self, bias=True, tied=False, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(WIDTH, CLASSES, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


def tokens(length=LENGTH, device="cpu"):
    return torch.randint(CLASSES, (4, length), device=device)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1))


def simple(model, x):
    loss = cross_entropy(model(x), x)
    loss.backward()
    return loss


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def compare(step, model=None, budget=BUDGET, batches=None, peak_of=allocator_peak, **tolerance):
    """Trains beside plain PyTorch. Returns the budget, and its highest peak from outside."""
    model = Language() if model is None else model
    plain, limited = copy.deepcopy(model), fleet.memory_budget(budget, exact=False)
    results, peak = [], 0

    def under_budget(x):
        with limited:
            results.append(step(model, x))

    for number, x in enumerate(batches or [tokens(), tokens(211)]):
        torch.manual_seed(number)
        expected, expected_state = step(plain, x), random_state()
        torch.manual_seed(number)
        peak = max(peak, peak_of(lambda x=x: under_budget(x)))
        torch.testing.assert_close(results[-1], expected, **tolerance)
        torch.testing.assert_close(gradients(model), gradients(plain), **tolerance)
        assert_same(random_state(), expected_state)
    return limited, peak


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


def through_pointer(logits):
    values = (ctypes.c_float * logits.numel()).from_address(logits.data_ptr())
    return torch.frombuffer(values, dtype=torch.float32).clone()


def through_file(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_another_thread(logits):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: logits.exp().sum(1)).result()


READERS = {
    "cummax": lambda logits: logits.cummax(-1).values,
    "numpy": lambda logits: torch.tensor(logits.numpy()),
    "tolist": lambda logits: torch.tensor(logits[1, 2].tolist()),
    "print": lambda logits: torch.tensor(len(str(logits))),
    "data_ptr": through_pointer,
    "save": through_file,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "deepcopy": copy.deepcopy,
    "dlpack": lambda logits: torch.from_dlpack(logits).clone(),
    "copy_": lambda logits: torch.empty(logits.shape).copy_(logits),
    "dropout": F.dropout,
    "mask": lambda logits: logits[logits[..., 0].argsort() < 2],
    "thread": on_another_thread,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("where", ["before backward", "after backward", "after the scope"])
def test_code_that_needs_the_logits_whole_gets_them(name, where):
    model, x = Language(), tokens(16)
    plain, read, is_deferred = copy.deepcopy(model), {}, []

    def step(model, scope):
        torch.manual_seed(0)
        with scope:
            logits = model(x)
            is_deferred.append("GenericWrapper" in str(torch._C._dispatch_keys(logits)))
            loss = cross_entropy(logits, x)
            if where == "before backward":
                read[model] = READERS[name](logits.detach())
            loss.backward()
            if where == "after backward":
                read[model] = READERS[name](logits.detach())
        if where == "after the scope":
            read[model] = READERS[name](logits.detach())

    step(plain, torch.enable_grad())
    step(model, fleet.memory_budget("8MiB", exact=False))
    assert is_deferred == [False, True]
    torch.testing.assert_close(read[model], read[plain])
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_the_error_names_the_line_that_needed_the_logits_whole():
    with (
        pytest.raises(
            fleet.BudgetError, match=r"made whole for aten::cumprod \(.*test_deferred.py:\d"
        ),
        fleet.memory_budget(BUDGET, exact=False),
    ):
        Language()(tokens()).cumprod(-1).mean().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loss_is_inside", [True, False])
def test_evaluation_is_tiled_even_outside_the_scope(mode, loss_is_inside):
    model, x, budget, got = Language(), tokens(), fleet.memory_budget(BUDGET, exact=False), []

    def evaluate():
        with budget:
            logits = model(x)
            got.extend([cross_entropy(logits, x)] if loss_is_inside else [])
        got.extend([] if loss_is_inside else [cross_entropy(logits, x)])
        got.append(logits.argmax(-1))

    with mode():
        assert allocator_peak(evaluate) <= BUDGET
        torch.testing.assert_close(got, [cross_entropy(model(x), x), model(x).argmax(-1)])


def test_backward_outside_the_scope():
    model, x = Language(), tokens()
    simple(plain := copy.deepcopy(model), x)
    with fleet.memory_budget(BUDGET, exact=False):
        loss = cross_entropy(model(x), x)
    loss.backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


UPDATES = {
    "optimizer": lambda model: torch.optim.SGD(model.parameters(), 1).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 1, fused=True).step(),
    "data": lambda model: model.head.weight.data.mul_(2),
    "numpy": lambda model: model.head.weight.detach().numpy().fill(0),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_logits_that_are_read_after_the_update_raise(name, tied, is_inside):
    model, x = Language(tied=tied), tokens()
    expected = cross_entropy(model(x), x)
    with fleet.memory_budget(BUDGET, exact=False):
        logits = model(x)
        loss = cross_entropy(logits, x)
        loss.backward()
        if is_inside:
            UPDATES[name](model)
    if not is_inside:
        UPDATES[name](model)
    torch.testing.assert_close(loss, expected)
    with pytest.raises(RuntimeError, match=r"aten::addmm \(.*\.py:\d+\).*before that change"):
        logits.argmax(-1)


def test_operands_that_change_inside_the_scope_are_copied():
    def step(model, x):
        shift = torch.ones(4 * x.shape[1], 32)
        logits = model(x).view(-1, CLASSES) + shift[:, 5:6]
        shift.normal_()
        labels = x.clone()
        total = logits.logsumexp(-1).view_as(x) + labels
        labels.zero_()
        total.mean().backward()
        return total

    assert compare(step, rtol=1e-4, atol=1e-3)[1] <= BUDGET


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
@pytest.mark.parametrize("step", [simple, with_metrics, squared_error])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_device(step, dtype):
    model = Language(bias=False).to(DEVICE, dtype)
    batches = [tokens(length, DEVICE) for length in (LENGTH, 211)]
    tolerance = {"rtol": 0.03, "atol": 3e-3} if dtype == torch.bfloat16 else {}
    assert compare(step, model, batches=batches, peak_of=device_peak, **tolerance)[1] <= BUDGET


def logged_maximum(z):
    loss = z.amax(-1).mean()
    loss.item()
    return loss


def stable_logsumexp(z):
    top = z.amax(-1, keepdim=True)
    return ((z - top).exp().sum(-1, keepdim=True).log() + top).mean()


def own_comparison(z):
    top = z.detach().max(-1, keepdim=True).values
    top.sum().item()
    return (z * (z == top)).sum(-1).mean()


@pytest.mark.parametrize("loss_of", [logged_maximum, stable_logsumexp, own_comparison])
def test_a_maximum_equals_its_element_although_tiles_round_differently(loss_of):
    model, budget = nn.Linear(64, 1000), fleet.memory_budget("1MiB", exact=False)
    for count in range(380, 440):
        x = torch.randn(count, 64)
        expected = torch.autograd.grad(loss_of(model(x)), model.weight)
        with budget:
            found = torch.autograd.grad(loss_of(model(x)), model.weight)
        torch.testing.assert_close(found, expected)


def banned_class(z, x):
    z[..., 0] = -30
    return cross_entropy(z, x)


SLICES = {
    "banned class": banned_class,
    "one class": lambda z, x: z[..., 7].sigmoid().mean(),
    "last position": lambda z, x: F.cross_entropy(z[:, -1], x[:, 0]),
    "yes or no": lambda z, x: (z[:, -1, 5] - z[:, -1, 9]).mean(),
}


@pytest.mark.parametrize("name", SLICES)
def test_thin_slices_of_the_logits(name):
    assert compare(lambda model, x: SLICES[name](model(x), x).backward())[1] <= BUDGET


def test_a_head_right_after_a_deferred_layer():
    model = Language()
    model.body = nn.Sequential(nn.Linear(WIDTH, 512), nn.Tanh(), nn.Linear(512, WIDTH))
    assert compare(simple, model)[1] <= BUDGET


@pytest.mark.parametrize("name", loss_idioms.IDIOMS)
def test_losses_as_people_write_them(name):
    model = loss_idioms.make_model(torch.float32, "cpu")
    x, y = loss_idioms.make_batch(model, (3, 131))
    budget = 3 * 131 * loss_idioms.CLASSES * 4 * 3 // 4

    def step(model, _):
        results = loss_idioms.run(loss_idioms.IDIOMS[name], model, x, y)
        results[0].backward()
        return results

    assert compare(step, model, budget, [None], rtol=1e-4, atol=1e-4)[1] <= budget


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


def test_a_loss_that_gets_no_backward_outlasts_the_update():
    model, x = Language(), tokens()
    expected = cross_entropy(model(x), x)
    attached = fleet.attach(model, BUDGET, exact=False)
    held_out = cross_entropy(model(x), x).detach()
    simple(model, x)
    UPDATES["optimizer"](model)
    attached.detach()
    torch.testing.assert_close(held_out, expected)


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
