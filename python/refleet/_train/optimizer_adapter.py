"""Gives the C++ core access to the user's optimizer and model."""

from collections.abc import Callable
from typing import Any

import torch

from refleet import _native
from refleet._support.arguments import plain_name
from refleet._support.front_end import FrontEnd

_KINDS = {
    torch.optim.SGD: _native.OptimizerKind.SGD,
    torch.optim.Adam: _native.OptimizerKind.ADAM,
    torch.optim.AdamW: _native.OptimizerKind.ADAM,
}
_UNUSUAL_SETTINGS = ("dampening", "amsgrad", "maximize", "differentiable")


class OptimizerAdapter(FrontEnd):
    """Answers the calls of the C++ class of this name."""

    def __init__(self, optimizer: torch.optim.Optimizer, models: list[torch.nn.Module]) -> None:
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
        self._is_within_hooks = False

    def groups(self) -> list[_native.ParameterGroup]:
        return [self._describe(group) for group in self.optimizer.param_groups]

    def step(self, closure: Callable[[], Any] | None) -> None:
        if self._is_within_hooks:
            inner: Any = type(self.optimizer).step
            inner.__wrapped__(self.optimizer)
        elif closure is None:
            self.optimizer.step()
        else:
            self.optimizer.step(closure)

    def step_by(self, update: Callable[[], None]) -> None:
        """Runs `update` in place of the optimizer's step, between its step hooks."""
        self._is_within_hooks = True
        try:
            torch.optim.Optimizer.profile_hook_step(lambda _: update())(self.optimizer)
        finally:
            self._is_within_hooks = False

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
