"""What runs under a budget on each thread, and how backward and optimizers close its scope.

A scope is thread-local state, which autograd's engine restores when it returns. So no hook inside
the engine can close one, and we wrap the function through which Python calls the engine.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from refleet import _native
from refleet._attach.scope import Scope
from refleet._support.autograd import is_backward_running

if TYPE_CHECKING:
    from refleet._attach.call import Call


class _Thread(threading.local):
    def __init__(self) -> None:
        # The training step that is running, or that awaits a backward.
        self.step: Scope | None = None
        self.calls: list[Call] = []
        # The optimizer for whose update a running call's step was paused.
        self.updating: object = None


thread = _Thread()


def running_calls() -> "list[Call]":
    """Outermost first. Ends those that an interrupt has left, which torch's hooks do not see."""
    while thread.calls and not thread.calls[-1].is_on_stack():
        thread.calls[-1].fail(None)
    return thread.calls


def may_change_scope() -> bool:
    """False in blocks that restore the thread's state as they end, or that only trace code."""
    return not (
        is_backward_running()
        or torch.is_inference_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def is_inside_other_budget() -> bool:
    """Whether a compiled step or a `with` block of the user's is running."""
    is_ours = thread.step is not None and thread.step.is_open
    return _native.is_capturing() or (_native.is_inside_budget() and not is_ours)


def pause_waiting_step() -> None:
    """Closes a scope that a forward has left open. That forward's backward opens it again."""
    step = thread.step
    if step is not None and step.is_open and not running_calls() and may_change_scope():
        step.pause()


def discard_step_of(owner: object) -> None:
    is_idle = not running_calls() and may_change_scope()
    if is_idle and thread.step is not None and thread.step.owner is owner:
        step, thread.step = thread.step, None
        step.discard()


@functools.cache
def hook_torch() -> None:
    """For good, since other threads may be inside the hooks. With no step they do nothing."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = functools.partial(_run_backward, autograd._engine_run_backward)
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    step = _step_for_backward()
    if step is None:
        return run(*args, **kwargs)
    # Inside a call, the call's end closes the scope.
    closes = not thread.calls
    keeps_graph, creates_graph = args[2:4]
    try:
        result = run(*args, **kwargs)
    except BaseException as error:
        if closes:
            step.discard(error)
        raise
    if not creates_graph:
        step.note_backward(keeps_graph)
        if closes:
            finish_step(step)
    return result


def finish_step(step: Scope) -> None:
    step.finish()
    # Its budgets may hold the model's weights.
    if step is thread.step and not step.awaits_backward():
        thread.step = None


def _step_for_backward() -> Scope | None:
    if thread.step is None or not may_change_scope():
        return None
    is_in_call = bool(running_calls())
    step = thread.step
    if step.is_open:
        return step
    if is_in_call or is_inside_other_budget():
        return None
    if not step.awaits_backward():
        thread.step = None
        return None
    step.open()
    return step


def _before_update(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keeps an optimizer's state and update outside the budget, and its closure inside."""
    if torch.compiler.is_compiling() or (step := thread.step) is None or not may_change_scope():
        return None
    step.note_update()
    is_in_call = bool(running_calls())
    if not step.is_open:
        return None
    step.pause()
    if not is_in_call:
        return None
    thread.updating = optimizer

    def inside(closure: Any) -> Any:
        return functools.partial(_run_closure, step, closure) if callable(closure) else closure

    closures = {"closure": inside(kwargs["closure"])} if "closure" in kwargs else {}
    return (args[0], *map(inside, args[1:2]), *args[2:]), kwargs | closures


def _run_closure(step: Scope, closure: Callable[[], Any]) -> Any:
    step.open()
    result = closure()
    step.pause()
    return result


def _after_update(optimizer: object, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling() and thread.updating is optimizer and thread.step:
        thread.updating = None
        thread.step.open()
