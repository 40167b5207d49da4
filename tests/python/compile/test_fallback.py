"""compile() falls back to the eager budget, and a strategy's budget works in eager mode."""

import copy
import functools
import warnings

import pytest
import torch

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, mlp, rows, seed_all, squared, state_of
from rank_pool import on_ranks
from refused_steps import REFUSED_AT_ONCE
from training import optimize


@pytest.mark.parametrize("name", sorted(set(REFUSED_AT_ONCE) - {"subclass"}))
def test_what_a_program_refuses_runs_with_one_warning(name):
    head, cause = REFUSED_AT_ONCE[name]
    model = mlp(depth=8)
    plain = copy.deepcopy(model)
    step = fleet.compile(lambda x: head(model(x), x), model, "60%")
    with pytest.warns(RuntimeWarning, match=f"run eagerly.*{cause}") as caught:
        for seed, x in enumerate([rows() for _ in range(3)]):
            seed_all(seed)
            expected = head(plain(x), x)
            expected.backward()
            wanted = state_of(plain)
            seed_all(seed)
            result = step(x)
            assert_same((result, state_of(model)), (expected, wanted))
            assert not result.requires_grad
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert step.report().recomputed_ops > 0


def unsettled(model, x):
    loss = squared(model, x)
    return loss, {"logged": loss.item(), "rows": x[:2] * loss.item()}


def test_guards_that_never_settle_fall_back_midway_until_a_reset():
    model = mlp(depth=8)
    plain = copy.deepcopy(model)
    step = fleet.compile(functools.partial(unsettled, model), model, "50%")
    with pytest.warns(RuntimeWarning, match="do not settle"):
        for seed, x in enumerate([rows(1024) for _ in range(9)]):
            torch.manual_seed(seed)
            expected = unsettled(plain, x)
            expected[0].backward()
            wanted = state_of(plain)
            torch.manual_seed(seed)
            assert_same((step(x), state_of(model)), (expected, wanted))
    with pytest.raises(RuntimeError, match=r"runs eagerly.*do not settle"):
        _ = step.program
    step.reset()
    step(rows())
    assert "aten::addmm" in step.program


def test_marks_that_would_be_lost_forbid_the_fallback():
    model, strategy = mlp(), fleet.DistributedStrategy()
    strategy.recompute, strategy.recompute_configs = True, {"checkpoints": ["3"]}
    with pytest.raises(fleet.CaptureError):
        fleet.compile(lambda x: model(x).sum() * x.tolist()[0][0], model, strategy=strategy)(rows())


def bypassing(model, x):
    return squared(model, x) * abs(x[0].tolist()[0])


@pytest.mark.parametrize("way", ["eager", "backward inside autocast", "compile"])
@on_ranks(2)
def test_with_an_optimizer(world, way):
    switches = {"amp": {"init_loss_scaling": 8}, "gradient_merge": {"k_steps": 2}}
    model = mlp(depth=8)
    plain = copy.deepcopy(model)
    limit = 800 << 10
    optimizer = optimize(model, world, recompute={"memory_budget": limit}, **switches)
    reference = optimize(plain, world, **switches)

    def eager(optimizer, model, x):
        with optimizer.autocast():
            loss = bypassing(model, x)
            if way == "backward inside autocast":
                optimizer.backward(loss)
        if way != "backward inside autocast":
            optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    step = functools.partial(eager, optimizer, model)
    if way == "compile":
        step = fleet.compile(functools.partial(bypassing, model), model, optimizer=optimizer)
    warnings.filterwarnings("ignore", "the step will run eagerly")
    torch.manual_seed(world.rank)
    for seed, x in enumerate([rows(1024) for _ in range(5)]):
        torch.manual_seed(seed)
        plain_peak = allocator_peak(functools.partial(eager, reference, plain, x))
        wanted = state_of(plain)
        torch.manual_seed(seed)
        peak = allocator_peak(functools.partial(step, x))
        assert_same(state_of(model), wanted)
    assert peak <= limit < 0.6 * plain_peak
    assert (step if way == "compile" else optimizer).report().recomputed_ops > 0


def test_a_strategys_budget_needs_the_optimizers_own_forward_and_backward():
    model = mlp()
    optimizer = optimize(model, recompute={"memory_budget": "1GiB"})
    with pytest.raises(ValueError, match="has not seen forward"):
        optimizer.minimize(squared(model, rows()))
    with optimizer.autocast():
        loss = squared(model, rows())
    loss.backward()
    with pytest.raises(RuntimeError, match="the memory budget needs the loss"):
        optimizer.step()


def test_a_strategys_budget_that_cannot_be_kept_updates_nothing():
    model = mlp(depth=8)
    optimizer = optimize(model, recompute={"memory_budget": 1000})
    weights = state_of(model)["weights"]
    with optimizer.autocast():
        loss = squared(model, rows())
    with pytest.raises(fleet.BudgetError):
        optimizer.minimize(loss)
    assert_same(state_of(model)["weights"], weights)
    assert model[0].weight.grad is None


def test_ctrl_c_while_a_failed_step_is_cleaned_up(monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    model = mlp()
    step = fleet.compile(functools.partial(bypassing, model), model, 1)
    with pytest.warns(RuntimeWarning, match="run eagerly"), pytest.raises(fleet.BudgetError):
        step(rows())
    monkeypatch.setattr("refleet._compile.capture.EagerCall.abandon", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step(rows())
