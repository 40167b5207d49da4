"""Keeps Ctrl-C from cutting a step short once the step has changed something."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from refleet import _native


@contextlib.contextmanager
def deferred_after_commit() -> Iterator[None]:
    """Once the core has made a lasting change, delays Ctrl-C until the block ends."""
    outer = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(outer) or getattr(outer, "func", None) is _handle:
        yield
        return
    deferred: list[tuple[Any, ...]] = []
    _native.hold_interruptions(False)
    try:
        signal.signal(signal.SIGINT, functools.partial(_handle, outer, deferred))
        yield
    finally:
        signal.signal(signal.SIGINT, outer)
        _native.hold_interruptions(False)
        if deferred:
            outer(*deferred[-1])


def _handle(outer: Callable[..., Any], deferred: list[tuple[Any, ...]], *arguments: Any) -> None:
    if _native.holds_interruptions():
        deferred.append(arguments)
    else:
        outer(*arguments)
