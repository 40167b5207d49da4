"""The eager budget on a device, against plain PyTorch there."""

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from devices import DEVICE, accelerator, device_peak
from dynamic_models import DYNAMIC
from harness import assert_same, mlp, rows, seed_all, squared, state_of
from scopes import ScopeTwins, train_step
from training import optimize

pytestmark = [
    pytest.mark.device,
    pytest.mark.usefixtures("deterministic"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


def deep_mlp():
    return mlp(depth=8).to(DEVICE)


def batches(count=3):
    return [rows(1024).to(DEVICE) for _ in range(count)]


def twins_of(step, budget=0.5, make_model=deep_mlp, data=None):
    data = data or batches()
    # A library's first use takes a workspace, which is no part of a step's peak.
    step(make_model(), data[0])
    return ScopeTwins(make_model, step, data, budget, device_peak)


@pytest.mark.parametrize("budget", [0.5, "50%", "min"])
def test_equals_plain_and_keeps_the_budget(budget):
    twins = twins_of(train_step(squared), budget, data=batches(4))
    for report, plain_peak in zip(twins.train(), twins.plain_peaks, strict=True):
        assert report.recomputed_ops > 0
        assert report.peak_bytes <= 0.51 * plain_peak
        assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.03)


@pytest.mark.parametrize("name", ["mixtral", "new lengths"])
def test_models_that_no_program_can_follow(name):
    make_model, loss_fn, make_batch = DYNAMIC[name]
    data = [{key: t.to(DEVICE) for key, t in make_batch(n).items()} for n in range(3)]
    twins = twins_of(train_step(loss_fn), 0.6, lambda: make_model().to(DEVICE), data)
    assert twins.train()[0].recomputed_ops > 0


def test_autocast_and_a_gradient_scaler():
    def step(model, x):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=64)
        with torch.autocast(DEVICE, torch.float16):
            loss = squared(model, x)
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return loss.detach()

    assert twins_of(step, 0.6).train()[0].recomputed_ops > 0


def test_the_first_step_evicts_enough_for_a_result_far_larger_than_its_operands():
    def make_model():
        return deep_mlp().append(torch.nn.Linear(32, 256, device=DEVICE))

    def loss_fn(model, x):
        return model(x).mean()

    first = twins_of(train_step(loss_fn), 0.7, make_model).train()[0]
    assert first.peak_bytes <= first.budget_bytes


def test_around_offloaded_regions(region):
    def loss_fn(model, x):
        return squared(model[24:], region(model[20:24], model[:20](x), offload_indices=[0]))

    assert all(report.recomputed_ops > 0 for report in twins_of(train_step(loss_fn), 0.6).train())


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_value_that_goes_through_the_host(non_blocking):
    def loss_fn(model, x):
        for first in range(0, len(model), 8):
            x = model[first : first + 8](x)
            mean = x.detach().mean(0).to("cpu", non_blocking=non_blocking)
            accelerator.synchronize()
            x = x - F.dropout(mean, 0.5).pin_memory().to(DEVICE, non_blocking=non_blocking)
        return x.square().mean()

    assert all(report.recomputed_ops > 0 for report in twins_of(train_step(loss_fn)).train())


def test_a_refusal_names_a_budget_that_works():
    twins = twins_of(train_step(squared))
    with pytest.raises(fleet.BudgetError) as refusal:
        twins.train("64KiB")
    twins.train(refusal.value.smallest_bytes)


def test_compile_falls_back_to_it():
    def loss_fn(model, x):
        return squared(model, x) * x[0].cpu().numpy().max()

    twins = twins_of(train_step(loss_fn))
    seed_all(0)
    model = deep_mlp()
    step = fleet.compile(lambda x: loss_fn(model, x), model, twins.limit)
    seed_all(0)
    with pytest.warns(RuntimeWarning, match="run eagerly"):
        loss = step(twins.batches[0])
    assert_same((loss, state_of(model)), twins.expected[0])
    assert step.report().measured_peak_bytes <= twins.limit


def test_a_strategys_budget_in_eager_mode():
    def train(**switches):
        seed_all(0)
        model = deep_mlp()
        optimizer = optimize(model, **switches)

        def step(x):
            with optimizer.autocast():
                loss = squared(model, x)
            optimizer.minimize(loss)

        peaks = [device_peak(lambda x=x: step(x)) for x in batches()]
        return state_of(model), peaks[-1]

    expected, plain_peak = train()
    found, peak = train(recompute={"memory_budget": plain_peak // 2})
    assert_same(found, expected)
    assert peak <= plain_peak // 2
