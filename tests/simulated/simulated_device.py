"""The device "sim", for tests with no GPU. Importing this makes it the process's accelerator.

It is also `torch.sim`, with the part of `torch.cuda`'s interface that the tests use. Its clock
makes plans repeatable, and says nothing about a real device's speed.
"""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_library = ctypes.CDLL(str(Path(__file__).with_name("libsimulated_device.so")))
_library.sim_exchange_capacity.restype = ctypes.c_int64


class Counts(ctypes.Structure):
    """As in counts.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("launches", "flops", "traffic", "nanoseconds", "waits", "faults")
    )

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(getattr(self, name) - getattr(earlier, name) for name, *_ in self._fields_))


def counts() -> Counts:
    """The running totals. Subtract two for what happened between them."""
    totals = Counts()
    _library.sim_read_counts(ctypes.byref(totals))
    return totals


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """Within it, blocks over 4 MiB hold no data, and ops on them are counted but not computed."""
    synchronize()
    _library.sim_set_counting(True)
    try:
        yield
    finally:
        synchronize()
        _library.sim_set_counting(False)


@contextlib.contextmanager
def capacity(size: int) -> Iterator[None]:
    """Within it, the device has this many bytes, not 80 GiB."""
    empty_cache()
    usual = _library.sim_exchange_capacity(ctypes.c_int64(size))
    try:
        yield
    finally:
        _library.sim_exchange_capacity(ctypes.c_int64(usual))


def add_backend(group: torch.distributed.ProcessGroup) -> None:
    """Lets a Gloo group sum, scatter, gather and broadcast this device's tensors."""
    torch.ops.sim.add_backend(group.boxed())  # type: ignore[attr-defined]


def manual_seed_all(seed: int) -> None:
    _library.sim_set_generator(ctypes.c_uint64(seed), ctypes.c_uint64(0))


def get_rng_state(device: object = None) -> torch.Tensor:
    state = (ctypes.c_uint64 * 2)()
    _library.sim_read_generator(state)
    return torch.tensor(list(bytes(state)), dtype=torch.uint8, device="cpu")


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    _library.sim_set_generator(*map(ctypes.c_uint64, struct.unpack("QQ", bytes(state.tolist()))))


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without it torch takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(index: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def stream(chosen: torch.Stream) -> torch.Stream:
    return chosen


Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
memory_stats = torch.accelerator.memory_stats
memory_allocated = torch.accelerator.memory_allocated
memory_reserved = torch.accelerator.memory_reserved
max_memory_allocated = torch.accelerator.max_memory_allocated
max_memory_reserved = torch.accelerator.max_memory_reserved
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
mem_get_info = torch.accelerator.get_memory_info

# torch has no Meta kernel for this op, and counting needs one.
_meta_kernels = torch.library.Library("aten", "IMPL", "Meta")  # type: ignore[no-untyped-call]
_meta_kernels.impl(  # type: ignore[no-untyped-call]
    "batch_norm_update_stats", lambda x, mean, variance, _: (mean.clone(), variance.clone())
)

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
