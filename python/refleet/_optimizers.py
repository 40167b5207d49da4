"""LARS and LAMB as PyTorch optimizers. The checks and the arithmetic are in C++."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT, StateDict

from refleet import _native
from refleet._support.param_groups import group_sizes

_Fields = dict[str, Any]


class _Layerwise(torch.optim.Optimizer, abc.ABC):
    """What Lars and Lamb share. A call that raises ValueError has changed nothing."""

    # The keys of a weight's state tensors, in the order that C++ takes them.
    _TENSORS: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def _settings(self, group: _Fields) -> _native.LarsSettings | _native.LambSettings:
        """The group's settings. Raises ValueError for one that is out of range."""

    def add_param_group(self, param_group: _Fields) -> None:
        self._settings({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [(group["params"], self._settings(group)) for group in self.param_groups]
        _native.layerwise_step(groups, self._find_state, self._store_state)
        return loss

    def _find_state(self, weight: torch.Tensor) -> tuple[int, list[torch.Tensor]]:
        state = self.state.get(weight)
        return (state.get("step", 0), [state[key] for key in self._TENSORS]) if state else (0, [])

    def _store_state(self, weight: torch.Tensor, step: int, tensors: list[torch.Tensor]) -> None:
        self.state[weight].update(zip(self._TENSORS, tensors, strict=True), step=step)

    def load_state_dict(self, state_dict: StateDict) -> None:
        # torch would round the state to each weight's dtype, so the state is taken out after the
        # user's pre-hooks and put in before their post-hooks.
        states: dict[torch.Tensor, _Fields] = {}

        def take_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            states.update(self._restored_states(saved))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _restored_states(self, saved: StateDict) -> dict[torch.Tensor, _Fields]:
        theirs, ours = group_sizes(saved["param_groups"]), group_sizes(self.param_groups)
        if theirs != ours:
            raise ValueError(
                f"the state dict has groups of {theirs} weights, but this optimizer has groups of "
                f"{ours}: build it as it was when it was saved"
            )
        states = {}
        try:
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                self._settings(saved_group)
                for weight, index in zip(group["params"], saved_group["params"], strict=True):
                    if state := saved["state"].get(index):
                        states[weight] = self._restored(weight, state)
        except KeyError as missing:
            raise ValueError(
                f"the state dict has no {missing}: it was not saved by {type(self).__name__}"
            ) from None
        return states

    def _restored(self, weight: torch.Tensor, state: _Fields) -> _Fields:
        step = int(state["step"])
        if step < 0:
            raise ValueError(f"the state dict is damaged: it counts {step} steps")
        tensors = {key: _native.restore_update_state(weight, state[key]) for key in self._TENSORS}
        return {**tensors, "step": step}


class Lars(_Layerwise):
    """LARS: SGD with momentum, where each parameter tensor has a learning rate of its own.

    That rate is `lr * lars_coeff * |w| / (|g| + weight_decay * |w| + eps)`, where `|w|` is the
    tensor's norm and `|g|` its gradient's. If `weight_decay` or either norm is 0, the rate is `lr`.
    `params`, `lr`, `momentum` and `weight_decay` are as for `torch.optim.SGD`.
    """

    _TENSORS = ("velocity",)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        lars_coeff: float = 0.001,
        weight_decay: float = 0.0005,
        eps: float = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "lars_coeff": lars_coeff,
            "weight_decay": weight_decay,
            "eps": eps,
        }
        super().__init__(params, defaults)

    def _settings(self, group: _Fields) -> _native.LarsSettings:
        return _native.LarsSettings(
            group["lr"], group["momentum"], group["lars_coeff"], group["weight_decay"], group["eps"]
        )


class Lamb(_Layerwise):
    """LAMB: AdamW, with each parameter tensor's update scaled to `lr` times that tensor's norm.

    The scaling also applies if `weight_decay` is 0. A tensor whose norm is 0 gets Adam's update,
    unscaled. The arguments are as for `torch.optim.AdamW`.
    """

    _TENSORS = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _settings(self, group: _Fields) -> _native.LambSettings:
        return _native.LambSettings(
            group["lr"], group["betas"], group["eps"], group["weight_decay"]
        )
