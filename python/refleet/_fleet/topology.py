"""The groups that a strategy's degrees divide a job's ranks into."""

import math
from typing import Any

from refleet._comm.group import Group
from refleet._strategy import DistributedStrategy


class AxisGroup(Group):
    """A group that also has Fleet's `nranks`, and in `ranks` its members' ranks in the job."""

    def __init__(self, world: Group, ranks: range) -> None:
        is_part = 1 < len(ranks) < world.size
        own = world.split(ranks[0]) if is_part else world if len(ranks) > 1 else Group()
        super().__init__(own._process_group)
        self.nranks, self.ranks = len(ranks), list(ranks)


def _sharding_degree(strategy: DistributedStrategy, workers: int) -> int:
    configs, name = strategy.hybrid_configs, "hybrid_configs"
    if strategy.sharding and configs["sharding_degree"] <= 1:
        configs, name = strategy.sharding_configs, "sharding_configs"
    degree: int = max(configs["sharding_degree"], 1) if workers > 1 else 1
    # Only a number above 1 is a choice: the defaults leave the replicas to the job's size.
    replicas = configs["dp_degree"] if configs["dp_degree"] > 1 else max(workers // degree, 1)
    if workers > 1 and degree * replicas != workers:
        raise ValueError(
            f"{name} asks for {replicas} x {degree} workers (dp_degree x sharding_degree), but the "
            f"job has {workers}. Change the degrees, or start that many"
        )
    return degree


class Topology:
    """The job's ranks, from `HybridCommunicateGroup.topology`. The last axis varies fastest."""

    def __init__(self, replicas: int, shards: int) -> None:
        self._sizes = {"data": replicas, "pipe": 1, "sharding": shards, "sep": 1, "model": 1}

    def get_hybrid_group_names(self) -> list[str]:
        return list(self._sizes)

    def get_dim(self, axis_name: str) -> int:
        if axis_name not in self._sizes:
            raise ValueError(f"there is no axis {axis_name!r}; use one of {', '.join(self._sizes)}")
        return self._sizes[axis_name]

    get_dim_size = get_dim

    def world_size(self) -> int:
        return math.prod(self._sizes.values())


class HybridCommunicateGroup:
    """This worker's place on each axis of parallelism. `get_hybrid_communicate_group` returns it.

    Neighbouring ranks share one sharded copy of the optimizer's state. The model and pipeline axes
    always have one member. A group also has Fleet's `nranks` and `ranks`.
    """

    def __init__(self, world: Group, strategy: DistributedStrategy) -> None:
        """Every rank must make it together, as `init` does."""
        degree, rank = _sharding_degree(strategy, world.size), world.rank
        first = rank - rank % degree
        self._sharding = AxisGroup(world, range(first, first + degree))
        self._data = AxisGroup(world, range(rank % degree, world.size, degree))
        self._model = AxisGroup(world, range(rank, rank + 1))

    def topology(self) -> Any:
        """Has Fleet's `get_hybrid_group_names()`, `get_dim(name)` and `world_size()`."""
        return Topology(self._data.size, self._sharding.size)

    def get_global_rank(self) -> int:
        """This worker's rank in the job."""
        return self._model.ranks[0]

    def get_data_parallel_group(self) -> Group:
        """The workers that hold the same shard."""
        return self._data

    def get_data_parallel_rank(self) -> int:
        """This worker's rank among those that hold its shard."""
        return self._data.rank

    def get_data_parallel_world_size(self) -> int:
        """How many workers hold each shard."""
        return self._data.size

    def get_data_parallel_group_src_rank(self) -> int:
        """The job's rank of the first worker that holds this shard."""
        return self._data.ranks[0]

    def get_sharding_parallel_group(self) -> Group:
        """The workers that together hold one copy of the optimizer's state."""
        return self._sharding

    def get_sharding_parallel_rank(self) -> int:
        """The number of this worker's shard."""
        return self._sharding.rank

    def get_sharding_parallel_world_size(self) -> int:
        """How many shards there are."""
        return self._sharding.size

    def get_model_parallel_group(self) -> Group:
        """This worker alone."""
        return self._model

    def get_model_parallel_rank(self) -> int:
        """Always 0."""
        return self._model.rank

    def get_model_parallel_world_size(self) -> int:
        """Always 1."""
        return self._model.size

    def get_model_parallel_group_src_rank(self) -> int:
        """This worker's rank in the job."""
        return self._model.ranks[0]

    def get_stage_id(self) -> int:
        """Always 0."""
        return self._model.rank

    def get_pipe_parallel_world_size(self) -> int:
        """Always 1."""
        return self._model.size
