"""Lets a region replay a transformers block, which appends to the cache that it is passed."""

import copy
from collections.abc import Callable
from typing import Any


class _Rewinding:
    """Gives the first run the cache itself, and each replay a copy of its earlier contents."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._before = _copy_around_tensors(cache)

    def take(self) -> Any:
        # Let go of the cache, or it would form a cycle: its tensors' graph holds the region.
        cache, self._cache = self._cache, None
        return _copy_around_tensors(self._before) if cache is None else cache


def rewinding_caches(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Wraps a function and its arguments so that every run sees the caches as they are now."""

    def wrap(value: Any) -> Any:
        return _Rewinding(value) if is_part_of_cache(value) else value

    def unwrap(value: Any) -> Any:
        return value.take() if isinstance(value, _Rewinding) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(unwrap, args), **{key: unwrap(item) for key, item in kwargs.items()})

    return call, tuple(map(wrap, args)), {key: wrap(item) for key, item in kwargs.items()}


def is_part_of_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _copy_around_tensors(value: Any) -> Any:
    if type(value) is list:
        return [_copy_around_tensors(item) for item in value]
    if type(value) is dict:
        return {key: _copy_around_tensors(item) for key, item in value.items()}
    if not is_part_of_cache(value):
        return value
    result = copy.copy(value)
    vars(result).update(_copy_around_tensors(vars(value)))
    return result
