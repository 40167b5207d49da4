"""A memory limit in a loop that steps its optimizers itself.

A hook on all optimizers finds those that train the job's weights. Where the limit asks for it, the
core then makes an optimizer's update in groups, and leaves the loop's own `step` nothing to do.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from refleet import _native
from refleet._comm.group import Group, native_group
from refleet._strategy import DistributedStrategy, to_native
from refleet._support import interrupts
from refleet._support.arguments import device_of
from refleet._support.front_end import FrontEnd
from refleet._support.param_groups import parameters_of
from refleet._train.optimizer_adapter import OptimizerAdapter, stepping

_jobs: "weakref.WeakSet[LimitedJob]" = weakref.WeakSet()


class _BorrowedAdapter(OptimizerAdapter):
    """For an optimizer that the loop may drop, and whose hooks are running already."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.borrowed() or torch.optim.SGD([torch.empty(0)])

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.borrowed = weakref.ref(optimizer)

    def step(self, closure: Callable[[], Any] | None) -> None:
        self.step_without_hooks()

    def step_by(self, update: Callable[[], None]) -> None:
        update()


class LimitedJob:
    def __init__(self, limit: str, host_limit: str) -> None:
        self.core = _native.EagerJob(limit, host_limit)
        self.front_end = FrontEnd()
        self._adapters: list[OptimizerAdapter] = []
        self._hooks: weakref.WeakKeyDictionary[torch.optim.Optimizer, Any] = (
            weakref.WeakKeyDictionary()
        )

    def begin_call(self, models: Sequence[torch.nn.Module]) -> None:
        _watch_optimizers()
        _jobs.add(self)
        self.front_end.set_models(models)
        for adapter in list(self._adapters):
            if isinstance(adapter, _BorrowedAdapter) and adapter.borrowed() is None:
                self._remove(adapter)

    def add(self, adapter: OptimizerAdapter) -> None:
        if adapter not in self._adapters and adapter.core is not None:
            self.core.add_optimizer(adapter.core)
            self._adapters.append(adapter)

    def loading(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        return contextlib.closing(self.core.enter_loading(device))

    def end(self) -> None:
        """State that is on the host stays there, and any optimizer can still use it."""
        _jobs.discard(self)
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if (adapter := stepping.get()) is not None:
            if not isinstance(adapter, _BorrowedAdapter) and self._trains(optimizer):
                self.add(adapter)
            return
        if optimizer not in self._hooks and self._trains(optimizer):
            adapter = _BorrowedAdapter(optimizer, [])
            ranks = native_group(Group(), device_of(optimizer))
            strategy = to_native(DistributedStrategy())
            adapter.core = _native.OptimizerCore(adapter, strategy, ranks, None)
            self.add(adapter)
            try:
                self.core.prepare_update(self.front_end)
            except BaseException:
                self._remove(adapter)
                raise
            self._hooks[optimizer] = optimizer.register_step_pre_hook(_Update(adapter))
        # The user's hooks come first, since they may change the gradients.
        if optimizer in self._hooks:
            hooks: Any = optimizer._optimizer_step_pre_hooks
            key = self._hooks[optimizer].id
            hooks.move_to_end(key)
            if hooks[key].register_new_weights():
                self.core.prepare_update(self.front_end)

    def _remove(self, adapter: OptimizerAdapter) -> None:
        self._adapters.remove(adapter)
        self.core.remove_optimizer(adapter.core)

    def _trains(self, optimizer: torch.optim.Optimizer) -> bool:
        own = set(map(id, self.front_end.model_tensors()))
        return any(id(weight) in own for weight in parameters_of(optimizer))


class _Update:
    """The last of an optimizer's step pre-hooks."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self._adapter = adapter
        self._trained = self._count_trained()

    def register_new_weights(self) -> bool:
        """Returns whether any have been added or unfrozen."""
        before, self._trained = self._trained, self._count_trained()
        if self._adapter.core is None or before == self._trained:
            return False
        self._adapter.core.note_new_group()
        return True

    def _count_trained(self) -> int:
        groups = self._adapter.optimizer.param_groups
        return sum(weight.requires_grad for group in groups for weight in group["params"])

    def __call__(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        core = self._adapter.core
        # After the update, the hooks of another job or of a parent class's step meet `idle`.
        is_idle = args[0] is not self._adapter.optimizer
        if core is None or is_idle or core.updates_whole() or stepping.get():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with torch.enable_grad():
            losses = [] if closure is None else [closure()]
        with interrupts.deferred_after_commit():
            core.step(None)
        idle = object.__new__(type(optimizer))
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        vars(idle).update(vars(optimizer), param_groups=groups)
        if closure is None:
            return (idle, *args[1:]), kwargs
        return (idle,), {**kwargs, "closure": functools.partial(_only_loss, losses)}


def _only_loss(losses: list[Any]) -> Any:
    if not losses:
        raise RuntimeError(
            "the optimizer calls its closure more than once, so its update cannot be made in "
            "groups, as the memory limit needs. Raise the limit, or give a memory_budget instead."
        )
    return losses.pop()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_update)


def _before_update(optimizer: Any, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        for job in list(_jobs):
            job.watch(optimizer)
