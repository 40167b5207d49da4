"""Gives the C++ core access to the user's optimizer and model."""

import contextlib
import contextvars
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves

from refleet import _native
from refleet._comm.group import Group
from refleet._support.arguments import plain_name
from refleet._support.front_end import FrontEnd
from refleet._train import fsdp_state, fully_sharded, optimizer_copies

_KINDS = {
    torch.optim.SGD: _native.OptimizerKind.SGD,
    torch.optim.Adam: _native.OptimizerKind.ADAM,
    torch.optim.AdamW: _native.OptimizerKind.ADAM,
}
_ELEMENTWISE = {
    *_KINDS,
    *(
        getattr(torch.optim, name)
        for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")
    ),
}
_UNUSUAL_SETTINGS = ("dampening", "amsgrad", "maximize", "differentiable")

# The adapter through which the core is running an optimizer's step, for that step's hooks.
stepping: "contextvars.ContextVar[OptimizerAdapter | None]" = contextvars.ContextVar(
    "stepping", default=None
)


_wants_shard = contextvars.ContextVar("wants_shard", default=False)


class OptimizerAdapter(FrontEnd):
    """Answers the calls of the C++ class of this name."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        models: list[torch.nn.Module],
        group: Group | None = None,
    ) -> None:
        super().__init__(models)
        self.optimizer = optimizer
        self.name = type(optimizer).__name__
        # A subclass has an update of its own, which a strategy must not replace unasked.
        self.kind = _KINDS.get(type(optimizer), _native.OptimizerKind.OTHER)
        if isinstance(optimizer, torch.optim.LBFGS):
            self.kind = _native.OptimizerKind.LBFGS
        elif isinstance(optimizer, torch.optim.SparseAdam):
            self.kind = _native.OptimizerKind.SPARSE_ADAM
        self._models = models
        self._group = group or Group()
        self._order: fully_sharded.CallOrder | None = None
        self._is_within_hooks = False
        self.core: _native.OptimizerCore | None = None

    def groups(self) -> list[_native.ParameterGroup]:
        return [self._describe(group) for group in self.optimizer.param_groups]

    def step(self, closure: Callable[[], Any] | None) -> None:
        if self._is_within_hooks:
            self.step_without_hooks()
            return
        with self._stepping():
            self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def step_by(self, update: Callable[[], None]) -> None:
        """Runs `update` in place of the optimizer's step, between its step hooks."""
        self._is_within_hooks = True
        try:
            with self._stepping():
                torch.optim.Optimizer.profile_hook_step(lambda _: update())(self.optimizer)
        finally:
            self._is_within_hooks = False

    def step_without_hooks(self) -> None:
        step: Any = type(self.optimizer).step
        with self._stepping():
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(self.optimizer)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        token = stepping.set(self)
        try:
            yield
        finally:
            stepping.reset(token)

    def has_step_hooks(self) -> bool:
        """torch's profiler and refleet have hooks too, which look at no gradient."""
        optimizer = self.optimizer
        hooks = (
            *_global_optimizer_pre_hooks.values(),
            *_global_optimizer_post_hooks.values(),
            *optimizer._optimizer_step_pre_hooks.values(),
            *optimizer._optimizer_step_post_hooks.values(),
        )
        modules = (getattr(inspect.getmodule(hook), "__name__", "") for hook in hooks)
        return not all(name.startswith(("torch.", "refleet.")) for name in modules)

    def state_of(self, parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        state = self.optimizer.state
        return [_tensors_in(state.get(parameter, {})) for parameter in parameters]

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own, even after `guard_shard`."""
        token = _wants_shard.set(True)
        try:
            return self.optimizer.state_dict()
        finally:
            _wants_shard.reset(token)

    def guard_shard(self) -> None:
        """A shard's state would pass for a whole one, so nobody else may take it."""
        hook = self.optimizer.register_state_dict_pre_hook(_refuse_shard)
        weakref.finalize(self, hook.remove)

    def copy_for(self, parameters: list[list[torch.Tensor]]) -> "OptimizerAdapter":
        return OptimizerAdapter(optimizer_copies.copy_for(self.optimizer, parameters), [])

    def shared_state(self) -> str:
        return optimizer_copies.shared_state(self.optimizer)

    def is_elementwise(self) -> bool:
        return type(self.optimizer) in _ELEMENTWISE

    def drop_state(self, parameter: torch.Tensor) -> None:
        self.optimizer.state.pop(parameter, None)

    def is_fully_sharded(self) -> bool:
        return fully_sharded.is_fully_sharded(self.optimizer, self._group)

    def require_fully_shardable(self, degree: int, casts: bool) -> None:
        fully_sharded.require_mesh(self.optimizer, self._group, degree)
        fully_sharded.require_shardable(self.optimizer, self._models, casts)

    def fully_shard(self, degree: int, half: torch.dtype | None) -> None:
        self._order = fully_sharded.shard(self.optimizer, self._models, self._group, degree, half)

    def whole(self, result: Any) -> Any:
        if self._order is not None:
            self._order.require_same(result.device)
        return result.full_tensor()

    def forget_failed_backward(self) -> None:
        fsdp_state.forget_failed_backward(self._models)

    def wait_for_reduction(self) -> None:
        fsdp_state.wait_for_reduction(self._models)

    def require_reduced(self) -> None:
        fsdp_state.require_reduced(self._models)

    def reshard(self) -> None:
        fsdp_state.reshard(self._models)

    def take_velocity(self, parameter: torch.Tensor) -> Any:
        return self.optimizer.state.pop(parameter, {}).get("momentum_buffer")

    def parameters(self) -> list[_native.NamedTensor]:
        if self._models:
            return self._named("named_parameters")
        return [
            _native.NamedTensor(name, parameter, "")
            for group in self.optimizer.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False)
        ]

    def buffers(self) -> list[_native.NamedTensor]:
        return self._named("named_buffers")

    def _describe(self, group: dict[str, Any]) -> _native.ParameterGroup:
        settings: dict[str, Any] = {}
        if self.kind == _native.OptimizerKind.SGD:
            settings = {"momentum": float(group["momentum"]), "nesterov": bool(group["nesterov"])}
        elif self.kind == _native.OptimizerKind.ADAM:
            settings = dict(zip(("beta1", "beta2"), map(float, group["betas"]), strict=True))
            settings["eps"] = float(group["eps"])
        if settings:
            settings["weight_decay"] = float(group["weight_decay"])
            settings["unusual_setting"] = next(filter(group.get, _UNUSUAL_SETTINGS), "")
        lr = float(group.get("lr") or 0)
        return _native.ParameterGroup(list(group["params"]), lr, **settings)

    def _named(self, getter: str) -> list[_native.NamedTensor]:
        found: dict[int, _native.NamedTensor] = {}
        for number, model in enumerate(self._models):
            prefix = str(number) if len(self._models) > 1 else ""
            for path, module in model.named_modules(prefix=prefix):
                for name, tensor in getattr(module, getter)(recurse=False):
                    if torch.nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"the lazy module '{path}' has no shape yet; run one forward first"
                        )
                    whole_name = plain_name(f"{path}.{name}".lstrip("."))
                    named = _native.NamedTensor(whole_name, tensor, type(module).__name__)
                    found.setdefault(id(tensor), named)
        return list(found.values())


def _refuse_shard(_: torch.optim.Optimizer) -> None:
    if not _wants_shard.get():
        raise RuntimeError(
            "this optimizer has only its rank's shard of the state; save the one that "
            "distributed_optimizer has returned"
        )


def _tensors_in(state: Any) -> list[torch.Tensor]:
    # This runs for every weight at every step, and nearly all state is one flat dict.
    is_flat = type(state) is dict and all(type(each) is torch.Tensor for each in state.values())
    leaves = state.values() if is_flat else tree_leaves(state)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
