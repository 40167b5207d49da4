"""Shows a sharded optimizer's state as DTensors, which is how torch's checkpoints know shards.

Our shards hold most weights whole, so the ranks exchange their state, one tensor at a time.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from refleet import _fsdp
from refleet._comm.group import Group

# The shards that have some of a weight, each with its rows if it has only some.
Parts = list[tuple[int, tuple[int, int] | None]]


def spread(
    states: list[Mapping[str, Any]], weights: list[tuple[torch.Tensor, Parts]], group: Group
) -> list[dict[str, Any]]:
    """Takes this rank's state of each weight, and returns all of every weight's."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    ranks: Any = group._process_group
    outlines: list[Any] = [None] * group.size
    own = [{name: _outline(value) for name, value in state.items()} for state in states]
    dist.all_gather_object(outlines, own, ranks)
    device = weights[0][0].device
    mesh = DeviceMesh.from_group(ranks, device.type)
    result = []
    for index, (parameter, parts) in enumerate(weights):
        state = dict(outlines[parts[0][0]][index])
        for name, outline in state.items():
            if not torch.is_tensor(outline) or not outline.is_meta:
                continue
            shape = outline.shape if parts[0][1] is None else parameter.shape
            whole = torch.empty(shape, dtype=outline.dtype, device=device)
            for shard, rows in parts:
                part = whole if rows is None else whole[slice(*rows)]
                if shard == group.rank:
                    part.copy_(states[index][name])
                group.broadcast(part, shard)
            state[name] = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).clone()
        result.append(state)
    return result


def collect(
    state: Mapping[str, Any], parameter: torch.Tensor, parts: Parts, own_shard: int
) -> dict[str, Any]:
    """The reverse, for one weight. It also takes plain whole tensors. Every rank must call it."""
    own = dict(parts)
    result = {}
    for name, value in state.items():
        whole = value.full_tensor() if _fsdp.is_distributed(value) else value
        if own_shard not in own:
            continue
        result[name] = _own_part(whole, parameter, own[own_shard])
    return result


def _own_part(state: Any, parameter: torch.Tensor, rows: tuple[int, int] | None) -> Any:
    if not torch.is_tensor(state) or state.shape != parameter.shape or state.is_sparse:
        return state
    if rows is None and state.stride() == parameter.stride():
        return state
    part = slice(*rows or (None,))
    # A fused optimizer needs its state in the weight's layout.
    own = torch.empty_like(parameter.data[part], dtype=state.dtype, device=state.device)
    return own.copy_(state.detach()[part])


def _outline(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.cpu() if value.dim() == 0 else torch.empty_like(value, device="meta")
