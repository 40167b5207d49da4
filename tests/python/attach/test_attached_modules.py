"""attach() on modules, and step.forward, in loops that call backward themselves."""

import contextlib
import copy
import pickle
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from devices import DEVICE, device_peak
from harness import assert_same, mlp, rows, seed_all, squared, state_of
from rank_pool import on_ranks, process_group
from refleet import _native

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning",
    "error:backward is running outside",
    "error::pytest.PytestUnhandledThreadExceptionWarning",
)


@pytest.fixture(autouse=True)
def no_scope_is_left():
    yield
    assert not _native.is_inside_budget()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def deep():
    return mlp(depth=8)


def train(step, make_model, attach=None, steps=3, device="cpu", peak_of=allocator_peak):
    """Returns the states after each step, the highest peak, and what `attach` returned."""
    seed_all(0)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    attached = attach and attach(model)
    states, peaks = [], []
    for number in range(steps):
        x = rows(512 + 64 * number).to(device)
        peaks.append(peak_of(lambda x=x: step(model, x)))
        states.append(state_of(model))
        optimizer.step()
        optimizer.zero_grad()
    return states, max(peaks), attached


def check(step, make_model=deep, share=0.5, target=lambda model: model, uncounted=0, **options):
    """Trains within a share of the plain peak, and compares all that changes.

    `uncounted` bytes are allocated outside forward and backward.
    """
    expected, plain_peak, _ = train(step, make_model, **options)
    limit = int(share * plain_peak)
    states, peak, attached = train(
        step, make_model, lambda model: fleet.attach(target(model), limit), **options
    )
    attached.detach()
    assert_same(states, expected)
    assert peak <= limit + uncounted
    assert attached.report().recomputed_ops > 0


def plain_step(model, x):
    squared(model, x).backward()


def long_loss(model, x):
    y = model(x)
    for _ in range(24):
        y = y.sin()
    y.mean().backward()


def two_forwards(model, x):
    (model(x) * model(x + 1)).mean().backward()


def two_backwards(model, x):
    losses = [squared(model, x), squared(model, x + 1)]
    for loss in losses:
        loss.backward()


