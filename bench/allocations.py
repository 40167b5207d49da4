"""Measures CPU tensor memory with torch's profiler, as an independent check on refleet's count."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def _allocations(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        if event.tag == _EventType.Allocation:
            yield event
        yield from _allocations(event.children)


def allocator_bytes(action: Callable[[], object]) -> tuple[int, int]:
    """Returns the most bytes that `action` holds at once, and the bytes that it leaves behind."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        action()
    results: Any = run.profiler
    events = _allocations(results.kineto_results.experimental_event_tree())
    sizes: dict[int, int] = {}
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        block = event.extra_fields
        if block.alloc_size > 0:
            sizes[block.ptr] = block.alloc_size
            live += block.alloc_size
            peak = max(peak, live)
        else:
            # The profiler may also report the freeing of a block from before `action`.
            live -= sizes.pop(block.ptr, 0)
    return peak, live


def allocator_peak(action: Callable[[], object]) -> int:
    return allocator_bytes(action)[0]
