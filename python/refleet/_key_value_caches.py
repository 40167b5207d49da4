"""Lets a region replay a transformers block, which appends to the cache that it is passed."""

import copy
from collections.abc import Callable
from typing import Any


class _Rewinding:
    """Gives the first run the cache itself, and each replay a copy of what that held before."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._before = _copy_around_tensors(cache)

    def take(self) -> Any:
        # Keeping it would be a cycle: the cache comes to hold tensors whose graph holds the region.
        cache, self._cache = self._cache, None
        return _copy_around_tensors(self._before) if cache is None else cache


def rewinding_caches(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A new function and arguments for it, which make the same call however often they are run."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_take, args), **{key: _take(item) for key, item in kwargs.items()})

    return call, tuple(map(_hold, args)), {key: _hold(item) for key, item in kwargs.items()}


def _hold(value: Any) -> Any:
    return _Rewinding(value) if _is_part_of_cache(value) else value


def _take(value: Any) -> Any:
    return value.take() if isinstance(value, _Rewinding) else value


def _is_part_of_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _copy_around_tensors(value: Any) -> Any:
    if type(value) is list:
        return [_copy_around_tensors(item) for item in value]
    if type(value) is dict:
        return {key: _copy_around_tensors(item) for key, item in value.items()}
    if not _is_part_of_cache(value):
        return value
    result = copy.copy(value)
    vars(result).update(_copy_around_tensors(vars(value)))
    return result
