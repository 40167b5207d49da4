"""Attaches a budget to modules, in any loop that calls backward itself."""

import functools
import sys
import traceback
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from refleet._attach import running
from refleet._attach.adapter import Adapter, Removable, require_supported
from refleet._attach.call import Budgets, Call, tensors_in
from refleet._recompute.key_value_caches import is_part_of_cache
from refleet._support import user_code
from refleet._support.param_groups import parameters_of

_MODULE_CALL = Module._call_impl.__code__

_never_called: "weakref.WeakSet[ModuleAdapter]" = weakref.WeakSet()


class ModuleAdapter(Adapter):
    def __init__(self, models: list[Module], budgets: Budgets) -> None:
        if not models:
            raise ValueError("attach needs at least one module")
        for model in models:
            _require_forward_with_hooks(model)
            require_supported(model, budgets)
        # DDP's own forward allocates its buckets, which are no part of a step.
        is_ddp = torch.nn.parallel.DistributedDataParallel
        inner = (model.module if isinstance(model, is_ddp) else model for model in models)
        super().__init__(list(dict.fromkeys(inner)), budgets)
        budgets.models = self.targets

    def install(self) -> Iterator[Removable]:
        _watch_optimizers()
        _never_called.add(self)
        for model in self.targets:
            yield model.register_forward_pre_hook(Hook(self.begin), prepend=True, with_kwargs=True)
            yield model.register_forward_hook(Hook(self.end), always_call=True)

    def detach(self) -> None:
        _never_called.discard(self)
        super().detach()

    def begin(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _never_called.discard(self)
        is_training: bool | None = torch.is_grad_enabled() and any(
            tensor.requires_grad
            for tensors in (model.parameters(), tensors_in((args, kwargs)))
            for tensor in tensors
        )
        # A forward for each token of a generated text would only be slowed.
        if not is_training and any(map(is_part_of_cache, (*args, *kwargs.values()))):
            is_training = None
        Call(self.budgets, [model], is_training, _frame_of_call(model))

    def end(self, model: Module, args: object, result: object) -> None:
        calls = running.running_calls()
        if calls and (call := calls[-1]).budgets is self.budgets and call.models[0] is model:
            error = sys.exception()
            call.finish(result) if error is call.earlier_error else call.fail(error)


class Hook:
    """A module's hook that does nothing in a copy or a pickle. Pickles hold this class's name."""

    _is_opaque_to_guards = True

    def __init__(self, function: Any = None) -> None:
        self._function = function and torch.compiler.disable(function)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)


def _require_forward_with_hooks(model: Module) -> None:
    name = type(model).__name__
    if any(base.__name__ == "LightningModule" for base in type(model).__mro__):
        raise TypeError(
            f"{name} is a LightningModule, whose steps need not call its forward. Attach the "
            "Trainer instead."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a scripted module takes no hooks. Attach a module that calls it.")
    if type(model).forward is Module.forward and "forward" not in vars(model):
        raise TypeError(f"a {name} has no forward. Attach a list of the modules inside it.")


def _frame_of_call(model: Module) -> types.FrameType | None:
    """None if torch.compile has replaced the frame."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _MODULE_CALL:
            return frame if frame.f_locals["self"] is model else None
    return None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_warn_if_bypassed)


def _warn_if_bypassed(optimizer: object, args: object, kwargs: object) -> None:
    """Weights that have new gradients, though their module was never called, had no budget."""
    if torch.compiler.is_compiling() or not isinstance(optimizer, torch.optim.Optimizer):
        return
    for adapter in list(_never_called):
        weights = {id(weight) for model in adapter.targets for weight in model.parameters()}
        updated = parameters_of(optimizer)
        if any(weight.grad is not None and id(weight) in weights for weight in updated):
            _never_called.discard(adapter)
            user_code.warn(
                f"the attached {type(adapter.targets[0]).__name__} is being trained with no "
                "memory budget, since it has not been called. Call it as `model(...)`, or attach "
                "the modules that you do call."
            )
