"""Groups of workers, and joining a launcher's job, over torch.distributed."""

import functools
import numbers
import os
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from refleet import _native

# How long torch has, past the timeout, to raise an error of its own at start-up.
_GRACE_SECONDS = 2.0
# The timeout of each job that init() joined, since torch does not pass it on to subgroups.
_timeouts: "weakref.WeakKeyDictionary[Any, timedelta]" = weakref.WeakKeyDictionary()


class Group:
    """Workers that communicate. Every member must make the same calls in the same order.

    The calls are not differentiable, and in a group of one they do nothing. They raise
    RuntimeError if a member has died, or has not taken part within the timeout.

    Attributes:
        rank: This worker's number, from 0.
        size: How many workers there are.
    """

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        """The constructor wraps torch's `process_group`. With none, this worker is alone."""
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "a group must come from init(), or be a torch.distributed.ProcessGroup that this "
                f"worker belongs to, not {process_group!r}"
            )
        self._process_group = process_group
        self.rank: int = 0 if process_group is None else process_group.rank()
        self.size: int = 1 if process_group is None else process_group.size()

    @property
    def local_rank(self) -> int | None:
        """This worker's number on its machine, to pick a device by. None if no launcher says."""
        if job := _native.find_rendezvous(dict(os.environb)):
            return job.local_rank
        return None if dist.is_initialized() else 0

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor with its sum over the group."""
        native_group(self, tensor.device).all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns every member's tensor, stacked by rank along a new first axis."""
        return native_group(self, tensor.device).all_gather(tensor)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """Replaces the tensor with that of the member whose rank is `root`."""
        native_group(self, tensor.device).broadcast(tensor, root)

    def split(self, color: int) -> "Group":
        """Returns the members that pass the same `color`, in rank order. For `init`'s group."""
        if self.size == 1:
            return self
        if self._process_group is not dist.group.WORLD:
            raise ValueError("only a group from init() can be split; use torch's new_group()")
        colors: list[Any] = [None] * self.size
        dist.all_gather_object(colors, color)
        parts: dict[int, Any] = {
            each: dist.new_group(
                [rank for rank, other in enumerate(colors) if other == each],
                timeout=_timeouts.get(self._process_group),
            )
            for each in sorted(set(colors))
        }
        return Group(parts[color])

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"


def as_group(group: "Group | dist.ProcessGroup | None") -> Group:
    return world_group() if group is None else group if isinstance(group, Group) else Group(group)


def native_group(group: Group, device: torch.device) -> _native.Group:
    if group._process_group is None or group.size == 1:
        return _native.Group()
    if torch.device(device.type) not in group._process_group._device_types:
        raise RuntimeError(
            f"the process group has no backend for tensors on {device.type}; start it with "
            'refleet\'s init(), or name a backend for each device, as in "cpu:gloo,cuda:nccl"'
        )
    return _native.Group(group._process_group._get_backend(device))


def device_for(group: Group, tensors: Iterable[torch.Tensor]) -> torch.device:
    """A device that the group has a backend for: the CPU, or else preferably a tensor's."""
    if group._process_group is None or group.size == 1:
        return torch.device("cpu")
    served = group._process_group._device_types
    devices = [torch.device("cpu"), *(tensor.device for tensor in tensors), *served]
    return next(device for device in devices if torch.device(device.type) in served)


def world_group(*, timeout: float | None = None) -> Group:
    """The group of all ranks, which `refleet.init` returns. The first call joins the job."""
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real | None):
        raise TypeError(f"the timeout must be a number of seconds, not {timeout!r}")
    limit = timedelta(seconds=_native.choose_timeout(timeout))
    if not dist.is_initialized():
        job = _native.read_rendezvous(dict(os.environb))
        if job is None:
            return Group()
        _join(job, limit)
    world = Group(dist.group.WORLD)
    if timeout is not None and world.size > 1 and limit != _timeouts.get(dist.group.WORLD):
        raise ValueError(
            "torch.distributed has already been started. Give the timeout to the first call of "
            "init(), or to your own call of init_process_group()."
        )
    return world


def _join(job: _native.Rendezvous, timeout: timedelta) -> None:
    backends = "gloo"
    if device := torch.accelerator.current_accelerator(check_available=True):
        backends = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    start = functools.partial(
        dist.init_process_group,
        backends,
        init_method=f"tcp://{job.address}",
        timeout=timeout,
        world_size=job.size,
        rank=job.rank,
    )
    # torch raises in time if another rank is missing, but waits for ever if rank 0 is.
    seconds = timeout.total_seconds() + _GRACE_SECONDS
    try:
        _native.run_or_exit(start, seconds, f"joining the job at {job.address}")
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {job.rank} of {job.size} could not join the job at {job.address}: a "
            f"rank has died or is stuck, or the address cannot be used. torch said: {error}"
        ) from error
    _timeouts[dist.group.WORLD] = timeout
