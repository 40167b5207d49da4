"""group_sharded_parallel(), which switches sharding on by a call."""

import copy
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

from refleet._comm.group import Group, as_group
from refleet._fleet.data_parallel import average_after_backward
from refleet._fleet.topology import AxisGroup
from refleet._strategy import DistributedStrategy
from refleet._support.arguments import as_list
from refleet._train import job_defaults
from refleet._train.distributed_optimizer import DistributedOptimizer, distributed_optimizer

_STAGES = {"os": 1, "os_g": 2, "p_g_os": 3}


def group_sharded_parallel(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    level: str,
    scaler: torch.amp.GradScaler | None = None,
    group: "Group | dist.ProcessGroup | None" = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int | None = None,
    segment_size: int | None = None,
    sync_comm: bool = False,
    dp_group: "Group | dist.ProcessGroup | None" = None,
    exclude_layer: Iterable[object] | None = None,
    *,
    max_grad_norm: float | None = None,
) -> tuple[torch.nn.Module, DistributedOptimizer, torch.amp.GradScaler | None]:
    """Shards the training over `group`, and returns the same model, an optimizer and `scaler`.

    The model becomes a `distributed_model`, whose gradients are averaged when backward ends. The
    other switches of the strategy that `init` has stored apply too. Every rank must call it.

    Args:
        level: "os" is stage 1, "os_g" stage 2, and "p_g_os" stage 3.
        offload: As `sharding_configs.optimize_offload`.
        sync_buffers: Has no effect, since all ranks always start from rank 0's buffers.
        buffer_max_size: The most bytes of gradients in one message, as `fuse_grad_size_in_MB`.
        segment_size: Has no effect on the weights, and is ignored. So are `sync_comm` and
            `exclude_layer`.
        max_grad_norm: As in `distributed_optimizer`.
        dp_group: With it, or with a `group` from `get_hybrid_communicate_group`, all ranks of the
            job train one model, and only the size of `group` counts.
    """
    if level not in _STAGES:
        raise ValueError(f"level is {level!r}; it must be one of {', '.join(map(repr, _STAGES))}")
    group = as_group(group)
    strategy = copy.deepcopy(job_defaults.strategy) or DistributedStrategy()
    strategy.hybrid_configs = {"sharding_degree": 1}
    strategy.sharding_configs = {
        "sharding_degree": group.size,
        "stage": _STAGES[level],
        "optimize_offload": offload,
    }
    strategy.sharding = True
    if buffer_max_size is not None:
        strategy.fuse_grad_size_in_MB = math.ceil(buffer_max_size / 2**20)
    ranks = None if dp_group is not None or isinstance(group, AxisGroup) else group
    sharded = distributed_optimizer(
        optimizer, strategy, model, max_grad_norm=max_grad_norm, group=ranks
    )
    for each in as_list(model):
        average_after_backward(each, sharded._group)
    return model, sharded, scaler
