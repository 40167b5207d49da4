"""DistributedStrategy: switches, each with a group of settings."""

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from refleet import _native

_PATTERN_LISTS = ("main_ops", "pre_ops", "suf_ops")


def unknown_name(name: object, known: Iterable[str], role: str) -> str:
    nearest = difflib.get_close_matches(str(name), list(known), n=1, cutoff=0)
    return f"{name!r} is no {role}; did you mean {nearest[0]!r}?"


def _list_of(kind: type, key: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
        raise TypeError(f"{key} must be a list of {kind.__name__}, not {value!r}")
    return list(value)


def _patterns(key: str, value: Any) -> list[Any]:
    for pattern in _list_of(dict, key, value):
        for name, setting in pattern.items():
            if name in _PATTERN_LISTS:
                _list_of(str, name, setting)
            elif name != "num":
                raise ValueError(unknown_name(name, [*_PATTERN_LISTS, "num"], "key of a pattern"))
            elif type(setting) is not int:
                raise TypeError(f"a pattern's num must be an int, not {setting!r}")
    return copy.deepcopy(list(value))


_RECOMPUTE_KEYS: dict[str, Callable[[str, Any], list[Any]]] = {
    "checkpoints": lambda key, value: _list_of(str, key, value),
    "no_recompute_segments": lambda key, value: _list_of(int, key, value),
    "refined_ops_patterns": _patterns,
}


class RecomputeConfigs(Mapping[str, Any]):
    """A dict whose keys are fixed, and whose values are checked."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {key: [] for key in _RECOMPUTE_KEYS}

    def update(self, values: Mapping[str, Any]) -> None:
        """Replaces the given keys' values, all or none."""
        for key in values:
            if key not in _RECOMPUTE_KEYS:
                raise ValueError(unknown_name(key, _RECOMPUTE_KEYS, "key of recompute_configs"))
        self._values |= {key: _RECOMPUTE_KEYS[key](key, value) for key, value in values.items()}

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class DistributedStrategy:
    """Says what `compile` does to a step. A group of settings counts only while its switch is on.

    Attributes:
        recompute: Applies `recompute_configs`.
        recompute_configs: `checkpoints`, `no_recompute_segments` and `refined_ops_patterns`. Assign
            a dict to change some of them, or assign to one key.
    """

    recompute: bool
    recompute_configs: Any

    def __init__(self) -> None:
        vars(self).update(recompute=False, recompute_configs=RecomputeConfigs())

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            raise AttributeError(unknown_name(name, vars(self), "setting of DistributedStrategy"))
        expected = Mapping if name.endswith("_configs") else bool
        if not isinstance(value, expected):
            raise TypeError(f"{name} must be a {expected.__name__}, not {value!r}")
        if isinstance(value, Mapping):
            vars(self)[name].update(value)
        else:
            vars(self)[name] = value

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"DistributedStrategy({settings})"


def to_native(strategy: DistributedStrategy) -> _native.Strategy:
    # Checked again, since a list may have been appended to.
    configs = RecomputeConfigs()
    configs.update(strategy.recompute_configs)
    patterns = [_native.RefinedOpsPattern(**pattern) for pattern in configs["refined_ops_patterns"]]
    return _native.Strategy(
        strategy.recompute,
        _native.RecomputeConfigs(
            configs["checkpoints"], configs["no_recompute_segments"], patterns
        ),
    )
