"""Small versions of transformers' architectures, and batches for them."""

import torch
import transformers as hf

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


def without_repeated_blocks(model):
    """Keeps the first of each pair of equal blocks. Planning takes time for every op."""
    for blocks in list(model.modules()):
        if (
            isinstance(blocks, torch.nn.ModuleList)
            and [*map(type, blocks)] == [type(blocks[0])] * 2
        ):
            del blocks[1]
    return model
