"""attach(), and the attachment that it returns."""

from typing import Any

import torch

from refleet import _native
from refleet._attach.adapter import Adapter
from refleet._attach.call import Budgets
from refleet._attach.lightning_trainer import LightningAdapter, is_lightning_trainer
from refleet._attach.modules import ModuleAdapter
from refleet._attach.transformers_trainer import TransformersAdapter, is_transformers_trainer
from refleet._strategy import budget_text, limit_texts
from refleet._support.arguments import as_list, require_type


class Attachment:
    """A budget on a trainer or a module, made by `attach`. It applies until `detach`."""

    def __init__(self, core: Adapter) -> None:
        self._core = core

    def report(self) -> _native.Report:
        """The latest training step's report, or the latest evaluation's if there has been none."""
        return self._core.budgets.report()

    def detach(self) -> None:
        """Leaves the target as it was before `attach`. The report stays available."""
        self._core.detach()


def attach(
    target: Any,
    memory_budget: float | str | None = None,
    *,
    exact: bool = True,
    memory_limit: float | str | None = None,
    host_memory_limit: float | str | None = None,
) -> Attachment:
    """Keeps every step of a training loop within a budget, with no other change to the loop.

    Your code runs once in each step, as under `memory_budget`. The budget takes over from
    transformers' gradient checkpointing. Generation stays outside it.
    Attaching a target again replaces its earlier budget.

    Args:
        target: transformers' `Trainer` or a subclass, such as TRL's; Lightning's `Trainer`; or a
            module, or a list of modules that share the budget, in a loop that calls `backward`.
        memory_budget: Limits the tensor bytes that a forward and its backward allocate and still
            hold. It takes the same forms as in `compile`.
        exact: False allows results that round differently from the plain step's, and so reaches
            far smaller budgets: a language model's logits are then never made whole.
        memory_limit: In place of a budget, limits all that the job holds on its device, as in
            `compile`. It covers the update too, which may run in groups with its state on the host.
        host_memory_limit: As in `compile`.

    Raises:
        ValueError: The target uses DeepSpeed, DataParallel or FSDP's first version, or has a
            `memory_limit` under FSDP2.
    """
    require_type(exact, bool, "exact must be True or False")
    limits = limit_texts(memory_limit, host_memory_limit)
    if memory_limit is not None and memory_budget is not None:
        raise ValueError("attach takes a memory_budget or a memory_limit, not both")
    if memory_limit is None and host_memory_limit is not None:
        raise ValueError("host_memory_limit needs a memory_limit; give one, or leave it out")
    budgets = Budgets(budget_text(memory_budget), exact, limits)
    adapter: Adapter
    if is_transformers_trainer(target):
        adapter = TransformersAdapter(target, budgets)
    elif is_lightning_trainer(target):
        adapter = LightningAdapter(target, budgets)
    elif isinstance(target, torch.nn.Module | list | tuple):
        adapter = ModuleAdapter(as_list(target), budgets)
    else:
        raise TypeError(
            "attach takes transformers' or Lightning's Trainer, a torch.nn.Module or a list of "
            f"modules, not {target.__name__ if isinstance(target, type) else type(target).__name__}"
            + (", the class itself" if isinstance(target, type) else "")
        )
    adapter.attach()
    return Attachment(adapter)
