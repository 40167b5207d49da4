"""distributed_optimizer(), and the optimizer that it returns."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import OptState
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from refleet import _native
from refleet._comm.group import Group, as_group, native_group
from refleet._recompute import checkpoints
from refleet._strategy import DistributedStrategy, to_native
from refleet._support import interrupts
from refleet._support.arguments import as_list, device_of, require_type
from refleet._train import fsdp_state, job_defaults
from refleet._train.callers import calling_grad_scaler, is_called_by_distributed_checkpoint
from refleet._train.distributed_checkpoint import CheckpointState
from refleet._train.optimizer_adapter import OptimizerAdapter


@dataclasses.dataclass(frozen=True)
class OptimizerStats:
    """A distributed optimizer's counters.

    Attributes:
        updated: Whether the latest step changed the weights. Step a scheduler only then.
        updates: How many steps have changed them.
        skipped_steps: Updates left out because a gradient was not finite.
        loss_scale: What the next loss is multiplied by.
        grad_norm: The latest update's gradient norm, unscaled and before clipping, even if skipped.
        bytes_sent: What this rank has handed to collectives since set-up.
    """

    updated: bool
    updates: int
    skipped_steps: int
    loss_scale: float
    grad_norm: float | None
    bytes_sent: int


class DistributedOptimizer(torch.optim.Optimizer):
    """An optimizer under a strategy, made by `distributed_optimizer`.

    Its `param_groups`, `state` and hooks are the wrapped optimizer's.
    """

    def __init__(
        self,
        adapter: OptimizerAdapter,
        strategy: DistributedStrategy,
        group: Group,
        core: _native.OptimizerCore,
    ) -> None:
        # Optimizer.__init__ is not called, since it would make a second set of groups and state.
        self._adapter = adapter
        self._strategy = strategy
        self._group = group
        self._core = adapter.core = core
        self._checkpoint_state = CheckpointState(adapter, core, group)
        if core.sharding_degree() > 1:
            adapter.guard_shard()

    def __getattr__(self, name: str) -> Any:
        if name == "_adapter":
            raise AttributeError(name)
        if name == "state" and is_called_by_distributed_checkpoint():
            return self._checkpoint_state
        return getattr(self._adapter.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self._adapter.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Unless this is true, a GradScaler leaves out `step` after an overflow.

        Other ranks would then wait, and a micro-batch would go uncounted. Otherwise that is best,
        since it is how accelerate knows not to step its scheduler.
        """
        return self._group.size > 1 or "gradient_merge" in self._core.applied()

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """A context for forward, which applies `amp`, the budget or limit, and `enable_offload`."""
        with contextlib.closing(self._core.enter_forward()):
            yield

    def backward(
        self, loss: torch.Tensor, weight: SupportsFloat = 1, *, retain_graph: bool = False
    ) -> None:
        """Runs backward for one micro-batch.

        After the last one of an update, `.grad` is merged, reduced over the ranks and unscaled.

        Args:
            loss: A scalar.
            weight: This micro-batch's weight in the average over all micro-batches and ranks, such
                as its number of tokens. With 0, the loss may be NaN.
            retain_graph: As in torch.
        """
        require_type(loss, torch.Tensor, "the loss must be a tensor")
        run = functools.partial(torch.autograd.backward, retain_graph=retain_graph)
        self._core.backward(loss, float(weight), run)

    @interrupts.deferred_after_commit()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights if enough micro-batches have run. `closure` is as in torch."""
        note_step(self)
        if self._step_supports_amp_scaling:
            # A scaler sets `found_inf` on its optimizer when it leaves the unscaling to that.
            scaler, scaled = calling_grad_scaler() or (None, self)
            if hasattr(scaled, "found_inf"):
                return self._step_for(scaler, scaled, closure)
        if self._adapter.kind == _native.OptimizerKind.LBFGS:
            return self._core.step(None if closure is None else lambda: torch.as_tensor(closure()))
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._core.step(None)
        return loss

    def _step_for(
        self, scaler: torch.amp.GradScaler | None, scaled: Any, closure: Callable[[], Any] | None
    ) -> None:
        """Has the scaler lower its scale once for each skipped update, on every rank alike."""
        try:
            if scaler is None:
                raise TypeError(
                    "with several ranks or gradient_merge, a gradient scaler must be a "
                    "torch.amp.GradScaler or a subclass; use one, or the strategy's amp"
                )
            state = scaler._per_optimizer_states[id(scaled)]
            if closure is not None:
                raise ValueError("a GradScaler cannot unscale a closure's gradients; pass none")
            if state["stage"] is OptState.READY:
                scaler.unscale_(scaled)
            skipped = self._core.step_unscaled(scaler.get_scale(), bool(scaled.found_inf))
        except BaseException:
            # The scaler removes these only after a step that returns.
            del scaled.found_inf, scaled.grad_scale
            raise
        for found_inf in state["found_inf_per_device"].values():
            found_inf.fill_(skipped)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad`, as in torch. The sum of earlier micro-batches is kept elsewhere."""
        self._adapter.optimizer.zero_grad(set_to_none)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Fleet's name for `zero_grad`."""
        self.zero_grad(set_to_none=not set_to_zero)

    @interrupts.deferred_after_commit()
    def minimize(self, loss: torch.Tensor, weight: SupportsFloat = 1) -> bool:
        """Runs `backward`, `step` and `zero_grad`. Returns whether the weights were updated."""
        self.backward(loss, weight)
        try:
            self.step()
        finally:
            self.zero_grad()
        return self._core.has_updated()

    @interrupts.deferred_after_commit()
    def flush(self) -> bool:
        """Updates with the micro-batches so far, and returns whether there was an update.

        Every rank must call it.
        """
        self._core.flush()
        return self._core.has_updated()

    def synchronize(self) -> None:
        """Makes the ranks' weights and buffers equal. Every rank must call it."""
        self._core.synchronize()

    def applied(self) -> list[str]:
        """The names of the strategy's switches that are in force, in a fixed order."""
        return self._core.applied()

    def inactive(self) -> dict[str, str]:
        """The switches that are on but have nothing to do, each with the reason."""
        return self._core.inactive()

    def stats(self) -> OptimizerStats:
        """The counters as they are now."""
        return OptimizerStats(*self._core.stats())

    def report(self) -> _native.Report:
        """The report of the latest eager step under the strategy's `memory_budget`."""
        return self._core.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, and gives it rank 0's values. Every rank must call it."""
        self._adapter.optimizer.add_param_group(param_group)
        try:
            self._core.note_new_group()
        except BaseException:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with this rank's strategy state under "refleet"."""
        if is_called_by_distributed_checkpoint():
            return self._checkpoint_state.state_dict()
        return {"refleet": self._core.state(), **self._adapter.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a `state_dict()`. Raises ValueError, and changes nothing, if it does not fit."""
        state_dict = self._checkpoint_state.as_usual(state_dict)
        wrapped = {key: value for key, value in state_dict.items() if key != "refleet"}
        if self._core.sharding_degree() > 1:
            # torch loads the caller's own tensors, and the core cuts those down to the shard.
            wrapped = tree_map_only(torch.Tensor, torch.Tensor.detach, wrapped)
        load_wrapped = functools.partial(self._adapter.optimizer.load_state_dict, wrapped)
        self._core.load_state(state_dict.get("refleet"), load_wrapped)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a distributed optimizer cannot be copied or pickled; use state_dict()")

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.applied()}, {self._adapter.optimizer!r})"


def note_step(optimizer: DistributedOptimizer | None) -> None:
    """Schedulers warn unless they see a step, so mark one even where the core took it."""
    if optimizer is not None:
        vars(optimizer)["_opt_called"] = vars(optimizer._adapter.optimizer)["_opt_called"] = True


def _require_model(strategy: DistributedStrategy, adapter: OptimizerAdapter) -> None:
    amp = strategy.amp_configs
    needs = {
        "pure half precision": strategy.amp and (amp["use_pure_fp16"] or amp["use_pure_bf16"]),
        "checkpoints": strategy.recompute and strategy.recompute_configs["checkpoints"],
        "exclude_from_weight_decay": not adapter.parameters()
        and any(
            getattr(strategy, name)
            and getattr(strategy, f"{name}_configs")["exclude_from_weight_decay"]
            for name in ("lars", "lamb")
        ),
    }
    for setting in filter(needs.get, needs):
        raise ValueError(f"{setting} needs the model's modules and names; pass model=")


def distributed_optimizer(
    optimizer: torch.optim.Optimizer,
    strategy: DistributedStrategy | None = None,
    model: torch.nn.Module | Iterable[torch.nn.Module] | None = None,
    *,
    max_grad_norm: float | None = None,
    group: "Group | dist.ProcessGroup | None" = None,
) -> DistributedOptimizer:
    """Applies a strategy around any optimizer, and gives every rank the weights of rank 0.

    Args:
        optimizer: Any torch optimizer whose parameters are on one device.
        strategy: Later changes to it have no effect. By default, the one that `init` has stored.
            Without any, this is plain data parallelism.
        model: The module, or modules. It gives names, buffers and frozen weights, and is not
            wrapped. By default, each `distributed_model` that has weights of the optimizer's.
        max_grad_norm: Clips the norm of all gradients together, once they are merged, reduced and
            unscaled.
        group: The ranks that train one model. By default those of `init`.

    Raises:
        ValueError: On every rank, if the switches cannot work, or the ranks' set-ups differ.
    """
    require_type(optimizer, torch.optim.Optimizer, "optimizer must be a torch Optimizer")
    if isinstance(optimizer, DistributedOptimizer):
        raise ValueError("the optimizer has a strategy already; put every switch in one")
    strategy = job_defaults.strategy if strategy is None else strategy
    strategy = DistributedStrategy() if strategy is None else copy.deepcopy(strategy)
    require_type(strategy, DistributedStrategy, "strategy must be a DistributedStrategy")
    models = job_defaults.models_of(optimizer) if model is None else as_list(model)
    group = as_group(group)
    adapter = OptimizerAdapter(optimizer, models, group)
    if not models:
        _require_model(strategy, adapter)
    if strategy.recompute:
        # Check the names first, since the core casts and broadcasts the weights.
        checkpoints.find_for_eager(models, strategy.recompute_configs["checkpoints"])
    modules = (module for each in models for module in each.modules())
    if group.size > 1 and any(isinstance(module, DistributedDataParallel) for module in modules):
        raise ValueError(
            "the model is wrapped in DistributedDataParallel, so its gradients would be reduced "
            "twice; train the plain model"
        )
    ranks = native_group(group, device_of(optimizer))
    max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
    core = _native.OptimizerCore(adapter, to_native(strategy), ranks, max_grad_norm)
    if strategy.recompute:
        checkpoints.install(models, strategy.recompute_configs)
    fsdp_state.recover_in_forward(models)
    result = DistributedOptimizer(adapter, strategy, group, core)
    fsdp_state.keep_in_place(models, result)
    if group.size > 1:
        job_defaults.optimizers.add(result)
    return result