def retained_graph(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    y.square().mean().backward()


def adversarial(model, x):
    loss = squared(model, x.requires_grad_())
    (direction,) = torch.autograd.grad(loss, x, retain_graph=True)
    (loss + squared(model, direction)).backward()


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(squared(model, x.requires_grad_()), x, create_graph=True)
    slope.square().mean().backward()


def teacher_between(model, x):
    y = model(x)
    with torch.no_grad():
        target = model(x + 1)
    (y - target).square().mean().backward()


def skipped_batch(model, x):
    model(x)
    plain_step(model, x)


def autocast_and_scaler(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        loss = squared(model, x)
    torch.amp.GradScaler("cpu", init_scale=64).scale(loss).backward()


def hooks_around_backward(model, x):
    loss = squared(model, x)
    with torch.autograd.graph.save_on_cpu():
        loss.backward()


def in_a_handler(model, x):
    try:
        raise KeyError
    except KeyError:
        plain_step(model, x)


def on_a_thread(model, x):
    thread = threading.Thread(target=plain_step, args=(model, x))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "step",
    [
        plain_step,
        long_loss,
        two_forwards,
        two_backwards,
        retained_graph,
        adversarial,
        gradient_penalty,
        teacher_between,
        skipped_batch,
        autocast_and_scaler,
        hooks_around_backward,
        in_a_handler,
    ],
)
def test_loops_keep_the_budget_and_the_plain_results(step):
    check(step, share=0.6)


@pytest.mark.device
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("step", [long_loss, two_backwards])
def test_on_a_device(step):
    step(deep().to(DEVICE), rows().to(DEVICE))
    check(step, share=0.6, device=DEVICE, peak_of=device_peak)


@pytest.mark.parametrize("budget", [None, "min", "60%", "auto"])
def test_every_form_of_budget_trains_and_evaluates(budget):
    def step(model, x):
        with torch.no_grad():
            model(x)
        plain_step(model, x)
        with torch.inference_mode():
            model(x[:8])

    expected, plain_peak, _ = train(step, deep)
    states, peak, attached = train(step, deep, lambda model: fleet.attach(model, budget))
    assert_same(states, expected)
    assert attached.report().plain_peak_bytes == pytest.approx(plain_peak, rel=0.05)
    assert (peak < 0.7 * plain_peak) == (budget in ("min", "60%"))


def pair():
    return nn.ModuleList([deep(), deep()])


def adversaries(models, x):
    """The first backward leaves the generator's graph, and an update comes before its own."""
    generator, critic = models
    fake = generator(x)
    (squared(critic, x) - squared(critic, fake.detach())).backward()
    torch.optim.SGD(critic.parameters(), lr=0.01).step()
    squared(critic, fake).backward()


def test_looped_experts_give_the_plain_results():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(32, 3)
            self.experts = nn.ModuleList(mlp(depth=4) for _ in range(3))

        def forward(self, x):
            weights, chosen = self.router(x).softmax(-1).max(-1)
            result = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                (picked,) = torch.where(chosen == number)
                result.index_add_(0, picked, expert(x[picked]) * weights[picked, None])
            return result

    check(lambda model, x: squared(model, x).backward(), Experts, share=0.6)


def test_modules_share_a_budget():
    check(adversaries, pair, target=list)


def test_a_second_attachment_in_a_step_says_that_it_runs_under_the_first():
    first, second = pair()
    attached = [fleet.attach(first, "60%"), fleet.attach(second, 1)]
    with pytest.warns(RuntimeWarning, match="attach them together"):
        squared(second, first(rows(512))).backward()
    assert attached[0].report().recomputed_ops > 0
    with pytest.raises(fleet.BudgetError):
        plain_step(second, rows())


@pytest.mark.parametrize("around", ["compile", "memory_budget"])
def test_an_outer_budget_applies_instead(around):
    expected, plain_peak, _ = train(plain_step, deep)
    outer = {}

    def step(model, x):
        if around == "compile":
            compiled = fleet.compile(lambda x: squared(model, x), model, "60%", fallback=False)
            outer.setdefault("step", compiled)(x)
        else:
            with outer.setdefault("step", fleet.memory_budget("60%")):
                plain_step(model, x)

    with pytest.warns(RuntimeWarning, match="has another budget"):
        states, _, _ = train(step, deep, lambda model: fleet.attach(model, 1))
    assert_same(states, expected)
    assert outer["step"].report().peak_bytes <= 0.6 * plain_peak


@pytest.mark.parametrize(
    "around",
    [
        lambda model, x: torch.utils.checkpoint.checkpoint(
            lambda x: model(x.sin()).cos(), x, use_reentrant=False
        ),
        lambda model, x: fleet.recompute(lambda x: model(x.sin()).cos(), x),
    ],
    ids=["checkpoint", "recompute"],
)
def test_inside_a_recomputed_region(around):
    def step(model, x):
        around(model, x.requires_grad_()).mean().backward()

    expected, _, _ = train(step, deep)
    states, _, attached = train(step, deep, lambda model: fleet.attach(model, "1GiB"))
    assert_same(states, expected)
    assert attached.report().peak_bytes > 0


def test_hooks_around_forward_still_apply_and_end():
    model, packed = deep(), []
    attached = fleet.attach(model, "1GiB")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(0) or t, lambda t: t):
        y = model(rows())
    count = len(packed)
    y.square().mean().backward()
    assert len(packed) == count > 0
    assert attached.report().peak_bytes > 0


def test_a_forward_with_no_backward_hinders_nothing():
    model, other, x = deep(), deep(), rows(512)
    attached = fleet.attach(model, "60%")
    kept = squared(model, x)
    with fleet.memory_budget("60%"):
        plain_step(other, x)
    fleet.compile(lambda x: squared(other, x), other, "60%", fallback=False)(x)
    kept.backward()
    assert attached.report().recomputed_ops > 0

    kept = model(x)
    with torch.inference_mode():
        model(x)
    torch.optim.Adam(model.parameters()).step()
    assert not _native.is_inside_budget()
    for _ in range(20):
        kept = model(x)
    attached.detach()


def test_the_optimizer_stays_outside_and_its_closure_inside():
    def step(model, x):
        def closure():
            model.zero_grad()
            loss = squared(model, x)
            loss.backward()
            return loss

        torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure)

    weight_bytes = sum(weight.nbytes for weight in deep().parameters())
    check(step, share=0.6, uncounted=6 * weight_bytes)


