"""Whatever changes between steps, no old program is used by mistake, and none is made in vain.

Most of these steps have `verify_every`, so that their Python does not run and cannot help.
"""

import collections
import dataclasses
import functools
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import harness
import refleet as fleet
from harness import assert_same, mlp, rows, squared

Twins = functools.partial(harness.Twins, verify_every=100)
compile_unchecked = functools.partial(fleet.compile, verify_every=100)
either_way = pytest.mark.parametrize("every", [None, 100], ids=["checked", "unchecked"])


class Captures:
    """Counts calls where the step's state guards cannot see it."""

    def __init__(self, loss_fn=squared):
        self.loss_fn = loss_fn
        self.ticks = itertools.count()
        self.reads = 0

    def __call__(self, *args, **kwargs):
        next(self.ticks)
        return self.loss_fn(*args, **kwargs)

    def count(self):
        self.reads += 1
        return next(self.ticks) - self.reads + 1


def counted(model, budget=None, loss_fn=squared):
    captures = Captures(loss_fn)
    return captures, compile_unchecked(functools.partial(captures, model), model, budget)


def test_python_runs_only_for_the_first_two_steps():
    model = mlp()
    captures, step = counted(model, "min")
    data = rows(2000)
    for number in range(8):
        step(data[number * 100 : number * 100 + 256])
        if number % 3 == 1:
            model.zero_grad()
    model.load_state_dict(mlp().state_dict())
    model[0].weight = nn.Parameter(torch.randn(32, 32))
    step(rows())
    assert captures.count() == 2
    step.reset()
    step(rows())
    assert captures.count() == 3


def test_cache_keeps_recent_shapes_and_is_bounded():
    model = nn.Linear(32, 2)
    squared(model, rows()).backward()
    captures, step = counted(model)
    with pytest.warns(RuntimeWarning, match="a shape or a plain value keeps changing"):
        for count in range(1, 41):
            step(rows(count))
    step(rows(40))
    step(rows(40))
    assert captures.count() == 41
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        for count in range(41, 300):
            step(rows(count))
    step(rows(1))
    step(rows(1))
    step(rows(1))
    assert captures.count() == 302


def replace_parameter(model):
    model[4].weight = nn.Parameter(torch.eye(32))


def replace_buffer(model):
    model[1].running_var = torch.full((32,), 3.0)


def replace_data(model):
    model[4].weight.data = torch.eye(32).t()


def tie_weights(model):
    model[4].weight = model[0].weight


def replace_module(model):
    model[2] = nn.Tanh()


def replace_forward(model):
    model[2].forward = torch.sin


def load_other_weights(model):
    model.load_state_dict({key: 0.5 * value for key, value in model.state_dict().items()})


CHANGES = [
    replace_parameter,
    replace_buffer,
    replace_data,
    tie_weights,
    replace_module,
    replace_forward,
    load_other_weights,
    pytest.param(lambda model: model.eval(), id="eval"),
    pytest.param(lambda model: model[1].eval(), id="eval_one_layer"),
    pytest.param(lambda model: model[0].requires_grad_(False), id="freeze"),
    pytest.param(lambda model: setattr(model[3], "p", 0.6), id="plain_attribute"),
    pytest.param(
        lambda model: model[0].register_forward_hook(lambda m, args, y: y.sin()), id="module_hook"
    ),
    pytest.param(lambda model: model[0].weight.register_hook(torch.sign), id="tensor_hook"),
]


@pytest.mark.parametrize("change", CHANGES)
@either_way
def test_model_changes(change, every):
    twins = Twins(mlp, squared, verify_every=every).train(rows, steps=3)
    for model in twins.models:
        change(model)
    twins.train(rows, steps=3)


@either_way
def test_batches_change(budget, every):
    twins = Twins(mlp, squared, budget, verify_every=every)
    for _ in range(3):
        for batch in (rows(), rows(77), rows(32, 256).t(), rows(512)[::2]):
            twins.check_step(batch)
            twins.update()


@either_way
def test_settings_change(budget, every):
    twins = Twins(mlp, squared, budget, verify_every=every).train(rows, steps=3)
    with torch.autocast("cpu", torch.bfloat16):
        twins.check_step(rows())
    handle = nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y)
    try:
        twins.check_step(rows())
    finally:
        handle.remove()
    twins.check_step(rows())


