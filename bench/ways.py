"""The ways to run a workload's step: PyTorch's own, and refleet's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

import refleet
from workloads import Workload

MICRO_BATCHES = 4
KEPT_BY_SELECTIVE = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.convolution.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
]

BY_HAND: dict[str, Callable[..., Any]] = {
    "checkpoint": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "checkpoint-reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "recompute": refleet.recompute,
    "recompute-reentrant": functools.partial(refleet.recompute, use_reentrant=True),
}


def _by_position(way: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    """Binds keyword arguments to the block, since torch's reentrant mode accepts none."""
    return way(functools.partial(block, **kwargs), *args)


def _wrap(blocks: list[torch.nn.Module], way: Callable[..., Any]) -> None:
    for block in blocks:
        block.forward = functools.partial(_by_position, way, block.forward)


def checkpoint_blocks(blocks: list[torch.nn.Module]) -> None:
    _wrap(blocks, BY_HAND["checkpoint"])


def checkpoint_selectively(blocks: list[torch.nn.Module]) -> None:
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, KEPT_BY_SELECTIVE)
    _wrap(blocks, functools.partial(BY_HAND["checkpoint"], context_fn=contexts))


def _in_micro_batches(workload: Workload, *batch: torch.Tensor) -> None:
    for part in zip(*(tensor.chunk(MICRO_BATCHES) for tensor in batch), strict=True):
        torch.autograd.backward(workload.loss(*part) / MICRO_BATCHES)


@dataclasses.dataclass(frozen=True)
class InScope:
    loss: Callable[..., torch.Tensor]
    budget: refleet.MemoryBudget

    def __call__(self, *batch: torch.Tensor) -> None:
        with self.budget:
            torch.autograd.backward(self.loss(*batch))


def make_step(workload: Workload, way: str) -> Callable[..., object]:
    """Returns a function that runs the workload's forward and backward in this way.

    `way` is "eager", one of BY_HAND, "half", "selective", "transformers", "micro-batches",
    "inductor=SHARE", "scope=BUDGET" for memory_budget(), "attach=BUDGET" and "inexact=BUDGET" for
    attach() and compile() with exact=False, or a bare budget for compile() with exact=True.
    """
    kind, _, setting = way.partition("=")
    loss = workload.loss
    if kind in BY_HAND:
        _wrap(workload.blocks, BY_HAND[kind])
    elif kind == "half":
        checkpoint_blocks(workload.blocks[: len(workload.blocks) // 2])
    elif kind == "selective":
        checkpoint_selectively(workload.blocks)
    elif kind == "transformers":
        model: Any = workload.model
        model.gradient_checkpointing_enable()
    elif kind == "micro-batches":
        return functools.partial(_in_micro_batches, workload)
    elif kind == "scope":
        return InScope(loss, refleet.memory_budget(setting))
    elif kind == "attach":
        refleet.attach(workload.model, setting, exact=False)
    elif kind == "inductor":
        loss = torch.compile(loss)
        from torch._functorch import config

        config.activation_memory_budget = float(setting)
    elif kind != "eager":
        return refleet.compile(loss, workload.model, setting or way, exact=kind != "inexact")
    return lambda *batch: torch.autograd.backward(loss(*batch))
