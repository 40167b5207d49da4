"""Fleet's data parallelism, in which a model's gradients are averaged when backward ends."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from refleet import _fsdp, _native
from refleet._comm.group import Group, native_group, world_group
from refleet._fleet.topology import HybridCommunicateGroup
from refleet._support.arguments import require_type
from refleet._train import job_defaults

M = TypeVar("M", bound=torch.nn.Module)
S = TypeVar("S", bound=torch.amp.GradScaler)
# Whether a model's gradients are to be averaged, and over which ranks.
_Sync = tuple[bool, "torch.distributed.ProcessGroup"]


def _optimizers_of(parameters: list[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor]]:
    """The latest distributed optimizers that train any of the parameters, and the rest of those."""
    left, found = set(map(id, parameters)), []
    for optimizer in reversed(job_defaults.optimizers.items()):
        if (trained := job_defaults.trained_ids(optimizer)) & left:
            found.append(optimizer)
            left -= trained
    return found, [parameter for parameter in parameters if id(parameter) in left]


def _end_backward(parameters: Iterable[torch.Tensor], reduces: bool, group: Group) -> None:
    optimizers, rest = _optimizers_of(
        [each for each in parameters if each.requires_grad and not _fsdp.is_distributed(each)]
    )
    # One optimizer's backward may pass through the weights of another, which then has no loss.
    is_plain = not any(each._core.is_in_backward() for each in job_defaults.optimizers.items())
    for optimizer in optimizers:
        optimizer._core.note_plain_backward(reduces and is_plain)
    if rest and reduces:
        _native.average_gradients(rest, native_group(group, rest[0].device))


class _Backward:
    """The models that one backward has reached. An optimizer may span several of them."""

    # Autograd holds the object until backward has ended or failed.
    current: "weakref.ref[_Backward] | None" = None

    def __init__(self) -> None:
        self.syncs: dict[torch.nn.Module, _Sync] = {}

    def __call__(self) -> None:
        _Backward.current = None
        weights: dict[_Sync, dict[torch.Tensor, None]] = {}
        for model in filter(self.syncs.__contains__, job_defaults.models.items()):
            weights.setdefault(self.syncs[model], {}).update(dict.fromkeys(model.parameters()))
        for reduces, ranks in sorted(weights, key=lambda sync: sync[0]):
            _end_backward(weights[reduces, ranks], reduces, Group(ranks))

    @classmethod
    def reach(cls, model: "weakref.ref[torch.nn.Module]", sync: _Sync, *_: object) -> None:
        if cls.current is None or (backward := cls.current()) is None:
            backward = cls()
            cls.current = weakref.ref(backward)
            _native.run_after_backward(backward)
        if (reached := model()) is not None:
            backward.syncs[reached] = sync


class GradientSync:
    """A model's forward pre-hook. It does nothing in a copy or a pickle, which holds this name."""

    _is_opaque_to_guards = True

    def __init__(self, group: Group | None = None) -> None:
        self._ranks = group._process_group if group and group.size > 1 else None
        self._reduces = True
        # A weight's node in autograd's graph, and so its hook, lives only while it is held.
        self._hooked: list[tuple[object, RemovableHandle]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientSync, ()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._reduces = self._reduces, False
        try:
            yield
        finally:
            self._reduces = before

    def remove_hooks(self) -> None:
        while self._hooked:
            self._hooked.pop()[1].remove()

    def __call__(self, model: torch.nn.Module, args: object) -> None:
        if self._ranks is None or not torch.is_grad_enabled():
            return
        self.remove_hooks()
        if _fsdp.is_managed(model):
            return
        weights: list[torch.Tensor] = [each for each in model.parameters() if each.requires_grad]
        if not _native.is_capturing():
            for optimizer in _optimizers_of(weights)[0]:
                if optimizer._core.hooks_plain_backward():
                    trained = job_defaults.trained_ids(optimizer)
                    weights = [each for each in weights if id(each) not in trained]
            hook = functools.partial(
                _Backward.reach, weakref.ref(model), (self._reduces, self._ranks)
            )
            nodes = (get_gradient_edge(weight).node for weight in weights)
            self._hooked = [(node, node.register_hook(hook)) for node in nodes]
        elif _optimizers_of(weights)[1]:
            raise ValueError(
                "a compiled step cannot average the gradients of a distributed_model by itself; "
                "first give an optimizer of all its weights to distributed_optimizer"
            )


def distributed_model(model: M) -> M:
    """Gives the model rank 0's values, and has its gradients averaged at the end of each backward.

    It returns the same model, so its parameters keep their names. The model gains a context
    manager, `no_sync()`: after a forward inside it, backward averages nothing. A later
    `distributed_optimizer` of its weights takes it as its `model`. Every rank must call it.
    """
    require_type(model, torch.nn.Module, "model must be a torch.nn.Module")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("the model is wrapped in DistributedDataParallel; pass the plain model")
    world = world_group()
    tensors = [*model.parameters(), *model.buffers()]
    if tensors and model not in job_defaults.unhook:
        _native.share_values(tensors, native_group(world, tensors[0].device))
    average_after_backward(model, world)
    return model


def average_after_backward(model: torch.nn.Module, group: Group) -> None:
    """Does nothing to a model that has this already."""
    if model in job_defaults.unhook:
        return
    sync = GradientSync(group)
    vars(model)["no_sync"] = sync.no_sync
    model.register_forward_pre_hook(sync)
    job_defaults.models.add(model)
    job_defaults.unhook[model] = sync.remove_hooks


def fused_allreduce_gradients(
    parameter_list: Iterable[torch.Tensor], hcg: HybridCommunicateGroup | None = None
) -> None:
    """Averages the gradients over all ranks, as the end of a `distributed_model`'s backward does.

    A distributed optimizer that trains any of the parameters reduces all of its own, or under
    `gradient_merge` leaves that to its `step`. `hcg` changes nothing, since sharding needs the mean
    over all ranks too.
    """
    require_type(hcg, HybridCommunicateGroup | None, "hcg must be a HybridCommunicateGroup or None")
    parameters = list(parameter_list)
    for parameter in parameters:
        require_type(parameter, torch.Tensor, "parameter_list must hold tensors")
    _end_backward(parameters, reduces=True, group=world_group())


def distributed_scaler(scaler: S) -> S:
    """Returns the scaler. A distributed optimizer tells it of every rank's overflows by itself."""
    require_type(scaler, torch.amp.GradScaler, "scaler must be a torch.amp.GradScaler")
    return scaler