def test_an_overrun_is_raised_by_backward_with_complete_gradients():
    expected, _, _ = train(plain_step, deep, steps=1)

    def step(model, x):
        loss = squared(model, x)
        with pytest.raises(fleet.BudgetError):
            loss.backward()

    states, _, _ = train(step, deep, lambda model: fleet.attach(model, 1000), steps=1)
    assert_same(states, expected)


def test_evaluation_over_the_budget_raises():
    model = deep()
    fleet.attach(model, 1000)
    with torch.no_grad(), pytest.raises(fleet.BudgetError):
        model(rows())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_training_goes_on_after_an_error(error, place):
    def fail(*_):
        raise error

    def step(model, x):
        register = "register_forward_hook" if place == "forward" else "register_full_backward_hook"
        with getattr(model[-1], register)(fail), contextlib.suppress(error):
            plain_step(model, x[:8])
        plain_step(model, x)

    check(step)


def test_each_thread_has_its_own_budget():
    expected, _, _ = train(on_a_thread, deep, peak_of=lambda action: action() or 0)
    states, _, attached = train(
        on_a_thread, deep, lambda m: fleet.attach(m, "60%"), peak_of=lambda action: action() or 0
    )
    assert_same(states, expected)
    assert attached.report().recomputed_ops > 0

    model = deep()
    fleet.attach(model, "60%")
    loss = squared(model, rows(512))
    on_a_thread(model, rows(512))
    abandoning = threading.Thread(target=model, args=(rows(8),))
    abandoning.start()
    abandoning.join()
    loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_not_attached(duplicate):
    model = deep()
    names = list(model.state_dict())
    fleet.attach(model, 1)
    twin = duplicate(model)
    plain_step(twin, rows())
    assert list(twin.state_dict()) == list(model.state_dict()) == names
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(fleet.BudgetError):
        plain_step(model, rows())


def test_attaching_again_replaces_and_detach_restores():
    model = deep()
    before = pickle.dumps(vars(model) | {"_modules": None})
    first, second = fleet.attach(model, 1), fleet.attach(model, "60%")
    first.detach()
    plain_step(model, rows(512))
    model(rows())
    second.detach()
    second.detach()
    assert second.report().recomputed_ops > 0
    assert pickle.dumps(vars(model) | {"_modules": None}) == before
    with pytest.raises(RuntimeError, match="no forward and backward has run"):
        first.report()


def test_a_module_that_is_trained_but_never_called_warns():
    model = deep()
    fleet.attach(model, "50%")
    model.forward(rows()).sum().backward()
    with pytest.warns(RuntimeWarning, match="trained with no memory budget"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (lambda: 3, {}, TypeError, "not int"),
        (lambda: nn.Linear, {}, TypeError, "not Linear, the class itself"),
        (list, {}, ValueError, "at least one module"),
        (pair, {}, TypeError, "no forward"),
        (lambda: nn.DataParallel(deep()), {}, ValueError, "DataParallel"),
        (deep, {"memory_budget": "lots"}, ValueError, "lots"),
        (deep, {"exact": "no"}, TypeError, "exact must be"),
    ],
)
def test_bad_arguments(target, options, error, message):
    with pytest.raises(error, match=message):
        fleet.attach(target(), **{"memory_budget": "1GiB"} | options)


@pytest.mark.parametrize("exact", [True, False])
def test_a_steps_forward_leaves_backward_to_the_caller(exact):
    def with_scale(forward):
        return lambda model, x: (forward(model, x) * 3).backward()

    expected, plain_peak, _ = train(with_scale(squared), deep)
    steps = []

    def compile_step(model):
        steps.append(
            fleet.compile(lambda x: squared(model, x), model, plain_peak // 2, exact=exact)
        )

    states, peak, _ = train(with_scale(lambda _, x: steps[0].forward(x)), deep, compile_step)
    (assert_same if exact else torch.testing.assert_close)(states, expected)
    assert steps[0].report().peak_bytes <= plain_peak // 2 >= peak
    assert steps[0].report().recomputed_ops > 0
    with torch.no_grad():
        assert not steps[0].forward(rows()).requires_grad


@on_ranks(2)
def test_under_ddp(world):
    def make_model():
        return nn.parallel.DistributedDataParallel(deep(), process_group=process_group(world))

    def step(model, x):
        with model.no_sync():
            plain_step(model, x.add_(world.rank))
        plain_step(model, x)

    # The new buckets of DDP's second step, and the gradients of the first micro-batch.
    check(step, make_model, uncounted=3 * sum(weight.nbytes for weight in deep().parameters()))
