"""Refuses calls that a capture's ops do not show, and that a program would therefore leave out."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from refleet import _native
from refleet._errors import refusal


@contextlib.contextmanager
def _replaced(owner: object, name: str, substitute: Callable[..., Any]) -> Iterator[None]:
    """`substitute` gets the original first. Captures take turns, so no two of these overlap."""
    original = getattr(owner, name)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if _native.is_capturing():
            return substitute(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _checked(owner: object, name: str, check: Callable[..., None]) -> AbstractContextManager[None]:
    def checked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return _replaced(owner, name, checked)


@contextlib.contextmanager
def _refusing_compiled_code() -> Iterator[None]:
    """Such code runs uncompiled, and the refusal follows.

    Inductor's launcher does not expect the error that a capture gives for data_ptr(), nor Dynamo
    one as it enters a function.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    met: list[object] = []
    if not hasattr(dynamo, "_callback_from_stance"):
        yield
        return
    try:
        # Every entry to a compiled function calls this, and None means eager.
        with _replaced(dynamo, "_callback_from_stance", lambda ask, it: met.append(ask(it))):
            yield
    except Exception:
        if not any(met):
            raise
    if any(met):
        raise refusal(
            "it calls code under torch.compile, whose kernels are not ops",
            "Pass the blocks without torch.compile",
        )


class UnseenCalls:
    """For one capture's forward and backward.

    A program runs on one stream, which makes needless the waits between streams that branch from
    it. A wait for any other work would be lost.
    """

    def __init__(self) -> None:
        has_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._streams = [torch.cuda.current_stream()] if has_cuda else []
        self._events: set[torch.cuda.Event] = set()

    @contextlib.contextmanager
    def refused(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_refusing_compiled_code())
            if self._streams:
                stack.enter_context(_checked(torch.cuda.Event, "record", self._record))
                stack.enter_context(_checked(torch.cuda.Event, "wait", self._wait))
                stack.enter_context(_checked(torch.cuda.Event, "synchronize", self._require_own))
                stack.enter_context(_checked(torch.cuda.Stream, "synchronize", self._drain))
            yield

    def _is_own(self, stream: Any) -> bool:
        return any(
            (stream.device, stream.stream_id) == (own.device, own.stream_id)
            for own in self._streams
        )

    def _record(self, event: torch.cuda.Event, stream: Any = None) -> None:
        if self._is_own(torch.cuda.current_stream() if stream is None else stream):
            self._events.add(event)
        else:
            self._events.discard(event)

    def _wait(self, event: torch.cuda.Event, stream: Any = None) -> None:
        self._require_own(event)
        self._streams.append(torch.cuda.current_stream() if stream is None else stream)

    def _require_own(self, event: torch.cuda.Event) -> None:
        if event not in self._events:
            _refuse_wait()

    def _drain(self, stream: torch.cuda.Stream) -> None:
        if not self._is_own(stream):
            _refuse_wait()


def _refuse_wait() -> None:
    raise refusal(
        "it waits for a stream or an event whose work may have begun outside it, and a program "
        "would not repeat that wait",
        "Wait before the step, or begin the side stream's work with its wait_stream() on the "
        "step's stream",
    )
