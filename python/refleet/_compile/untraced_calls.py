"""Refuses calls that are not ops, which a capture would miss and a program would leave out."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import cuda

from refleet import _native
from refleet._errors import refusal


@contextlib.contextmanager
def _replaced(owner: object, name: str, substitute: Callable[..., Any]) -> Iterator[None]:
    """Patches a function while capturing. `substitute` gets the original as its first argument.

    Captures take turns, so no two of these patches overlap.
    """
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
    """Lets code under torch.compile run uncompiled, and refuses the step afterwards.

    Neither Inductor's launcher nor Dynamo's entry to a function expects an error from a capture.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    callbacks: list[object] = []
    if not hasattr(dynamo, "_callback_from_stance"):
        yield
        return
    try:
        # Every entry to a compiled function calls this, and None means eager.
        with _replaced(dynamo, "_callback_from_stance", lambda f, x: callbacks.append(f(x))):
            yield
    except Exception:
        if not any(callbacks):
            raise
    if any(callbacks):
        raise refusal(
            "it calls code under torch.compile, whose kernels are not ops",
            "Pass the blocks without torch.compile",
        )


class UntracedCalls:
    """Checks one capture's forward and backward for compiled code and for waits on CUDA work.

    A program runs on one stream, so it needs no waits between streams that branch from that one. A
    wait for any other work would be lost.
    """

    def __init__(self) -> None:
        has_cuda = cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._streams = [cuda.current_stream()] if has_cuda else []
        self._events: set[cuda.Event] = set()

    @contextlib.contextmanager
    def refused(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_refusing_compiled_code())
            if self._streams:
                stack.enter_context(_checked(cuda.Event, "record", self._record))
                stack.enter_context(_checked(cuda.Event, "wait", self._wait))
                stack.enter_context(_checked(cuda.Event, "synchronize", self._require_own_event))
                stack.enter_context(_checked(cuda.Stream, "synchronize", self._require_own_stream))
            yield

    def _is_own(self, stream: Any) -> bool:
        return any(
            (stream.device, stream.stream_id) == (own.device, own.stream_id)
            for own in self._streams
        )

    def _record(self, event: cuda.Event, stream: Any = None) -> None:
        if self._is_own(cuda.current_stream() if stream is None else stream):
            self._events.add(event)
        else:
            self._events.discard(event)

    def _wait(self, event: cuda.Event, stream: Any = None) -> None:
        self._require_own_event(event)
        self._streams.append(cuda.current_stream() if stream is None else stream)

    def _require_own_event(self, event: cuda.Event) -> None:
        if event not in self._events:
            _refuse_wait()

    def _require_own_stream(self, stream: cuda.Stream) -> None:
        if not self._is_own(stream):
            _refuse_wait()


def _refuse_wait() -> None:
    raise refusal(
        "it waits for a stream or an event whose work may have begun outside it, and a program "
        "would not repeat that wait",
        "Wait before the step, or begin the side stream's work with its wait_stream() on the "
        "step's stream",
    )
