"""Sharding's stage 3: puts a model under FSDP2, and gives its optimizer the new parameters."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from refleet import _fsdp
from refleet._comm.group import Group
from refleet._support.param_groups import parameters_of

_HALF_DTYPES = (torch.half, torch.bfloat16)


class CallOrder:
    """Notices ranks that call different blocks, for which FSDP2 mixes the shards of those up."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._blocks = 0
        self._hash = 0

    def watch(self, block: Module) -> None:
        self._blocks += 1
        block.register_forward_pre_hook(functools.partial(self._note, self._blocks))

    def require_same(self, device: torch.device) -> None:
        own, self._hash = torch.tensor(self._hash, device=device), 0
        if not self._group.all_gather(own).eq(own).all():
            raise RuntimeError(
                "the ranks have called different blocks, which sharding's stage 3 cannot gather, "
                "so this update was dropped. Call the same ones on all ranks, or use stage 2"
            )

    def _note(self, block: int, *_: object) -> None:
        self._hash = hash((self._hash, block))


def is_fully_sharded(optimizer: torch.optim.Optimizer, group: Group) -> bool:
    """Raises ValueError for a mix of parameters that neither FSDP2 nor we alone would reduce."""
    trained = [each for each in parameters_of(optimizer) if each.requires_grad]
    sharded: list[Any] = list(filter(_fsdp.is_distributed, trained))
    if not sharded or (group.size == 1 and sharded[0].device_mesh.size() > 1):
        return False
    if len(sharded) < len(trained):
        raise ValueError(
            "only some of the optimizer's parameters are under fully_shard; apply it to the whole "
            "model too, or give the others to another optimizer"
        )
    for parameter in sharded:
        if (mesh := parameter.device_mesh).size() != group.size:
            raise ValueError(
                f"a parameter is sharded over {mesh.size()} ranks, but the optimizer's group has "
                f"{group.size}; pass the mesh's ranks as `group`"
            )
    return True


def require_mesh(optimizer: torch.optim.Optimizer, group: Group, degree: int) -> None:
    """Raises ValueError on all ranks unless `shard` can make a mesh of their weights' devices."""
    if degree < group.size and group._process_group is not torch.distributed.group.WORLD:
        raise ValueError(
            "sharding's stage 3 can have replicas only in the group of init(); make the degree "
            "this group's size, or apply fully_shard yourself with a mesh of two dimensions"
        )
    device = parameters_of(optimizer)[0].device
    if device.type == "cpu":
        return
    # FSDP2 would move the model to the current device, so that all ranks shared the first.
    is_other = torch.tensor(device.index != torch.accelerator.current_device_index(), device=device)
    for rank in group.all_gather(is_other).nonzero().flatten().tolist():
        raise ValueError(
            f"sharding's stage 3 runs on the current device, but rank {rank} has its weights on "
            "another; call torch.accelerator.set_device_index() with theirs first"
        )


def require_shardable(optimizer: torch.optim.Optimizer, models: list[Module], casts: bool) -> None:
    """Changes nothing. `casts` says that there is pure half precision."""
    places = [id(each) for model in models for each in model.parameters()]
    in_optimizer = set(map(id, parameters_of(optimizer)))
    if not set(places) >= in_optimizer:
        raise ValueError(
            "sharding's stage 3 replaces the model's parameters, so it needs the modules that hold "
            "all of the optimizer's; pass them as model="
        )
    trained = {id(each) for model in models for each in model.parameters() if each.requires_grad}
    if not trained <= in_optimizer:
        raise ValueError(
            "sharding's stage 3 replaces all the model's parameters, but this optimizer trains "
            "only some, and another would keep the old ones. Freeze the rest, or apply torch's "
            "fully_shard yourself before you make the optimizers"
        )
    if len(set(places)) < len(places):
        raise ValueError(
            "sharding's stage 3 cannot take models that share a weight; pass one model"
        )
    for model in models:
        if type(model).forward is Module.forward:
            raise ValueError(
                f"sharding's stage 3 gathers weights in forward, which a {type(model).__name__} "
                "lacks; pass a list of the modules that you call"
            )
        if any(map(_fsdp.is_managed, model.modules())):
            raise ValueError(
                "a part of the model is under FSDP already; apply fully_shard to the rest too, and "
                "leave sharding off"
            )
        for obstacle in _obstacles(optimizer, model, casts):
            raise ValueError(
                f"FSDP2, which runs sharding's stage 3, cannot take {obstacle}; change that, or "
                "use stage 2"
            )


def _obstacles(optimizer: torch.optim.Optimizer, model: Module, casts: bool) -> Iterator[str]:
    # By name, since other libraries' classes fail on DTensors as torch's do.
    for kind in type(optimizer).__mro__:
        if kind.__name__ in ("Rprop", "Adafactor"):
            yield kind.__name__
    for name, weight in model.named_parameters():
        if weight.dim() == 0 or weight.numel() == 0 or weight.is_complex():
            yield f"'{name}', which is a scalar, empty or complex"
        if not weight.is_contiguous():
            yield f"'{name}', which is not contiguous"
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield f"the hooks of '{name}'"
        state = filter(torch.is_tensor, tree_leaves(optimizer.state.get(weight, {})))
        if any(each.shape not in ((), weight.shape) for each in state):
            yield f"the optimizer's state for '{name}', which is not shaped like that weight"
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and (
            module.sparse or module.max_norm is not None
        ):
            yield f"the embedding '{name}', which is sparse or has a max_norm"
    seen: set[int] = set()
    for unit in () if casts else (*_blocks(model, _count_uses(model)), model):
        own = [each for each in unit.parameters() if each.requires_grad and id(each) not in seen]
        seen.update(map(id, own))
        if len({each.dtype for each in own}) > 1:
            name = type(unit).__name__
            yield f"trainable weights of several dtypes in one {name} without pure half precision"


