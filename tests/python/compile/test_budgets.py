"""Budgets, their errors, and the report."""

import gc
import math
import pickle
import weakref

import pytest
import torch

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, rows, squared, state_of


def deep():
    return mlp(width=64, depth=8)


def batch(count=512):
    return rows(count, 64)


def compiled(budget):
    model = deep()
    return model, fleet.compile(lambda x: squared(model, x), model, budget)


@pytest.mark.parametrize("percent", [100, 90, 70, 50, 40, 30])
def test_sweep_keeps_each_budget_at_the_allocator(percent):
    twins = Twins(deep, squared, f"{percent}%").train(batch, steps=3)
    x = batch()
    plain = allocator_peak(lambda: squared(twins.plain, x).backward())
    report = twins.step.report()
    assert report.plain_peak_bytes == pytest.approx(plain, rel=0.02)
    assert report.budget_bytes == math.ceil(report.plain_peak_bytes * percent / 100)
    assert allocator_peak(lambda: twins.step(x)) <= report.peak_bytes <= report.budget_bytes


@pytest.mark.parametrize("budget", [None, "auto", "1GiB", 1 << 30, 1e9, "100%"])
def test_ample_budget_recomputes_nothing(budget):
    _, step = compiled(budget)
    step(batch())
    assert step.report().recomputed_ops == 0
    assert "recomputed" not in step.program


def test_share_applies_to_each_shape():
    _, step = compiled("50%")
    for count in (512, 2048, 300):
        step(batch(count))
        report = step.report()
        assert 0.3 < report.measured_peak_bytes / report.plain_peak_bytes <= 0.5001


def test_min_is_small_and_recomputes():
    _, step = compiled("min")
    step.prepare(batch())
    report = step.report()
    assert report.peak_bytes < 0.3 * report.plain_peak_bytes
    assert 0 < report.recomputed_ops < 2 * (step.program.count("\n") - report.recomputed_ops)
    assert report.budget_bytes is None


@pytest.mark.parametrize("exact", [True, False])
def test_min_gives_the_same_plan_every_time(exact):
    def plan():
        model = deep()
        step = fleet.compile(lambda x: squared(model, x), model, "min", exact=exact)
        step.prepare(batch())
        return step.report().peak_bytes, step.program

    assert plan() == plan()


def test_impossible_budget_names_one_that_works():
    model, step = compiled("1KiB")
    x = batch()
    before = state_of(model)
    with pytest.raises(fleet.BudgetError, match=r"(?s)1\.0 KiB.*Live at the peak") as caught:
        step(x)
    assert_same(state_of(model), before)
    smallest = pickle.loads(pickle.dumps(caught.value)).smallest_bytes
    assert str(smallest) in str(caught.value)
    for _ in range(3):
        twins = Twins(deep, squared, smallest).train(batch, steps=3)
        assert allocator_peak(lambda twins=twins: twins.step(x)) <= smallest


def test_existing_gradients_do_not_count():
    model = mlp(width=256, depth=8)
    gradient_bytes = sum(p.nbytes for p in model.parameters())
    step = fleet.compile(lambda x: squared(model, x), model, gradient_bytes // 2)
    squared(model, rows(8, 256)).backward()
    for _ in range(3):
        step(rows(8, 256))
    assert step.report().measured_peak_bytes <= gradient_bytes // 2
    model.zero_grad()
    with pytest.raises(fleet.BudgetError, match="new gradients"):
        step(rows(8, 256))


@pytest.mark.parametrize("budget", ["lots", "-1", -1, 0, "", "0%", 0.4, math.nan, "1,5 GiB", "2 G"])
def test_bad_budget(budget):
    with pytest.raises(ValueError, match=f'memory budget "{budget}"'):
        compiled(budget)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_budget": True}, TypeError, "memory_budget"),
        ({"memory_budget": [1]}, TypeError, "memory_budget"),
        ({"verify_every": 0}, ValueError, "verify_every"),
        ({"verify_every": 1.5}, TypeError, "verify_every"),
        ({"model": "gpt2"}, TypeError, "torch.nn.Module"),
        ({"loss_fn": None}, TypeError, "callable"),
    ],
)
def test_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        fleet.compile(**{"loss_fn": squared, "model": deep(), **options})


def test_arguments_that_nest_too_deep():
    _, step = compiled(None)
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="64 levels"):
        step(endless)


def test_report_and_program_explain_the_plan():
    _, step = compiled("40%")
    with pytest.raises(RuntimeError, match="no program yet"):
        step.report()
    step(batch())
    text = str(step.report())
    for part in (
        "Budget",
        "Predicted peak",
        "Plain peak",
        "Recomputed:",
        "f32[512, 64] from",
        "allocated tensor bytes",
    ):
        assert part in text
    assert step.program.count(" recomputed") == step.report().recomputed_ops
    assert "aten::native_batch_norm_backward(" in step.program
    assert "harness.py:" in step.program


def test_steps_keep_no_tensors():
    model, step = compiled("min")
    gc.disable()
    try:
        for _ in range(3):
            x = batch()
            loss = step(x)
            seen = [weakref.ref(t.untyped_storage()) for t in (x, loss, model[0].weight.grad)]
            del x, loss
            model.zero_grad()
            assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()


def test_dying_inputs_are_reused():
    weight = torch.nn.Linear(1, 1)
    step = fleet.compile(lambda x: (x * 2).sin().add(1).exp().sum() * weight.bias.sum(), weight)
    x = torch.randn(1 << 16)
    step(x)
    step(x)
    assert allocator_peak(lambda: step(x)) < 1.1 * x.nbytes
