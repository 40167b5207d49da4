"""What the optimizer's tests share."""

import copy

import torch

import refleet as fleet
from harness import assert_same


def strategy_of(**switches):
    """A dict turns its switch on and fills its group. Other values are set as they are."""
    strategy = fleet.DistributedStrategy()
    for name, value in switches.items():
        if isinstance(value, dict) and not name.endswith("_configs"):
            setattr(strategy, f"{name}_configs", value)
            value = True
        setattr(strategy, name, value)
    return strategy


def optimize(model, world=None, inner=None, max_grad_norm=None, **switches):
    inner = inner or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return fleet.distributed_optimizer(
        inner, strategy_of(**switches), model, max_grad_norm=max_grad_norm, group=world
    )


class Vector(torch.nn.Module):
    """A weight whose gradient is the input."""

    def __init__(self, values):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.as_tensor(values, dtype=torch.float32).clone())

    def forward(self, gradient):
        return (self.weight * torch.as_tensor(gradient)).sum()


def net(seed=0, width=16):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(width, width),
        torch.nn.LayerNorm(width),
        torch.nn.Tanh(),
        torch.nn.Linear(width, width),
    )


def batch(step, rank=0, count=8, width=16):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(100 * step + rank))


def error_of(model, x):
    return (model(x).float() - x.roll(1, -1)).square().mean()


def weights_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def gradients_of(model):
    return copy.deepcopy({name: p.grad for name, p in model.named_parameters()})


def is_same_on_all_ranks(world, tensors):
    flat = torch.cat([tensor.detach().flatten().double() for tensor in tensors])
    return all(torch.equal(row, flat) for row in world.all_gather(flat))


def assert_same_weights(model, other):
    assert_same(weights_of(model), weights_of(other), "weights")


def assert_close_weights(model, other):
    torch.testing.assert_close(weights_of(model), weights_of(other))
