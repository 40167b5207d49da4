"""The benchmark's models: transformers' classes with random weights, in training mode."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers

Batch = tuple[torch.Tensor, ...]

VOCABULARY = 8192
LABELS = 100
# On an accelerator the CPU's batches would time little but the launching of kernels.
DEVICE_BATCH_FACTOR = 16


@dataclasses.dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    # The repeated blocks that a user would checkpoint.
    blocks: list[torch.nn.Module]
    loss: Callable[..., torch.Tensor]
    # Takes a generator, the number of samples, and the length of a sequence or of an image's side.
    make_batch: Callable[[torch.Generator, int, int], Batch]
    samples: int
    length: int
    device: str = "cpu"

    def batch(self, seed: int, length: int | None = None) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        batch = self.make_batch(generator, self.samples, length or self.length)
        return tuple(tensor.to(self.device) for tensor in batch)


def _language_model(model: Any, blocks: torch.nn.ModuleList) -> Workload:
    def loss(tokens: torch.Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def make_batch(generator: torch.Generator, samples: int, length: int) -> Batch:
        return (torch.randint(VOCABULARY, (samples, length), generator=generator),)

    return Workload(model, list(blocks), loss, make_batch, 4, 512)


def _gpt2(library: Any) -> Workload:
    config = library.GPT2Config(n_layer=6, n_embd=256, n_head=4, vocab_size=VOCABULARY)
    model = library.GPT2LMHeadModel(config)
    return _language_model(model, model.transformer.h)


def _pretrained_gpt2(library: Any) -> Workload:
    model = library.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    return dataclasses.replace(_language_model(model, model.transformer.h), samples=1, length=1024)


def _llama(library: Any) -> Workload:
    config = library.LlamaConfig(
        max_position_embeddings=4096,
        num_hidden_layers=6,
        hidden_size=256,
        intermediate_size=704,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
    )
    model = library.LlamaForCausalLM(config)
    return _language_model(model, model.model.layers)


def _long_llama(library: Any) -> Workload:
    return dataclasses.replace(_llama(library), samples=1, length=4096)


def _bert(library: Any) -> Workload:
    config = library.BertConfig(
        num_hidden_layers=6,
        hidden_size=256,
        intermediate_size=1024,
        num_attention_heads=4,
        vocab_size=VOCABULARY,
    )
    model = library.BertForMaskedLM(config)
    return _language_model(model, model.bert.encoder.layer)


def _resnet50(library: Any) -> Workload:
    model = library.ResNetForImageClassification(library.ResNetConfig(num_labels=LABELS))

    def loss(images: torch.Tensor, labels: torch.Tensor) -> Any:
        return model(pixel_values=images, labels=labels).loss

    def make_batch(generator: torch.Generator, samples: int, side: int) -> Batch:
        images = torch.randn(samples, 3, side, side, generator=generator)
        return images, torch.randint(LABELS, (samples,), generator=generator)

    blocks = [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
    return Workload(model, blocks, loss, make_batch, 16, 128)


_BUILDERS = {"llama": _llama, "gpt2": _gpt2, "resnet50": _resnet50}
NAMES = tuple(_BUILDERS)
# Nothing was tuned on these.
_BUILDERS |= {"llama-4096": _long_llama, "bert": _bert, "pretrained-gpt2": _pretrained_gpt2}


def build(name: str, device: str = "cpu") -> Workload:
    """The same weights at every call. A name that ends in "*N" has N times the samples."""
    name, _, times = name.partition("*")
    library: Any = transformers
    library.logging.set_verbosity_error()
    torch.manual_seed(0)
    workload = _BUILDERS[name](library)
    workload.model.to(device).train()
    factor = int(times or 1) * (1 if device == "cpu" else DEVICE_BATCH_FACTOR)
    return dataclasses.replace(workload, samples=workload.samples * factor, device=device)
