"""The optimizer's state as torch.distributed.checkpoint needs it.

Its helpers keep only the state of parameters, and load only into tensors that exist. To make those
exist, they step any optimizer whose `state` is empty, which would be a real update of a strategy.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from refleet import _native
from refleet._comm.group import Group, device_for
from refleet._support.param_groups import group_sizes, keys_in
from refleet._train import even_shards
from refleet._train.optimizer_adapter import OptimizerAdapter

_KEY = "refleet"
# The fields of gradient merge that hold something only between the micro-batches of an update.
_CYCLE_FIELDS = ("window.", "rank")
# The fields that hold a part of one weight's state. Its name follows the second dot.
_WEIGHT_FIELDS = ("amp.master.", "lars.", "lamb.")


class CheckpointState:
    """Keeps the strategy's state with the first trainable parameter's, and a 0 with the others'.

    It also stands in for `optimizer.state`, of which the helpers read only the keys.
    """

    def __init__(
        self, adapter: OptimizerAdapter, core: _native.OptimizerCore, group: Group
    ) -> None:
        self._adapter = adapter
        self._optimizer = adapter.optimizer
        self._core = core
        self._group = group
        self._degree = core.sharding_degree()

    def __getitem__(self, parameter: torch.Tensor) -> list[str]:
        keys = self._optimizer.state.get(parameter, ()) if self._degree == 1 else ()
        keys = keys or self._first_keys.get(parameter, ())
        return [*keys, _KEY] if self._has_strategy_state() else [*keys]

    def state_dict(self) -> dict[str, Any]:
        self._register_new_weights()
        fields = self._strategy_fields() if self._has_strategy_state() else None
        result = self._wrapped_state_dict()
        state = result["state"]
        if fields is not None:
            keys = [key for parameter, key in self._keys(result).items() if parameter.requires_grad]
            for key in keys:
                state.setdefault(key, {})[_KEY] = fields if key == keys[0] else 0
        return result

    def as_usual(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Turns a result of `state_dict` into the optimizer's usual kind, and leaves any other."""
        self._register_new_weights()
        vars(self).pop("_first_keys", None)
        states = saved.get("state", {})
        fields: dict[str, Any] = {}
        # Loading leaves tensors under a key such as 0, but adds the other values under "0".
        for each in states.values():
            if isinstance(each, dict) and isinstance(each.get(_KEY), dict):
                fields |= _flattened(each[_KEY])
        if not fields:
            return self._collected(saved)
        wrapped = {
            key: rest
            for key, each in states.items()
            if (rest := {name: value for name, value in each.items() if name != _KEY})
        }
        has_stepped, cycle = fields.pop("has_stepped"), fields.pop("cycle")
        for name in [name for name in fields if name.startswith("absent.")]:
            if fields.pop(name):
                fields[name.removeprefix("absent.")] = None
        fields |= cycle[0] if cycle else self._empty_cycle()
        return self._collected({**saved, "state": wrapped if has_stepped else {}, _KEY: fields})

    def _register_new_weights(self) -> None:
        """A weight that has just been unfrozen has no owner yet."""
        if self._degree > 1:
            self._core.note_new_group()

    def _keys(self, packed: dict[str, Any]) -> dict[torch.Tensor, Any]:
        return dict(keys_in(packed, self._optimizer))

    def _wrapped_state_dict(self) -> dict[str, Any]:
        with self._initialized():
            result = self._adapter.state_dict()
        state = result["state"] = {key: dict(value) for key, value in result["state"].items()}
        if self._degree > 1:
            keys = self._keys(result)
            own = [keys[parameter] for _, parameter, _ in self._core.weights()]
            spread = self._spread([state.pop(key, {}) for key in own])
            state |= {key: each for key, each in zip(own, spread, strict=True) if each}
        return result

    def _spread(self, states: list[Any]) -> list[dict[str, Any]]:
        weights = [(parameter, parts) for _, parameter, parts in self._core.weights()]
        return even_shards.spread(states, weights, self._group)

    def _take_weight_fields(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Removes them, and returns them by weight."""
        by_name: dict[str, dict[str, Any]] = {name: {} for name, _, _ in self._core.weights()}
        for name in list(fields):
            plain = name.removeprefix("absent.")
            if plain.startswith(_WEIGHT_FIELDS) and (weight := plain.split(".", 2)[2]) in by_name:
                by_name[weight][name] = fields.pop(name)
        return list(by_name.values())

    def _collected(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Takes this rank's parts of a whole state, before torch moves all of it to the device."""
        if self._degree == 1 or "sharding.degree" in saved.get(_KEY, {}):
            return saved
        if group_sizes(saved["param_groups"]) != group_sizes(self._optimizer.param_groups):
            # torch says what is wrong.
            return saved
        keys, fields, state = self._keys(saved), dict(saved.get(_KEY, {})), dict(saved["state"])
        by_weight = self._take_weight_fields(fields)
        for (_, parameter, parts), own_fields in zip(self._core.weights(), by_weight, strict=True):
            place = parameter, parts, self._group.rank % self._degree
            if own := even_shards.collect(state.pop(keys[parameter], {}), *place):
                state[keys[parameter]] = own
            fields |= even_shards.collect(own_fields, *place)
        return {**saved, "state": state} | ({_KEY: fields} if fields else {})

    def _has_stepped(self) -> bool:
        if self._degree == 1:
            return bool(self._optimizer.state)
        device = device_for(self._group, self._optimizer.param_groups[0]["params"])
        count = torch.tensor(len(self._optimizer.state), device=device)
        self._group.all_reduce(count)
        return bool(count)

    def _has_strategy_state(self) -> bool:
        """Without any, a checkpoint is the same as a plain optimizer's."""
        return self._core.has_own_state() or "gradient_merge" in self._core.applied()

    def _strategy_fields(self) -> dict[str, Any]:
        """The same keys and shapes at every step, so that a new optimizer's can be loaded into."""
        fields = self._core.state()
        if self._degree > 1 and not fields["micro_batches"]:
            fields = {
                name: value
                for name, value in fields.items()
                if not name.startswith(("sharding.", "rank"))
            }
        if fields.get("ranks", 1) > 1:
            raise ValueError(
                "torch.distributed.checkpoint keeps one rank's copy of an optimizer's state, but "
                "each rank has its own under dgc or LocalSGD, and between the "
                "micro-batches of an update. Use refleet's save() and load()"
            )
        cycle = {name: fields.pop(name) for name in list(fields) if name.startswith(_CYCLE_FIELDS)}
        absent = self._core.absent_state()
        for name, value in list(fields.items()):
            if value is None or torch.is_tensor(value):
                fields[f"absent.{name}"] = value is None
                fields[name] = absent[name]().zero_() if value is None else value
        if self._degree > 1:
            for own in self._spread(self._take_weight_fields(fields)):
                fields |= own
        # A tuple is saved whole, so it needs no tensors to load into, and takes no room if empty.
        fields["cycle"] = (cycle,) if fields["micro_batches"] else 0
        fields["has_stepped"] = self._has_stepped()
        return fields

    def _empty_cycle(self) -> dict[str, Any]:
        return {
            name: None if name.startswith("window.sum.") else value * 0
            for name, value in self._core.state().items()
            if name.startswith("window.") and name != "window.unit"
        }

    @functools.cached_property
    def _first_keys(self) -> dict[torch.Tensor, list[str]]:
        self._register_new_weights()
        packed = self._wrapped_state_dict()
        keys = self._keys(packed)
        return {parameter: list(packed["state"].get(key, ())) for parameter, key in keys.items()}

    @contextlib.contextmanager
    def _initialized(self) -> Iterator[None]:
        """Lends a state to an optimizer that has never stepped, as the helpers would make it."""
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        if self._has_stepped() or {"lars", "lamb"} & set(self._core.applied()):
            yield
            return
        shard = self._group.rank % self._degree
        of_others = [
            parameter
            for _, parameter, parts in self._core.weights()
            if parameter.requires_grad and shard not in dict(parts)
        ]
        try:
            with contextlib.ExitStack() as frozen:
                for parameter in of_others:
                    frozen.callback(parameter.requires_grad_(False).requires_grad_)
                self._core.with_own_parts(lambda: _init_optim_state(self._optimizer))
            yield
        finally:
            self._optimizer.state = collections.defaultdict(dict)


def _flattened(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The helpers' option `flatten_optimizer_state_dict` splits keys at their dots."""
    result: dict[str, Any] = {}
    for name, value in fields.items():
        is_split = isinstance(value, dict)
        result |= _flattened(value, f"{prefix}{name}.") if is_split else {prefix + name: value}
    return result
