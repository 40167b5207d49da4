"""Small versions of transformers' architectures."""

import pytest
import torch
import transformers as hf

from harness import Twins

hf.logging.set_verbosity_error()

VOCABULARY = 96
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**LAYERS, "intermediate_size": 64}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
DECODER = {**TEXT, "num_key_value_heads": 2, "pad_token_id": 0}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}


def tokens():
    ids = torch.randint(3, VOCABULARY, (4, 40))
    return {"input_ids": ids, "labels": ids}


def padded_tokens():
    batch = tokens()
    lengths = torch.tensor([[40], [31], [int(torch.randint(5, 30, ()))], [12]])
    return batch | {"attention_mask": (torch.arange(40) < lengths).long()}


def images():
    return {"pixel_values": torch.randn(32, 3, 32, 32), "labels": torch.randint(2, (32,))}


def gpt2(**options):
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=VOCABULARY, **options)
    return hf.GPT2LMHeadModel(config)


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **options))


ARCHITECTURES = {
    "gpt2": (gpt2, padded_tokens),
    "llama-eager": (lambda: llama(attn_implementation="eager"), padded_tokens),
    "llama-bfloat16": (lambda: llama(attention_dropout=0.1).bfloat16(), tokens),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)), tokens),
    "gemma2": (lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8)), tokens),
    "neox": (lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)), tokens),
    "bloom": (
        lambda: hf.BloomForCausalLM(
            hf.BloomConfig(vocab_size=VOCABULARY, hidden_size=32, n_head=4)
        ),
        padded_tokens,
    ),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), padded_tokens),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), tokens),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=32,
                d_kv=8,
                d_ff=64,
                num_layers=2,
                decoder_start_token_id=0,
            )
        ),
        padded_tokens,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=32, patch_size=4)),
        images,
    ),
    "swin": (
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(
                image_size=32, patch_size=2, embed_dim=16, depths=[2], num_heads=[2], window_size=4
            )
        ),
        images,
    ),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 2])
        ),
        images,
    ),
    "mobilenet": (
        lambda: hf.MobileNetV1ForImageClassification(hf.MobileNetV1Config(depth_multiplier=0.25)),
        images,
    ),
}


def loss(model, batch):
    return model(**batch).loss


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


def test_spec_augment_is_refused():
    def make_model():
        config = hf.Wav2Vec2Config(
            **TEXT, conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 4), mask_time_prob=0.3
        )
        return hf.Wav2Vec2Model(config)

    Twins(make_model, lambda model, x: model(x)[0].square().mean()).assert_refused(
        lambda: torch.randn(2, 1000), "NumPy's random generator"
    )
