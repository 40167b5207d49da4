"""Models that no program can follow, at half their plain peak from the very first step."""

import copy

import pytest
import torch
import torch.utils.checkpoint
import transformers as hf
from torch import nn
from torch.nn.utils import rnn

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, mlp, rows, squared, state_of
from ranks import on_ranks, process_group
from scopes import ScopeTwins, train_step
from test_architectures import ARCHITECTURES, DECODER, SEQ2SEQ, TEXT, VOCABULARY, loss

DEEP = {"num_hidden_layers": 6, "use_cache": False}


def tokens(length=64):
    ids = torch.randint(3, VOCABULARY, (8, length))
    return {"input_ids": ids, "labels": ids}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | DEEP, attention_dropout=0.1))


def mixtral():
    config = hf.MixtralConfig(**DECODER | DEEP, num_local_experts=4, experts_implementation="eager")
    return hf.MixtralForCausalLM(config)


def bart():
    layers = {"encoder_layers": 6, "decoder_layers": 4, "use_cache": False}
    drops = {"encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3}
    return hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ | layers | drops))


def wav2vec2():
    config = hf.Wav2Vec2Config(
        **TEXT | {"num_hidden_layers": 6},
        conv_dim=(16, 16),
        conv_stride=(4, 4),
        conv_kernel=(8, 4),
        num_conv_pos_embeddings=16,
        mask_time_prob=0.3,
    )
    return hf.Wav2Vec2ForCTC(config)


def speech(_):
    labels = torch.randint(1, VOCABULARY, (4, 12))
    labels[1, 7:] = -100
    return {"input_values": torch.randn(4, 2000), "labels": labels}


def packed_loss(model, batch):
    x, lengths = batch
    output, _ = model(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return rnn.pad_packed_sequence(output)[0].square().mean()


DYNAMIC = {
    "mixtral": (mixtral, loss, lambda _: tokens()),
    "bart": (bart, loss, lambda _: tokens()),
    "wav2vec2": (wav2vec2, loss, speech),
    "packed lstm": (
        lambda: nn.LSTM(32, 32, num_layers=4, dropout=0.1),
        packed_loss,
        lambda _: (torch.randn(24, 64, 32), torch.randint(8, 25, (64,))),
    ),
    "new lengths": (llama, loss, lambda number: tokens((56, 48, 64, 40, 60)[number])),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_half_the_plain_peak(name):
    make_model, loss_fn, make_batch = DYNAMIC[name]
    twins = ScopeTwins(make_model, train_step(loss_fn), [make_batch(n) for n in range(5)])
    reports = twins.train()
    assert reports[0].recomputed_ops > 0
    for report, plain_peak in zip(reports, twins.plain_peaks, strict=True):
        assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.03)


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


@pytest.mark.parametrize("bucket_view", [False, True])
@on_ranks(2)
def test_under_pytorchs_ddp(world, bucket_view):
    def make_model():
        return nn.parallel.DistributedDataParallel(
            mlp(depth=8), process_group=process_group(world), gradient_as_bucket_view=bucket_view
        )

    torch.manual_seed(world.rank)
    twins = ScopeTwins(make_model, train_step(squared), [rows(1024) for _ in range(4)])
    # Gloo's thread may be the one that frees the broadcast buffers.
    assert all(report.recomputed_ops > 0 for report in twins.train(unseen_bytes=4096))
