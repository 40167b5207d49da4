"""What FSDP2 keeps from one call to the next, which a distributed optimizer must not miss."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from refleet._support.autograd import is_backward_running
from refleet._support.patches import Method


def recover_in_forward(models: list[Module]) -> None:
    """For a plain backward, whose failure the optimizer does not see."""
    for model in models:
        if hasattr(model, "_get_fsdp_state") and _recover not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_recover, prepend=True)


def keep_in_place(models: list[Module], optimizer: object) -> None:
    """torch swaps every DTensor in `model.to()`, which fails while the core holds one."""
    for model in models:
        if hasattr(model, "_get_fsdp_state"):
            guard = Method.install(model, "_apply", functools.partial(_require_no_change, model))
            weakref.finalize(optimizer, guard.remove)


def forget_failed_backward(models: list[Module]) -> None:
    """FSDP2 would otherwise never end a backward again."""
    for model in models:
        if reset := getattr(model, "reset_iter_state", None):
            # It refuses a module that is not the outermost one under FSDP2.
            with contextlib.suppress(RuntimeError):
                reset()
    # The next backward would add these to its own.
    for group in _parameter_groups(models):
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def reshard(models: list[Module]) -> None:
    """After an update, a forward would go on using the weights that are still gathered."""
    for group in _parameter_groups(models):
        group.reshard()


def wait_for_reduction(models: list[Module]) -> None:
    """After `set_is_last_backward(False)`, another stream may still be writing `.grad`."""
    for group in _parameter_groups(models):
        _wait_for(group)


def require_reduced(models: list[Module]) -> None:
    for group in _parameter_groups(models):
        _wait_for(group)
        if group._partial_reduce_output is not None or any(map(_has_gradient, group.fsdp_params)):
            raise RuntimeError(
                "FSDP2 holds gradients that it was told not to reduce, and these would be left "
                "out. Call set_requires_gradient_sync(True) before the last micro-batch that "
                "precedes an update, a flush or a save. It also misses those of a block that runs "
                "both inside and outside a reentrant checkpoint; pass use_reentrant=False"
            )


def _wait_for(group: Any) -> None:
    group._wait_for_post_backward()
    for parameter in group.fsdp_params:
        if parameter.grad_offload_event is not None:
            parameter.grad_offload_event.synchronize()


def _require_no_change(model: Module, _: object, fn: Any, recurse: bool = True) -> Module:
    tensors = (*model.parameters(recurse), *model.buffers(recurse))
    if any(fn(each) is not each for each in tensors):
        raise RuntimeError(
            "a model under FSDP2 cannot be moved or cast while it has a distributed optimizer; do "
            "that before you make the optimizer"
        )
    return model


def _recover(model: Any, args: object) -> None:
    is_unfinished = model._get_fsdp_state()._state_ctx.post_backward_final_callback_queued
    if is_unfinished and not is_backward_running():
        if not hasattr(model, "reset_iter_state"):
            raise RuntimeError(
                "a backward has failed, and this torch's FSDP2 cannot go on after that; restart "
                "the job"
            )
        forget_failed_backward([model])


def _parameter_groups(models: list[Module]) -> Iterator[Any]:
    modules: Iterator[Any] = (module for model in models for module in model.modules())
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            # Older releases of torch have at most one.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from filter(None, groups)


def _has_gradient(parameter: Any) -> bool:
    gathered = getattr(parameter, "_unsharded_param", None)
    held = parameter.unsharded_accumulated_grad, getattr(gathered, "grad", None)
    return any(each is not None for each in held)
