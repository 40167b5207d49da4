"""Attaches a budget to transformers' Trainer and its subclasses, such as TRL's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from refleet import _native
from refleet._attach import trl_head
from refleet._attach.adapter import (
    Adapter,
    Removable,
    refuse_data_parallel,
    refuse_deepspeed,
    require_supported,
)
from refleet._attach.call import Budgets, rebuild_buckets, run_outside, run_within
from refleet._support.patches import Method, replaced

_TRL_OFFLOADING = "maybe_activation_offload_context"


def _trainer_class() -> Any:
    return getattr(sys.modules.get("transformers.trainer"), "Trainer", ())


def is_transformers_trainer(target: object) -> bool:
    return isinstance(target, _trainer_class())


class TransformersAdapter(Adapter):
    def __init__(self, trainer: Any, budgets: Budgets) -> None:
        if trainer.is_deepspeed_enabled:
            refuse_deepspeed()
        is_second_fsdp = getattr(trainer.accelerator, "is_fsdp2", False) and budgets.job is None
        if (trainer.is_fsdp_enabled or trainer.args.fsdp) and not is_second_fsdp:
            _native.refuse_fsdp()
        if trainer.args.n_gpu > 1:
            refuse_data_parallel()
        require_supported(trainer.model, budgets)
        super().__init__([trainer], budgets)
        self._trainer = trainer

    def install(self) -> Iterator[Removable]:
        trainer = self._trainer
        yield Method.install(trainer, "training_step", functools.partial(self.run, True))
        yield Method.install(trainer, "prediction_step", functools.partial(self.run, False))
        if self.budgets.job is not None:
            load = functools.partial(
                self.budgets.load, functools.partial(getattr, trainer.args, "device")
            )
            yield Method.install(trainer, "_load_optimizer_and_scheduler", load)
        # The base class only moves the batch there, but GRPO generates and scores its samples.
        if type(trainer)._prepare_inputs is not _trainer_class()._prepare_inputs:
            yield Method.install(trainer, "_prepare_inputs", run_outside)

    def run(self, is_training: bool, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with contextlib.ExitStack() as changes:
            if is_training:
                rebuild_buckets(trainer.model_wrapped)
            if getattr(trainer.args, "activation_offloading", False):
                changes.enter_context(replaced(trainer, _TRL_OFFLOADING, contextlib.nullcontext()))
                self.budgets.say_once("refleet takes over from TRL's activation offloading.")
            if not self.budgets.exact:
                changes.enter_context(trl_head.fitted(self.budgets, trainer.args.device))
            run = functools.partial(step, *args, **kwargs)
            return run_within(self.budgets, [trainer.model], is_training, run)
