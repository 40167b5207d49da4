"""Writes between forward and backward that no version counter shows: right, or an error."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import refleet as fleet
from devices import DEVICE
from harness import assert_same, mlp, rows, squared
from regions import assert_equals_plain

WRITES = {
    "data": lambda tensor: tensor.data.add_(1),
    "one element": lambda tensor: tensor.data.view(-1)[-1:].zero_(),
    "numpy": lambda tensor: tensor.detach().numpy().fill(2),
    "pointer": lambda tensor: ctypes.memset(tensor.data_ptr(), 0, 4),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["input", "weight", "frozen", "buffer"])
def test_a_region_raises(region, write, target):
    model, x = mlp(depth=1).eval(), rows()
    model[0].bias.requires_grad_(False)
    loss = region(model, x).square().sum()
    targets = {"weight": model[0].weight, "frozen": model[0].bias, "buffer": model[1].running_var}
    WRITES[write](targets.get(target, x))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward(retain_graph=True)


def test_a_write_through_an_earlier_array_raises_but_not_one_beside_the_input(region):
    layer, data = nn.Linear(32, 32), rows()
    array = data.numpy()
    loss = region(layer, data[8:16]).sum()
    array[:8] = array[16:] = 0
    loss.backward(retain_graph=True)
    array[15, 31] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_region_inside_a_budget_raises(region):
    model = mlp(depth=1)
    with pytest.raises(RuntimeError, match="modified by an inplace"), fleet.memory_budget("1GiB"):
        loss = region(model, rows()).square().sum()
        model[0].bias.data.add_(1)
        loss.backward()


def test_reading_directly_and_a_shared_workspace_are_no_errors(region):
    workspace = torch.zeros(256, 32)

    def scenario(model, way):
        def block(x):
            cosine = x.detach().cos()
            ctypes.memmove(workspace.data_ptr(), cosine.data_ptr(), cosine.nbytes)
            return model(x + workspace)

        loss = way(block, way(block, rows())).square().sum()
        model[0].weight.detach().numpy().sum()
        model[0].bias.data.mul_(1)
        loss.backward()

    assert_equals_plain(mlp, scenario, region)


def gradient_after(write, name, scope, device="cpu"):
    torch.manual_seed(0)
    model = mlp(width=128, depth=6).to(device)
    x = rows(512, 128).to(device)
    with scope:
        loss = squared(model, x)
        write(getattr(model[0], name))
        loss.backward()
    return model[0].weight.grad


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["bias", "weight"])
def test_the_eager_budget_is_right_or_raises(write, name):
    """It copies what an op is about to write, and small tensors before any direct access."""
    is_copied = write in ("data", "one element") or (
        name == "bias" and fleet._native.supports_data_access_hooks()
    )
    expected = gradient_after(WRITES[write], name, contextlib.nullcontext())
    with contextlib.nullcontext() if is_copied else pytest.raises(RuntimeError, match="with no op"):
        assert_same(gradient_after(WRITES[write], name, fleet.memory_budget("min")), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.device)])
def test_the_eager_budget_lets_code_read_a_weight_directly(device):
    budget = fleet.memory_budget("min")
    found, expected = (
        gradient_after(torch.Tensor.data_ptr, "weight", scope, device)
        for scope in (budget, contextlib.nullcontext())
    )
    assert_same(found, expected)
    assert budget.report().recomputed_ops > 0


@pytest.mark.device
@pytest.mark.skipif(not fleet._native.supports_data_access_hooks(), reason="needs a newer torch")
@pytest.mark.parametrize("place", [0, 9000, -1])
def test_a_region_on_a_device_raises(place):
    flat = torch.randn(1 + 128 * 128, device=DEVICE)
    x = rows(8, 128).to(DEVICE).requires_grad_()
    weight = flat[1:].view(128, 128).detach()
    loss = fleet.recompute(lambda x: (x @ weight).sin(), x).sum()
    weight.data.mul_(1)
    loss.backward(retain_graph=True)
    weight.data.view(-1)[place] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_watched_weight_can_be_cloned_lazily(region):
    def scenario(model, way):
        loss = way(model, rows()).square().sum()
        model[0].weight.detach()._lazy_clone().add_(1)
        loss.backward()

    assert_equals_plain(mlp, scenario, region)


def test_a_watched_weight_in_shared_memory_raises_as_it_does_unwatched():
    layer = nn.Linear(32, 32).share_memory()
    loss = fleet.recompute(layer, rows()).sum()
    with pytest.raises(RuntimeError, match="storage != nullptr"):
        layer.weight.detach()._lazy_clone()
    loss.backward()


@pytest.mark.parametrize("place", [0, 70_000, -1])
def test_a_write_anywhere_in_a_large_array_raises(place):
    x = torch.ones(150_001, requires_grad=True)
    array = x.detach().numpy()
    loss = fleet.recompute(torch.sin, x).sum()
    loss.backward(retain_graph=True)
    array[place] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