def shard(
    optimizer: torch.optim.Optimizer,
    models: list[Module],
    group: Group,
    degree: int,
    half: torch.dtype | None,
) -> CallOrder:
    """Each block is gathered by itself, and the rest of a model with the model."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = _mesh(group, degree, parameters_of(optimizer)[0].device)
    policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
    order = CallOrder(group)
    # By name, so that each whole weight is freed as soon as it has been sharded.
    names = {
        id(parameter): (model, name)
        for model in models
        for name, parameter in model.named_parameters()
    }
    groups = [[names[id(each)] for each in own["params"]] for own in optimizer.param_groups]
    states = {
        names[id(each)]: state for each, state in optimizer.state.items() if id(each) in names
    }
    in_optimizer = set(map(id, parameters_of(optimizer)))
    optimizer.state.clear()
    for own in optimizer.param_groups:
        own["params"].clear()
    for model in models:
        # A kernel wants a norm's weights in the dtype of its running statistics.
        norms = [each for each in model.modules() if half and _has_statistics(each)]
        for unit in dict.fromkeys((*norms, *_blocks(model, _count_uses(model)), model)):
            if half is not None:
                _cast(unit, in_optimizer, torch.float32 if unit in norms else half)
            order.watch(unit)
            unit.register_forward_hook(functools.partial(_copy_aliases, unit is model))
            fully_shard(
                unit, mesh=mesh, mp_policy=MixedPrecisionPolicy() if unit in norms else policy
            )
        model.register_forward_hook(_reshard_after_evaluation)
        # Ranks may use different experts. Older releases of torch then fail or mix them up.
        if reduce_unused := getattr(model, "set_reduce_scatter_unused_params", None):
            reduce_unused(True)
    for own, places in zip(optimizer.param_groups, groups, strict=True):
        own["params"].extend(model.get_parameter(name) for model, name in places)
    for (model, name), state in states.items():
        parameter = model.get_parameter(name)
        optimizer.state[parameter] = {key: _like(parameter, each) for key, each in state.items()}
    if half is not None:
        _fix_gradient_dtypes(optimizer, models)
    return order


def _copy_aliases(is_root: bool, module: Module, args: object, result: object) -> object:
    """A weight is about to be freed, and an in-place op on a view would drop FSDP2's hook on it."""
    weights = {_storage_id(each) for each in module.parameters() if not _fsdp.is_distributed(each)}

    def is_alias(value: object) -> bool:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return False
        # The outermost module keeps its weights for backward, and its logits are large.
        needs_hook = value.requires_grad and (value is result or not is_root)
        return (needs_hook and value._is_view()) or _storage_id(value) in weights

    if not any(map(is_alias, tree_leaves(result))):
        return result
    return tree_map(lambda value: value.clone() if is_alias(value) else value, result)


def _storage_id(tensor: torch.Tensor) -> int:
    """`untyped_storage()` would compute a budget's deferred logits."""
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def _reshard_after_evaluation(model: Any, args: object, result: object) -> None:
    """FSDP2 leaves that to backward, and until then `parameters()` gives temporary copies."""
    if not torch.is_grad_enabled():
        model.reshard()


def _has_statistics(module: Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and any(True for _ in module.parameters())


def _mesh(group: Group, degree: int, device: torch.device) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    ranks: Any = group._process_group
    if degree == group.size:
        return DeviceMesh.from_group(ranks, device.type)
    axes: Any = [group.split(color)._process_group for color in divmod(group.rank, degree)[::-1]]
    layout = torch.arange(group.size).view(-1, degree)
    return DeviceMesh.from_group(axes, device.type, layout, mesh_dim_names=("replica", "shard"))


def _count_uses(module: Module) -> collections.Counter[int]:
    return collections.Counter(
        id(each) for _, each in module.named_parameters(remove_duplicate=False)
    )


def _blocks(module: Module, uses: collections.Counter[int]) -> Iterator[Module]:
    """The items of the outermost lists that have a forward, and weights that nothing else uses."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    for child in module.children():
        own = _count_uses(child)
        is_alone = own and all(uses[key] == count for key, count in own.items())
        is_nested_list = isinstance(child, torch.nn.Sequential) and all(map(_has_parts, child))
        if (
            is_list
            and is_alone
            and type(child).forward is not Module.forward
            and not is_nested_list
        ):
            yield child
        else:
            yield from _blocks(child, uses)


def _has_parts(module: Module) -> bool:
    return any(True for _ in module.children())


def _cast(unit: Module, in_optimizer: set[int], frozen_dtype: torch.dtype) -> None:
    """The shards are the masters, which only the optimizer's parameters need."""
    for parameter in itertools.filterfalse(_fsdp.is_distributed, unit.parameters()):
        if id(parameter) in in_optimizer and parameter.dtype in _HALF_DTYPES:
            parameter.data = parameter.data.float()
        elif id(parameter) not in in_optimizer and parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(frozen_dtype)


def _fix_gradient_dtypes(optimizer: torch.optim.Optimizer, models: list[Any]) -> None:
    """FSDP2 would go by the weights that happen to be trainable in the first forward."""
    with contextlib.ExitStack() as thawed:
        for parameter in parameters_of(optimizer):
            if parameter.dtype == torch.float32 and not parameter.requires_grad:
                thawed.callback(parameter.requires_grad_().requires_grad_, False)
        for model in models:
            model._get_fsdp_state()._lazy_init()


def _like(parameter: Any, state: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    if not torch.is_tensor(state) or state.shape != parameter.shape:
        return state
    return distribute_tensor(
        state.to(parameter.dtype), parameter.device_mesh, parameter.placements, src_data_rank=None
    )
