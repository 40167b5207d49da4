"""Measures time and peak memory on a device with torch's own tools. Trial runs may use the CPU."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch

from allocations import allocator_peak


class Meter:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._backend: Any = torch.cuda if self.device.type == "cuda" else torch.accelerator
        self._is_cpu = self.device.type == "cpu"
        if self.device.index is not None and not self._is_cpu:
            torch.accelerator.set_device_index(self.device.index)
        # Make cuBLAS allocate its lasting workspace for each thread now. Later it could land in a
        # large segment and keep that reserved between steps, for every way to use uncounted.
        layer = torch.nn.Linear(64, 64, device=self.device, dtype=torch.bfloat16)
        layer(layer.weight).sum().backward()

    def name(self) -> str:
        return torch.cuda.get_device_name() if self.device.type == "cuda" else str(self.device)

    def wait(self) -> None:
        if not self._is_cpu:
            self._backend.synchronize()

    def clean(self) -> None:
        """Leaves nothing in the allocator's cache."""
        gc.collect()
        self.wait()
        if not self._is_cpu:
            self._backend.empty_cache()

    def _read(self, statistic: str, field: str) -> int:
        return 0 if self._is_cpu else int(self._backend.memory_stats()[f"{statistic}.all.{field}"])

    def requested(self) -> int:
        return self._read("requested_bytes", "current")

    def reserved(self) -> int:
        return self._read("reserved_bytes", "current")

    def ever_reserved(self) -> int:
        return self._read("reserved_bytes", "allocated")

    def time(self, action: Callable[[], object]) -> tuple[float, float]:
        """Returns the seconds until the device finished, and those until `action` returned."""
        self.wait()
        start = time.perf_counter()
        action()
        returned = time.perf_counter()
        self.wait()
        return time.perf_counter() - start, returned - start

    def peak(self, action: Callable[[], object]) -> dict[str, int | None]:
        """Returns how far memory rises during `action`, starting with an empty allocator cache."""
        self.clean()
        if self._is_cpu:
            return {"requested": allocator_peak(action), "reserved": None}
        requested, reserved = self.requested(), self.reserved()
        self._backend.reset_peak_memory_stats()
        action()
        self.wait()
        return {
            "requested": self._read("requested_bytes", "peak") - requested,
            "reserved": self._read("reserved_bytes", "peak") - reserved,
        }
