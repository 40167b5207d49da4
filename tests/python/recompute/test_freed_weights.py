"""Weights whose storages are freed between forward and backward and filled again, as by FSDP."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import refleet as fleet
from allocations import allocator_bytes
from harness import assert_same, mlp, random_state, rows, squared
from rank_pool import on_ranks, process_group
from refleet._recompute import checkpoints
from regions import assert_equals_plain, directly


class Block(nn.Module):
    """A shard of its first bias has the type of its whole second one."""

    def __init__(self):
        super().__init__()
        self.way = directly
        self.layers = nn.Sequential(
            nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 32)
        )

    def forward(self, x):
        return x + self.way(self.layers, x)


class Net(nn.Module):
    def __init__(self, place, way):
        super().__init__()
        self.place, self.way = place, way
        self.first, self.blocks = nn.Linear(32, 32), nn.Sequential(Block(), Block(), Block())
        for block in self.blocks if place == "inside" else []:
            block.way = way

    def forward(self, x):
        x = self.first(x)
        if self.place == "around all":
            return self.way(self.blocks, x)
        for block in self.blocks:
            if self.place == "around and after":
                x = self.way(lambda x, block=block: block(x).sin(), x)
            else:
                x = (self.way if self.place == "around" else directly)(block, x)
        return x


def shard(net, world, setting="default"):
    from torch.distributed import fsdp

    options = {
        "mixed": {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "kept": {"reshard_after_forward": False},
    }.get(setting, {})
    if setting == "frozen":
        net.blocks[1].layers[0].requires_grad_(False)
    if setting == "mixed":
        for block in net.blocks:
            block.layers[1] = nn.LayerNorm(64)
    mesh = DeviceMesh.from_group(process_group(world), "cpu")
    for module in (*net.blocks, net):
        fsdp.fully_shard(module, mesh=mesh, **options)
    for block, following in itertools.pairwise(net.blocks) if setting == "prefetched" else []:
        block.set_modules_to_forward_prefetch([following])
    return net


def train_sharded(world, place, setting, way):
    torch.manual_seed(0)
    net, seen = shard(Net(place, way), world, setting), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    if way == "by name":
        strategy = fleet.DistributedStrategy()
        strategy.recompute_configs = {"checkpoints": ["blocks.0", "blocks.1.layers"]}
        checkpoints.install([net], strategy.recompute_configs)
    torch.manual_seed(world.rank)
    # FSDP makes a weight's storage in its first forward, and fills that again in the others.
    for _ in range(2):
        loss = squared(net, rows(16))
        loss.backward()
        gradients = [p.grad.to_local().clone() for p in net.parameters() if p.requires_grad]
        seen.append((loss, gradients, [buffer.clone() for buffer in net.buffers()]))
        optimizer.step()
        optimizer.zero_grad()
    return seen, random_state()


@on_ranks(2)
def test_regions_under_fsdp2(world):
    cases = [
        *itertools.product(["inside", "around"], ["default", "mixed", "kept", "frozen"]),
        ("around all", "default"),
        ("around all", "mixed"),
        ("around and after", "prefetched"),
    ]
    for case in cases:
        expected = train_sharded(world, *case, directly)
        for reentrant in (False, True):
            way = functools.partial(fleet.recompute, use_reentrant=reentrant)
            assert_same(train_sharded(world, *case, way), expected, f"{case}, {reentrant}")
    plain, named = (train_sharded(world, "", "mixed", way) for way in (directly, "by name"))
    assert_same(named, plain, "by name")


@on_ranks(2)
def test_a_region_keeps_no_copy_of_gathered_weights(world):
    net, kept = shard(Net("around", fleet.recompute), world), []
    squared(net, rows(2)).backward()
    assert allocator_bytes(lambda: kept.append(net(rows(2))))[1] < 4 * sum(
        parameter.numel() for parameter in net.blocks.parameters()
    )
    kept[0].sum().backward()


@on_ranks(2)
def test_programs_refuse_fsdp_by_name_and_budgets_its_first_version(world):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def first_version(net):
        return FullyShardedDataParallel(net, process_group(world), device_id=torch.device("cpu"))

    for wrap in (first_version, functools.partial(shard, world=world)):
        net = wrap(Net("", directly))
        with pytest.raises(ValueError, match="do not support FSDP"):
            fleet.compile(functools.partial(squared, net), net)
        squared(net, rows()).backward()
    with pytest.raises(ValueError, match="only its second version"), fleet.memory_budget("1GiB"):
        squared(first_version(Net("", directly)), rows())
    net = Net("", directly)
    step = fleet.compile(functools.partial(squared, net), net)
    shard(net, world)
    with pytest.raises(ValueError, match="do not support FSDP"):
        step(rows())


def offloaded(layer, refills_for_backward=True):
    """Frees the layer's weights whenever it is not running, as code for offloading does."""
    kept = {parameter: parameter.detach().clone() for parameter in layer.parameters()}

    def free(*_):
        for parameter in kept:
            parameter.untyped_storage().resize_(0)

    def fill(*_):
        for parameter, contents in kept.items():
            if parameter.untyped_storage().nbytes() == 0:
                parameter.untyped_storage().resize_(contents.nbytes)
                parameter.data.copy_(contents)

    def after_forward(_layer, _inputs, output):
        if not fleet.is_recomputing():
            free()
            if refills_for_backward:
                output.register_hook(fill)

    layer.register_forward_pre_hook(fill)
    layer.register_forward_hook(after_forward)
    free()
    return layer


@pytest.mark.parametrize("place", ["inside", "around"])
def test_weights_that_the_users_hooks_free_and_fill(region, place):
    def make_model():
        net = Net(place, directly)
        for block in net.blocks:
            offloaded(block)
        return net

    def scenario(net, way):
        net.way = way
        for block in net.blocks if place == "inside" else []:
            block.way = way
        squared(net, rows()).backward()

    assert_equals_plain(make_model, scenario, region)


@pytest.mark.parametrize("freed", ["input", "weight"])
def test_a_tensor_that_stays_freed_raises(region, freed):
    bias, x = nn.Parameter(rows()), rows()
    loss = region(lambda x: (x + bias).sin(), x).sum()
    storage = (x if freed == "input" else bias).untyped_storage()
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="has been freed since forward"):
        loss.backward()
    storage.resize_(64).fill_(0)


def test_a_buffer_that_only_the_first_run_fills_raises(region):
    table = torch.zeros(32)

    def block(x):
        if not fleet.is_recomputing():
            table.copy_(torch.arange(32))
        return (x + table).sin()

    with pytest.raises(RuntimeError, match="without first filling it"):
        region(block, rows().requires_grad_()).sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_eager_budget_does_not_recompute_from_a_resized_weight(frozen):
    def gradients(scope):
        torch.manual_seed(0)
        model = mlp(width=128, depth=8)
        model[4].requires_grad_(not frozen)
        offloaded(model[4])
        with scope:
            squared(model, rows(256, 128)).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients(fleet.memory_budget("1GiB")), gradients(contextlib.nullcontext()))
    with pytest.raises(RuntimeError, match="modified or freed"):
        gradients(fleet.memory_budget("min"))
