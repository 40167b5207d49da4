"""What `init` and `distributed_model` have stored for later calls of `distributed_optimizer`."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from refleet._strategy import DistributedStrategy
from refleet._support.param_groups import parameters_of

T = TypeVar("T")


class Registry(Generic[T]):
    """Holds objects weakly, and in an order that is the same on all ranks."""

    def __init__(self) -> None:
        self._items: list[weakref.ref[T]] = []

    def add(self, item: T) -> None:
        self._items = [weakref.ref(each) for each in (*self.items(), item)]

    def items(self) -> list[T]:
        return [item for each in self._items if (item := each()) is not None]


strategy: DistributedStrategy | None = None
models: Registry[torch.nn.Module] = Registry()
# By distributed model: what takes its hooks off its weights, until its next forward.
unhook: "weakref.WeakKeyDictionary[torch.nn.Module, Callable[[], None]]" = (
    weakref.WeakKeyDictionary()
)
# The distributed optimizers that have more than one rank.
optimizers: Registry[Any] = Registry()


def trained_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(each) for each in parameters_of(optimizer) if each.requires_grad}


def models_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Module]:
    trained = trained_ids(optimizer)
    return [model for model in models.items() if trained & set(map(id, model.parameters()))]


def remove_hooks(outer: Iterable[torch.nn.Module]) -> None:
    """For a compiled step, whose program would not call them."""
    for module in (module for model in (outer if unhook else ()) for module in model.modules()):
        if module in unhook:
            unhook[module]()
