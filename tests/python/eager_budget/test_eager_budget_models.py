"""Models that no program can follow, at half their plain peak from the very first step."""

import copy

import pytest
import torch
import torch.utils.checkpoint
import transformers as hf

import refleet as fleet
from allocations import allocator_peak
from architectures import ARCHITECTURES, VOCABULARY, loss
from dynamic_models import DYNAMIC, llama, tokens
from harness import assert_same, mlp, rows, state_of
from scopes import ScopeTwins, train_step


@pytest.mark.parametrize("name", DYNAMIC)
def test_half_the_plain_peak(name):
    make_model, loss_fn, make_batch = DYNAMIC[name]
    twins = ScopeTwins(make_model, train_step(loss_fn), [make_batch(n) for n in range(5)])
    reports = twins.train()
    assert reports[0].recomputed_ops > 0
    for report, plain_peak in zip(reports, twins.plain_peaks, strict=True):
        assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.03)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures_at_their_smallest(name):
    make_model, make_batch = ARCHITECTURES[name]
    reports = ScopeTwins(make_model, train_step(loss), [make_batch() for _ in "ab"], "min").train()
    assert all(report.peak_bytes < 0.85 * report.plain_peak_bytes for report in reports)


def test_autocast_and_a_gradient_scaler():
    def step(model, batch):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        with torch.autocast("cpu", torch.float16):
            result = loss(model, batch)
        scaler.scale(result).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return result.detach()

    assert ScopeTwins(llama, step, [tokens() for _ in range(3)]).train()[0].recomputed_ops > 0


@pytest.mark.parametrize("library", [fleet.recompute, torch.utils.checkpoint.checkpoint])
def test_around_recomputed_regions(library, reentrant):
    def loss_fn(model, x):
        x = model[:16](x)
        for first in (16, 24):
            x = library(model[first : first + 4], x, use_reentrant=reentrant)
            x = model[first + 4 : first + 8](x)
        return x.square().mean()

    twins = ScopeTwins(
        lambda: mlp(depth=8), train_step(loss_fn), [rows(1024) for _ in range(3)], 0.6
    )
    assert all(report.recomputed_ops > 0 for report in twins.train())


@pytest.mark.parametrize("around", ["each step", "train()"])
def test_inside_transformers_trainer(around, tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, VOCABULARY, (48, 64))]
    options = hf.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
    )
    plain = llama()
    model = copy.deepcopy(plain)
    limit = allocator_peak(lambda: loss(plain, tokens()).backward()) // 2
    budget, peaks = fleet.memory_budget(limit), []

    class Limited(hf.Trainer):
        def training_step(self, *args, **kwargs):
            def step():
                with budget:
                    peaks.append(hf.Trainer.training_step(self, *args, **kwargs))

            peaks.append(allocator_peak(step))
            return peaks.pop(-2)

    hf.Trainer(plain, options, train_dataset=data).train()
    expected = state_of(plain)
    if around == "each step":
        Limited(model, options, train_dataset=data).train()
        assert len(peaks) == 6 and max(peaks) <= limit
    else:
        with budget:
            hf.Trainer(model, options, train_dataset=data).train()
    assert_same(state_of(model), expected)
    assert budget.report().recomputed_ops > 0