@either_way
def test_plain_arguments_are_told_apart(every):
    twins = Twins(
        mlp,
        lambda model, x, scale: (squared(model, x) * scale, torch.tensor(scale)),
        verify_every=every,
    )
    for scale in [1, 1, 1, 1.0, True, 0.0, 0.0, 0.0, -0.0, 2]:
        twins.check_step(rows(), scale=scale)


@either_way
def test_same_tensor_twice_and_then_two(every):
    twins = Twins(mlp, lambda model, x, y: (model(x) * y).sum(), verify_every=every)
    for _ in range(3):
        twins.check_step(*[rows()] * 2)
    twins.check_step(rows(), rows())


SCALE = 1.0


def scaled_by_global(x):
    return x * SCALE


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


def holders():
    """Pairs of a function that reads a number from somewhere, and one that sets it."""
    number, tensor = 1.0, torch.ones(())
    table, space, array = {"scale": 1.0}, types.SimpleNamespace(scale=1.0), np.ones(1, "f")

    class Settings:
        scale = 1.0

        def apply(self, x):
            return x * self.scale

    def set_number(value):
        nonlocal number
        number = value

    def rebind_tensor(value):
        nonlocal tensor
        tensor = torch.tensor(value)

    class Derived(Settings):
        def apply(self, x):
            return super().apply(x)

    class Reversal(torch.autograd.Function):
        scale = 1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -Reversal.scale * grad)

    def helper(options, x):
        return x * options.inner.factor

    settings, derived, slotted = Settings(), Derived(), Slotted(1.0)
    nested = types.SimpleNamespace(inner=types.SimpleNamespace(factor=1.0))
    return {
        "closure": (lambda x: x * number, set_number),
        "global": (scaled_by_global, lambda value: globals().update(SCALE=value)),
        "tensor in place": (lambda x: x * tensor, lambda value: tensor.fill_(value)),
        "tensor rebound": (lambda x: x * tensor, rebind_tensor),
        "dict": (lambda x: x * table["scale"], lambda value: table.update(scale=value)),
        "attribute": (lambda x: x * space.scale, functools.partial(setattr, space, "scale")),
        "method": (settings.apply, functools.partial(setattr, settings, "scale")),
        "class": (lambda x: settings.apply(x), functools.partial(setattr, Settings, "scale")),
        "helper": (lambda x: helper(nested, x), functools.partial(setattr, nested.inner, "factor")),
        "base class": (derived.apply, functools.partial(setattr, derived, "scale")),
        "slots": (lambda x: x * slotted.scale, functools.partial(setattr, slotted, "scale")),
        "backward": (lambda x: Reversal.apply(x), functools.partial(setattr, Reversal, "scale")),
        "array": (lambda x: x * torch.tensor(array)[0], array.fill),
    }


@pytest.mark.parametrize("name", holders())
def test_loss_scale_is_not_frozen_in(name):
    scaled, set_scale = holders()[name]
    twins = Twins(mlp, lambda model, x: scaled(squared(model, x)))
    for scale in (1.0, 1.0, 1.0, 8.0, 8.0, 8.0, 0.5):
        set_scale(scale)
        twins.check_step(rows())


