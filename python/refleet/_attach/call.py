"""Runs one call of the user's code, a forward or a trainer's whole step, within a budget."""

import contextlib
import functools
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from refleet import _native
from refleet._attach import running
from refleet._attach.limited_job import LimitedJob
from refleet._attach.running import thread
from refleet._attach.scope import Scope
from refleet._memory_budget import MemoryBudget, memory_budget
from refleet._support import user_code
from refleet._support.autograd import is_backward_running
from refleet._support.patches import replaced
from refleet._support.raw_access import hook_raw_access

R = TypeVar("R")

# What transformers' and diffusers' blocks call to checkpoint themselves.
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"

NO_LIMITS = "none", "none"


class Budgets:
    """The budgets of one attachment or step: for training and for evaluation, on each thread."""

    def __init__(self, text: str, exact: bool, limits: tuple[str, str] = NO_LIMITS) -> None:
        """`limits` are those of the device and of the host."""
        self.text = text
        self.exact = exact
        self._limits = limits
        self.job = None if limits[0] == "none" else LimitedJob(*limits)
        # All the job's models, if one call does not run them all.
        self.models: Sequence[torch.nn.Module] = ()
        self._by_thread = threading.local()
        self._latest: dict[bool, MemoryBudget] = {}
        self._said: set[str] = set()
        # Check the text now.
        self.get(is_training=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Budgets, (self.text, self.exact, self._limits)

    def get(self, is_training: bool) -> MemoryBudget:
        budgets, key = vars(self._by_thread), "training" if is_training else "evaluation"
        if key not in budgets and self.job is not None:
            if not self.exact:
                hook_raw_access()
            core = _native.EagerBudget(self.job.core, self.job.front_end, self.exact)
            budgets[key] = MemoryBudget(core)
        elif key not in budgets:
            # Evaluation saves nothing for backward, so it could not keep to a share of its peak.
            is_share = self.text.rstrip().endswith("%")
            text = "min" if is_share and not is_training else self.text
            budgets[key] = memory_budget(text, exact=self.exact)
        budget: MemoryBudget = budgets[key]
        self._latest[is_training] = budget
        return budget

    def report(self) -> _native.Report:
        """Of the latest training step, or of the latest evaluation if there has been none."""
        for _, budget in sorted(self._latest.items(), reverse=True):
            with contextlib.suppress(RuntimeError):
                return budget.report()
        raise RuntimeError("no forward and backward has run under this budget yet")

    def load(
        self, get_device: Callable[[], Any], load: Callable[..., R], /, *args: Any, **kwargs: Any
    ) -> R:
        """Runs a trainer's loading of optimizer state, which may not fit the device."""
        with self.job.loading(get_device()) if self.job else contextlib.nullcontext():
            return load(*args, **kwargs)

    def say_once(self, message: str, say: Callable[[str], None] | None = None) -> None:
        if message not in self._said:
            self._said.add(message)
            (say or logging.getLogger("refleet").warning)(message)


class Call:
    """Starts when it is made. `finish` leaves the scope open if a backward is to follow.

    Args:
        is_training: None lets the call run untouched.
        frame: The caller's, if an interrupt could pass it without `fail` being called.
    """

    def __init__(
        self,
        budgets: Budgets,
        models: Sequence[torch.nn.Module],
        is_training: bool | None,
        frame: types.FrameType | None = None,
    ) -> None:
        running.hook_torch()
        self.budgets, self.models, self.frame = budgets, models, frame
        self.earlier_error = sys.exception()
        self._changes = contextlib.ExitStack()
        if budgets.job is not None:
            budgets.job.begin_call(budgets.models or models)
        self._scope = None if is_training is None else self._choose_scope(is_training)
        if self._scope is not None:
            self._scope.open()
        self._takes_over = is_training is not None and not _native.is_capturing()
        self._take_over()
        thread.calls.append(self)

    def _choose_scope(self, is_training: bool) -> Scope | None:
        """None if the call runs inside a scope that it must leave alone, or can have none."""
        calls = running.running_calls()
        if is_backward_running():
            if not _native.is_inside_budget():
                self._warn("is called inside backward, as by a reentrant checkpoint, and so has no")
            return None
        if calls or running.is_inside_other_budget():
            if all(call.budgets is not self.budgets for call in calls):
                self._warn_of_other_budget()
            return None
        step = thread.step
        if step is not None and running.may_change_scope():
            if not (step.continues_with(self.models) if is_training else step.awaits_backward()):
                step.discard()
                step = thread.step = None
            elif step.is_open and step.has_lost_forward():
                # The core lets go of its record of such forwards only between scopes.
                step.pause()
                step.open()
        if step is None or not (is_training or step.is_open):
            scope = Scope(self.budgets.get(is_training), self.budgets)
            thread.step = scope if is_training else step
            return scope
        if step.owner is not self.budgets:
            self._warn_of_other_budget()
        return step if is_training else None

    def _warn_of_other_budget(self) -> None:
        self._warn(
            "runs inside a step that has another budget, whose size and exactness apply. To give "
            "several modules one budget, attach them together as a list. It does not use its own"
        )

    def _warn(self, problem: str) -> None:
        name = type(self.models[0]).__name__ if self.models else "step"
        self.budgets.say_once(f"the {name} {problem} memory budget.", user_code.warn)

    def _take_over(self) -> None:
        """Runs checkpointed blocks directly, and generation outside the scope, for this call.

        The blocks still count as checkpointed, so they keep no key/value cache.
        """
        generates = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
        models: Sequence[Any] = self.models if self._takes_over else ()
        for module in (module for model in models for module in model.modules()):
            own = vars(module)
            if own.get("gradient_checkpointing") and _CHECKPOINT_FUNCTION in own:
                self._changes.enter_context(replaced(module, _CHECKPOINT_FUNCTION, operator.call))
                self.budgets.say_once(
                    "refleet takes over from the model's gradient checkpointing, and recomputes "
                    "only as much as the memory budget needs."
                )
            if isinstance(module, generates):
                generate = functools.partial(run_outside, module.generate)
                self._changes.enter_context(replaced(module, "generate", generate))

    def is_on_stack(self) -> bool:
        # Holding this function's own frame would make a cycle, and keep its callers' tensors.
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is self.frame

    def finish(self, result: object) -> None:
        scope = self._leave()
        if scope is None:
            return
        if scope is not thread.step:
            scope.close()
        elif scope.note_forward(self.models, tensors_in(result)):
            scope.open()
        elif scope.has_run_backward or scope.is_updated:
            running.finish_step(scope)
        elif result is None or not scope.awaits_backward():
            scope.pause()

    def fail(self, error: BaseException | None) -> None:
        if scope := self._leave():
            scope.discard(error)

    def _leave(self) -> Scope | None:
        del thread.calls[thread.calls.index(self) :]
        if not thread.calls:
            thread.updating = None
        self._changes.close()
        return self._scope

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Runs a block as if this call, which is the outermost, were not running."""
        scope = self._scope
        if scope is None or not scope.is_open or is_backward_running():
            yield
            return
        scope.pause() if scope is thread.step else scope.close()
        self._changes.close()
        state, thread.step, thread.calls = (thread.step, thread.calls), None, []
        try:
            yield
        finally:
            if thread.step is not None:
                thread.step.discard()
            thread.step, thread.calls = state
            scope.open()
            # The block may have switched checkpointing off and on, as TRL's generation does.
            self._take_over()


def run_within(
    budgets: Budgets,
    models: Sequence[torch.nn.Module],
    is_training: bool,
    function: Callable[[], R],
) -> R:
    call = Call(budgets, models, is_training)
    try:
        result = function()
    except BaseException as error:
        call.fail(error)
        raise
    call.finish(result)
    return result


def run_outside(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Runs a part of a call that the budget is not for, at its usual speed."""
    calls = running.running_calls()
    with calls[0].suspended() if calls else contextlib.nullcontext():
        return function(*args, **kwargs)


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def rebuild_buckets(model: object) -> None:
    """DDP allocates its buckets again in its second forward. They are no part of a step."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model.reducer._rebuild_buckets()
