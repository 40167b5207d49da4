"""The GPU benchmark's ways to run a step. All use one copy of the weights."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import refleet
import ways
import workloads
from gpu_parts import ATTACH, EXACT, is_ours

Step = Callable[..., torch.Tensor]


def with_own_modules(workload: workloads.Workload, name: str, small: bool) -> workloads.Workload:
    """Copies the modules, so that a way may patch them, but shares the weights and buffers."""
    copy = workloads.build(name, "meta", small)
    for ours, theirs in zip(copy.model.modules(), workload.model.modules(), strict=True):
        ours._parameters.update(theirs._parameters)
        ours._buffers.update(theirs._buffers)
    return dataclasses.replace(copy, device=workload.device)


def _apply_liger(model: torch.nn.Module) -> Callable[[], Any]:
    """Applies Liger Kernel to the model, and returns a context manager to run its steps in.

    Liger also patches transformers globally. That would affect the other ways, so those patches
    apply only inside the context.
    """
    liger = importlib.import_module("liger_kernel.transformers")
    module = importlib.import_module(type(model).__module__)
    before = dict(vars(module))
    try:
        liger.apply_liger_kernel_to_llama(model=model)
        patches = {name: value for name, value in vars(module).items() if value is not before[name]}
    finally:
        vars(module).update(before)
    return functools.partial(mock.patch.multiple, module, **patches)


def make_step(workload: workloads.Workload, way: str) -> Step:
    """Returns a function that runs forward and backward in this way, and returns the loss."""
    kind, _, budget = way.partition("=")
    if kind == ATTACH:
        refleet.attach(workload.model, None if budget == "none" else budget, exact=False)
    elif is_ours(way):
        return refleet.compile(
            workload.loss,
            workload.model,
            None if budget == "none" else budget,
            exact=kind == EXACT,
            fallback=False,
        )
    patched = _apply_liger(workload.model) if kind.startswith("liger") else contextlib.nullcontext
    if kind in ("checkpoint", "liger-checkpoint"):
        ways.checkpoint_blocks(workload.blocks)
    elif kind == "selective":
        ways.checkpoint_selectively(workload.blocks)
    loss_fn = torch.compile(workload.loss) if kind == "compile" else workload.loss

    def step(*batch: torch.Tensor) -> torch.Tensor:
        with patched():
            loss = loss_fn(*batch)
            torch.autograd.backward(loss)
        return loss.detach()

    return step