def test_twenty_steps_with_a_schedule_and_a_scaler():
    twins = Twins(mlp, lambda model, x, scale: squared(model, x) * scale, "min")
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in twins.models]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 20) for o in optimizers]
    for number in range(20):
        twins.check_step(rows(), torch.tensor(2.0 ** (number // 3)))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def test_unrelated_state_of_a_trainer_causes_no_capture():
    class Trainer:
        def __init__(self):
            self.model, self.captures, self.history = mlp(), Captures(), []

        def loss(self, x):
            return self.captures(self.model, x)

    trainer = Trainer()
    step = compile_unchecked(trainer.loss, trainer.model)
    for trainer.number in range(6):
        trainer.history.append(step(rows()))
    assert trainer.captures.count() == 2


@pytest.mark.parametrize("where", ["forward", "backward"])
@either_way
def test_branch_on_a_value(where, budget, every):
    def loss(model, x):
        hidden = model(x)
        if where == "backward":
            early = model[0](x)
            early.register_hook(lambda grad: grad * 2 if x[0, 0] > 0 else grad.sin())
            return (early * model[4](hidden)).mean()
        return hidden.square().mean() if x[0, 0] > 0 else model(hidden).mean()

    twins = Twins(mlp, loss, budget, verify_every=every)
    # Gradients are never cleared, so a failed guard that had applied anything would show.
    for sign in [1, 1, 1, -1, 1, -1, -1, 1, 1, -1]:
        x = rows()
        x[0, 0] = sign
        twins.check_step(x)


def test_programs_are_cached_by_outcome():
    captures, step = counted(mlp(), loss_fn=lambda model, x: model(x)[x > 0].sum())
    for number in range(20):
        step((torch.arange(256 * 32).roll(number).view(256, 32) % (2 + number % 3)).float())
    assert captures.count() == 6


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("mean", torch.zeros(32))
        self.table = None
        self.latest = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(32.0).cos()
        y = self.body(x - self.mean) * self.table
        self.mean = 0.9 * self.mean + 0.1 * y.detach().mean(0)
        self.latest = {"largest": y.detach().max()}
        return y


@either_way
def test_attributes_that_forward_rebinds(budget, every):
    twins = Twins(Remembering, squared, budget, verify_every=every)
    twins.step.prepare(rows())
    assert twins.model.table is None
    for _ in range(12):
        twins.check_step(rows())
        assert_same(twins.model.latest, twins.plain.latest)


def test_tensor_that_the_step_stores_in_its_closure_stays_current():
    model, stats = mlp(), {}

    def loss(x):
        stats["mean"] = x.mean()
        return squared(model, x)

    step = compile_unchecked(loss, model)
    for _ in range(5):
        x = rows()
        step(x)
        assert_same(stats["mean"], x.mean())


def test_log_in_the_closure_warns_once_and_causes_no_capture():
    model, calls = mlp(), []

    def loss(x):
        calls.append(len(x))
        return squared(model, x)

    step = compile_unchecked(loss, model)
    with pytest.warns(RuntimeWarning, match="changes `calls`") as caught:
        for _ in range(6):
            step(rows())
    assert (len(caught), len(calls)) == (1, 2)


@dataclasses.dataclass
class Extra:
    weight: torch.Tensor
    label: str


Pair = collections.namedtuple("Pair", "x y")


@either_way
def test_nested_arguments_and_results(budget, every):
    def loss(model, batch, *, extra):
        output = model(batch["pair"].x) * extra.weight
        metrics = {"top": output.argmax(1), "parts": [output[:2], None, extra.label]}
        return (output - batch["pair"].y).abs().mean(), metrics, batch["pair"], torch.tensor([1, 2])

    twins = Twins(mlp, loss, budget, verify_every=every)
    for _ in range(4):
        batch = collections.UserDict(pair=Pair(rows(), rows()), unused=[3, "text"])
        result = twins.check_step(batch, extra=Extra(torch.randn(32), "name"))
        assert not result[0].requires_grad
        assert not result[1]["parts"][0].requires_grad
        result[3].zero_()


@either_way
def test_list_of_models_and_a_parameter_outside_them(every):
    first, second, scale = mlp(dropout=0), mlp(dropout=0), nn.Parameter(torch.ones(32))

    def loss(x):
        return squared(second, first(x) * scale)

    step = compile_unchecked(loss, [first, second], "min", verify_every=every)
    for _ in range(4):
        x, scale.grad = rows(), None
        step(x)
        assert_same(scale.grad, torch.autograd.grad(loss(x), scale)[0])


@either_way
def test_two_steps_on_two_threads(every):
    models, data = [mlp(dropout=0) for _ in range(2)], rows(4096)
    failures = []

    def train(model):
        try:
            step = compile_unchecked(lambda x: squared(model, x), model, "min", verify_every=every)
            for count in [256, 300, 400] * 4:
                model.zero_grad()
                step(data[:count])
                expected = torch.autograd.grad(squared(model, data[:count]), model[0].weight)[0]
                assert_same(model[0].weight.grad, expected)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=train, args=(model,)) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


@either_way
def test_changes_to_an_arguments_containers_reach_the_caller(budget, every):
    def loss(model, batch, memory):
        hidden = model(batch.pop("x") + memory["hidden"])
        memory["hidden"] = hidden.detach()
        return hidden.square().mean()

    twins = Twins(mlp, loss, budget, verify_every=every)
    memory = {"hidden": rows()}
    for _ in range(5):
        batch, before = {"x": rows()}, memory["hidden"]
        twins.check_step(batch, memory)
        assert not batch
        assert not torch.equal(memory["hidden"], before)


@either_way
def test_flag_that_the_step_resets_and_a_cache_that_it_fills(every):
    flags = {}

    @functools.cache
    def table(model):
        return torch.arange(32.0).cos()

    def loss(model, x):
        scale = 2 if model.flags["boost"] else 1
        model.flags["boost"] = False
        return squared(model, x * table(model)) * scale

    twins = Twins(mlp, loss, verify_every=every)
    for number in range(12):
        for model in twins.models:
            model.flags = flags.setdefault(model, {"boost": False})
            model.flags["boost"] |= number % 3 == 2
        twins.check_step(rows())


@either_way
def test_hook_that_fills_a_list_for_the_loss(every):
    model, features = mlp(dropout=0), []
    model[0].register_forward_hook(lambda module, args, y: features.append(y))

    def loss(x):
        features.clear()
        return squared(model, x) + features[0].abs().mean()

    step = compile_unchecked(loss, model, verify_every=every)
    for _ in range(6):
        x = rows()
        assert_same(step(x), loss(x))


def test_batch_of_the_users_own_class_causes_no_capture():
    class Batch:
        def __init__(self):
            self.x, self.part = rows(), slice(0, 100)

    model = mlp(dropout=0)
    captures, step = counted(
        model, loss_fn=lambda model, batch: squared(model, batch.x[batch.part])
    )
    for _ in range(5):
        batch = Batch()
        assert_same(step(batch), squared(model, batch.x[:100]))
    assert captures.count() == 2


@either_way
def test_custom_op_that_is_defined_again(every):
    model = nn.Linear(32, 32)
    step = compile_unchecked(
        lambda x: squared(model, torch.ops.refleet_again.scale(x)), model, verify_every=every
    )
    for factor in (2, 3):
        with torch.library._scoped_library("refleet_again", "DEF") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", functools.partial(torch.mul, other=factor), "CPU")
            for _ in range(3):
                x = rows()
                assert_same(step(x), squared(model, x * factor))


SCALE = 1.0


@dataclasses.dataclass
class ScaledRecord:
    x: torch.Tensor

    def scaled(self):
        return self.x * SCALE


class ScaledTuple(collections.namedtuple("Rows", "x")):
    def scaled(self):
        return self.x * SCALE


class ScaledDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.scale = SCALE

    def scaled(self):
        return self["x"] * self.scale


class ScaledMapping(collections.abc.MutableMapping):
    def __init__(self, x):
        self.items_ = {"x": x}

    def __getitem__(self, key):
        return self.items_[key]

    def __setitem__(self, key, value):
        self.items_[key] = value

    def __delitem__(self, key):
        del self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return len(self.items_)

    def scaled(self):
        return self["x"] * SCALE


@pytest.mark.parametrize("kind", [ScaledRecord, ScaledTuple, ScaledDict, ScaledMapping])
def test_methods_of_a_batch_are_followed(kind, monkeypatch):
    model = mlp(dropout=0)
    captures, step = counted(model, loss_fn=lambda model, batch: model(batch.scaled()).sum())
    for scale in (1.0, 1.0, 1.0, 1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        batch = kind(x := rows())
        model.zero_grad()
        assert_same(step(batch), model(x * scale).sum().detach())
        assert_same(batch.scaled(), x * scale)
    assert captures.count() == 3


def test_an_import_inside_the_function_is_followed(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("scale = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    import late_settings as settings

    def loss_fn(x):
        from late_settings import scale

        return model(x).sum() * scale

    model = mlp(dropout=0)
    step = compile_unchecked(loss_fn, model, fallback=False)
    for settings.scale in (1.0, 1.0, 1.0, 2.0):
        assert_same(step(x := rows()), loss_fn(x).detach())
