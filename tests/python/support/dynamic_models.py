"""Models whose ops change from step to step, so that no program can follow them."""

import torch
import transformers as hf
from torch import nn
from torch.nn.utils import rnn

from architectures import DECODER, SEQ2SEQ, TEXT, VOCABULARY, loss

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
