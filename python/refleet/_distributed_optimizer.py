"""distributed_optimizer(), and the optimizer that it returns."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist

from refleet import _eager_checkpoints, _interrupts, _native
from refleet._group import Group, as_group, native_group
from refleet._models import as_list
from refleet._strategy import DistributedStrategy, to_native
from refleet._trainee import Trainee


@dataclasses.dataclass(frozen=True)
class OptimizerStats:
    """A distributed optimizer's counters.

    Attributes:
        updated: Whether the latest step changed the weights. Step a scheduler only then.
        updates: How many steps have.
        skipped_steps: Updates left out because a gradient was not finite.
        loss_scale: What the next loss is multiplied by.
        grad_norm: Of the latest update, taken or skipped: unscaled, and before clipping.
        bytes_sent: What this rank has handed to all-reduce and all-gather since set-up.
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

    # Or a GradScaler would leave unscaling to a fused optimizer, which comes after clipping.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        trainee: Trainee,
        strategy: DistributedStrategy,
        group: Group,
        core: _native.OptimizerCore,
    ) -> None:
        # Optimizer.__init__ would make groups and state of our own.
        self._trainee = trainee
        self._strategy = strategy
        self._group = group
        self._core = core

    def __getattr__(self, name: str) -> Any:
        if name == "_trainee":
            raise AttributeError(name)
        return getattr(self._trainee.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self._trainee.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Run forward inside it: it applies `amp`, `memory_budget` and `enable_offload`."""
        with contextlib.closing(self._core.enter_forward()):
            yield

    def backward(
        self, loss: torch.Tensor, weight: SupportsFloat = 1, *, retain_graph: bool = False
    ) -> None:
        """One micro-batch. After a window's last, `.grad` is merged, reduced and unscaled.

        Args:
            loss: A scalar.
            weight: An update averages over its micro-batches on all ranks by this, such as the
                number of tokens that each mean loss is over. With 0, the loss may be NaN.
            retain_graph: As in torch.
        """
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"the loss must be a tensor, not {type(loss).__name__}")
        run = functools.partial(torch.autograd.backward, retain_graph=retain_graph)
        self._core.backward(loss, float(weight), run)

    @_interrupts.whole_or_not_at_all()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights if the window of micro-batches is full."""
        note_step(self)
        if self._trainee.kind == _native.OptimizerKind.LBFGS:
            return self._core.step(None if closure is None else lambda: torch.as_tensor(closure()))
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._core.step(None)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad`. Earlier micro-batches of the window are kept elsewhere."""
        self._trainee.optimizer.zero_grad(set_to_none)

    @_interrupts.whole_or_not_at_all()
    def minimize(self, loss: torch.Tensor, weight: SupportsFloat = 1) -> bool:
        """`backward`, `step` and `zero_grad`. Returns whether the weights were updated."""
        self.backward(loss, weight)
        try:
            self.step()
        finally:
            self.zero_grad()
        return self._core.has_updated()

    @_interrupts.whole_or_not_at_all()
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
        """The switches in force, outermost first."""
        return self._core.applied()

    def inactive(self) -> dict[str, str]:
        """The switches that are on but have nothing to do, each with the reason."""
        return self._core.inactive()

    def stats(self) -> OptimizerStats:
        """The counters as they are now."""
        return OptimizerStats(*self._core.stats())

    def report(self) -> _native.Report:
        """Of the latest eager step under the strategy's `memory_budget`."""
        return self._core.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Its parameters get rank 0's values, so every rank must call it."""
        self._trainee.optimizer.add_param_group(param_group)
        try:
            self._core.note_new_group()
        except BaseException:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with this rank's state of the strategy under "refleet"."""
        return {"refleet": self._core.state(), **self._trainee.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises ValueError, and changes nothing, if the state does not fit."""
        wrapped = {key: value for key, value in state_dict.items() if key != "refleet"}
        load_wrapped = functools.partial(self._trainee.optimizer.load_state_dict, wrapped)
        self._core.load_state(state_dict.get("refleet"), load_wrapped)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a distributed optimizer cannot be copied or pickled; use state_dict()")

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.applied()}, {self._trainee.optimizer!r})"


def note_step(optimizer: DistributedOptimizer) -> None:
    """Schedulers warn unless they see a step, also where a strategy takes it for the optimizer."""
    for each in (optimizer, optimizer._trainee.optimizer):
        vars(each)["_opt_called"] = True


def _require_model(strategy: DistributedStrategy, trainee: Trainee) -> None:
    amp = strategy.amp_configs
    needs = {
        "pure half precision": strategy.amp and (amp["use_pure_fp16"] or amp["use_pure_bf16"]),
        "checkpoints": strategy.recompute and strategy.recompute_configs["checkpoints"],
        "exclude_from_weight_decay": not trainee.parameters()
        and any(
            getattr(strategy, name)
            and getattr(strategy, f"{name}_configs")["exclude_from_weight_decay"]
            for name in ("lars", "lamb")
        ),
    }
    for setting in filter(needs.get, needs):
        raise ValueError(f"{setting} needs the model's modules and names; pass model=")


def _require_no_other_reducer(models: list[torch.nn.Module]) -> None:
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise ValueError(
                "the model is wrapped in DistributedDataParallel, so its gradients would be "
                "reduced twice; train the plain model"
            )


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
        optimizer: Its parameters are on one device.
        strategy: It is read now. With none, this is plain data parallelism.
        model: The module, or modules. It gives names, buffers and frozen weights, and is not
            wrapped.
        max_grad_norm: Clips the norm of all gradients together, once they are merged, reduced and
            unscaled.
        group: The ranks that train one model. By default those of `init`.

    Raises:
        ValueError: On every rank, if the switches cannot work, or the ranks' set-ups differ.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, DistributedOptimizer):
        raise ValueError("the optimizer has a strategy already; put every switch in one")
    strategy = DistributedStrategy() if strategy is None else copy.deepcopy(strategy)
    if not isinstance(strategy, DistributedStrategy):
        raise TypeError(f"strategy must be a DistributedStrategy, not {type(strategy).__name__}")
    models = [] if model is None else as_list(model)
    trainee = Trainee(optimizer, models)
    if not models:
        _require_model(strategy, trainee)
    if strategy.recompute:
        # Now, since the core casts and broadcasts the weights.
        _eager_checkpoints.find_checkpoints(models, strategy.recompute_configs)
    group = as_group(group)
    if group.size > 1:
        _require_no_other_reducer(models)

    devices = (weight.device for each in optimizer.param_groups for weight in each["params"])
    core = _native.OptimizerCore(
        trainee,
        to_native(strategy),
        native_group(group, next(devices, torch.device("cpu"))),
        None if max_grad_norm is None else float(max_grad_norm),
    )
    if strategy.recompute:
        _eager_checkpoints.install(models, strategy.recompute_configs)
    return DistributedOptimizer(trainee, strategy, group, core)
