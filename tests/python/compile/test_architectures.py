"""Compiled steps of transformers' architectures, against plain PyTorch."""

import numpy as np
import pytest
import torch
import transformers as hf

from architectures import (
    ARCHITECTURES,
    DECODER,
    SEQ2SEQ,
    TEXT,
    gpt2,
    llama,
    loss,
    padded_tokens,
    tokens,
)
from harness import Twins


@pytest.mark.parametrize("budget", [None, "80%", "min"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_equals_plain(name, budget):
    make_model, make_batch = ARCHITECTURES[name]
    report = Twins(make_model, loss, budget).train(make_batch).step.report()
    if budget is None:
        assert report.recomputed_ops == 0
    else:
        assert report.measured_peak_bytes <= 0.8 * report.plain_peak_bytes + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing(reentrant, budget):
    def make_model():
        model = gpt2(use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    Twins(make_model, loss, budget).train(tokens)


def test_padded_and_unpadded_batches_each_get_a_program(budget):
    twins = Twins(llama, loss, budget)
    programs = set()
    for number in range(16):
        batch = padded_tokens()
        if number % 2:
            batch["attention_mask"].fill_(1)
        twins.check_step(batch)
        programs.add(twins.step.program)
        twins.update()
    assert len(programs) == 2


def test_layer_drop_never_settles():
    def make_model():
        config = SEQ2SEQ | {"encoder_layers": 8, "encoder_layerdrop": 0.5}
        return hf.BartForConditionalGeneration(hf.BartConfig(**config))

    Twins(make_model, loss).assert_refused(tokens, r"do not settle.*modeling_bart\.py", steps=12)


def test_eager_experts_are_refused():
    def make_model():
        return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, experts_implementation="eager"))

    Twins(make_model, loss).assert_refused(tokens, r"modeling_mixtral\.py", steps=12)


def test_spec_augment_needs_the_check_at_every_step():
    def make_model():
        config = hf.Wav2Vec2Config(
            **TEXT, conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 4), mask_time_prob=0.3
        )
        return hf.Wav2Vec2Model(config)

    def loss_of(model, x):
        return model(x)[0].square().mean()

    Twins(make_model, loss_of, verify_every=100).assert_refused(
        lambda: torch.randn(2, 1000), "NumPy's random generator"
    )

    def seeded_loss_of(model, x, seed):
        np.random.seed(seed)
        return loss_of(model, x)

    twins = Twins(make_model, seeded_loss_of)
    for seed in range(3):
        twins.check_step(torch.randn(2, 1000), seed)
