"""What the adapters for each kind of target share."""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

import torch

from refleet._attach import running
from refleet._attach.call import Budgets
from refleet._fsdp import require_no_fsdp


class Removable(Protocol):
    def remove(self) -> None: ...


class Adapter:
    """Connects a target to its budgets. Making one only checks the target, and changes nothing."""

    # By the id of each target, which holds its adapter through its hooks, and is held by it.
    _attached: "weakref.WeakValueDictionary[int, Adapter]" = weakref.WeakValueDictionary()

    def __init__(self, targets: list[Any], budgets: Budgets) -> None:
        self.targets, self.budgets = targets, budgets
        self._installed: list[Removable] = []

    def install(self) -> Iterable[Removable]:
        raise NotImplementedError

    def attach(self) -> None:
        for target in self.targets:
            if earlier := self._attached.get(id(target)):
                earlier.detach()
            self._attached[id(target)] = self
        self._installed = list(self.install())

    def detach(self) -> None:
        running.discard_step_of(self.budgets)
        if self.budgets.job is not None:
            self.budgets.job.end()
        while self._installed:
            self._installed.pop().remove()
        for target in self.targets:
            if self._attached.get(id(target)) is self:
                del self._attached[id(target)]


def require_supported(model: torch.nn.Module, budgets: Budgets) -> None:
    require_no_fsdp([model], allows_second=budgets.job is None)
    for module in model.modules():
        if isinstance(module, torch.nn.DataParallel):
            refuse_data_parallel()
        if type(module).__name__ == "DeepSpeedEngine":
            refuse_deepspeed()


def refuse_deepspeed() -> NoReturn:
    raise ValueError(
        "attach does not support DeepSpeed, which frees and replaces the weights that a budget "
        "would recompute from. Train with DDP, or use recompute() without a budget."
    )


def refuse_data_parallel() -> NoReturn:
    raise ValueError(
        "attach does not support DataParallel, which runs forward on other threads and devices. "
        "Start one process for each GPU, as torchrun does, or show only one in "
        "CUDA_VISIBLE_DEVICES."
    )
