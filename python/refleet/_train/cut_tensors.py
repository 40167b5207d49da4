"""Saves FSDP2's tensors as this rank's rows, and makes them again from the rows that are loaded."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from refleet import _fsdp


class CutTensors:
    """Collects the tensors that `to_local` has met, for the core."""

    def __init__(self, rank: int | None) -> None:
        """`rank` is None where it does not matter which shard a rank has."""
        self.found: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self.shards = 1
        self._rank = rank

    def to_local(self, value: Any) -> Any:
        if not _fsdp.is_distributed(value):
            return value
        mesh, (*replicas, last) = value.device_mesh, value.placements
        shards, shard = mesh.shape[-1], mesh.get_coordinate()[-1]
        is_usual = last.is_shard(0) and all(each.is_replicate() for each in replicas)
        is_usual = is_usual and (not self.found or shards == self.shards)
        if not is_usual or (self._rank is not None and shard != self._rank % shards):
            raise ValueError(
                f"it has a tensor that is placed as {value.placements} on {mesh}, but only shards "
                "of rows over neighbouring ranks can be saved. Use torch.distributed.checkpoint"
            )
        local, rows = value._local_tensor.detach(), value.shape[0]
        self.found.append((value, local, min(shard * -(-rows // shards), rows)))
        self.shards = shards
        return local


def like(sharded: Any, state: Any) -> Any:
    """Shards each tensor of `state` that is no scalar as `sharded` is, if that is FSDP2's."""

    def convert(local: Any) -> Any:
        if not torch.is_tensor(local) or local.dim() == 0:
            return local
        if local.shape != sharded._local_tensor.shape:
            raise ValueError(
                "it has optimizer state that is not shaped like its weight, and so cannot be "
                "sharded with it. Use torch.distributed.checkpoint, or load the model alone"
            )
        from torch.distributed.tensor import DTensor

        layout = {"shape": sharded.shape, "stride": sharded.stride()}
        on_mesh = DTensor.from_local(local, sharded.device_mesh, sharded.placements, **layout)
        # FSDP2 may keep its shards on the host.
        return on_mesh.to(sharded.device)

    return tree_map(convert, state) if _fsdp.is_distributed(sharded) else state
