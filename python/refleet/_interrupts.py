"""Keeps Ctrl-C from cutting a step short once the step has changed something."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from refleet import _native


class _Handler:
    def __init__(self, outer: Callable[..., Any]) -> None:
        self.outer = outer
        self.held: Callable[[], Any] | None = None

    def __call__(self, *arguments: Any) -> None:
        if _native.holds_interruptions():
            self.held = functools.partial(self.outer, *arguments)
        else:
            self.outer(*arguments)


@contextlib.contextmanager
def whole_or_not_at_all() -> Iterator[None]:
    """An interrupt that comes after the core's first lasting change waits for the end."""
    outer = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(outer) or isinstance(outer, _Handler):
        yield
        return
    handler = _Handler(outer)
    _native.hold_interruptions(False)
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, outer)
        _native.hold_interruptions(False)
        if handler.held is not None:
            handler.held()
