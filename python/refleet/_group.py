"""Groups of workers, over torch.distributed."""

import os
from typing import Any

import torch
import torch.distributed as dist

from refleet import _native


class Group:
    """Workers that communicate. Every member must make the same calls in the same order.

    The calls are not differentiable, and in a group of one they do nothing.

    Attributes:
        rank: This worker's number, from 0.
        size: How many workers there are.
    """

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        """Wraps one of torch's groups. With none, this worker is alone."""
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "a group must come from init(), or be a torch.distributed.ProcessGroup that this "
                f"worker belongs to, not {process_group!r}"
            )
        self._process_group = process_group
        self.rank: int = 0 if process_group is None else process_group.rank()
        self.size: int = 1 if process_group is None else process_group.size()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor with its sum over the group."""
        native_group(self, tensor.device).all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every member's tensor, stacked by rank along a new first axis."""
        return native_group(self, tensor.device).all_gather(tensor)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """Replaces the tensor with that of the member `root`."""
        native_group(self, tensor.device).broadcast(tensor, root)

    def split(self, color: int) -> "Group":
        """For a group from `init`: the members that pass the same `color`, in the order of rank."""
        if self.size == 1:
            return self
        if self._process_group is not dist.group.WORLD:
            raise ValueError("only a group from init() can be split; use torch's new_group()")
        colors: list[Any] = [None] * self.size
        dist.all_gather_object(colors, color)
        parts: dict[int, Any] = {
            each: dist.new_group([rank for rank, other in enumerate(colors) if other == each])
            for each in sorted(set(colors))
        }
        return Group(parts[color])

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"


def native_group(group: Group, device: torch.device) -> _native.Group:
    if group._process_group is None:
        return _native.Group()
    return _native.Group(group._process_group._get_backend(device))


def init() -> Group:
    """Joins the job that torchrun started, or with no launcher returns a group of one.

    It starts torch.distributed unless you have.
    """
    if not dist.is_initialized():
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group()
        elif any(int(os.environ.get(name, 1)) > 1 for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")):
            raise RuntimeError(
                "an MPI launcher started this process, but Python jobs join through "
                "torch.distributed. Use torchrun, or call init_process_group() first."
            )
        else:
            return Group()
    return Group(dist.group.WORLD)
