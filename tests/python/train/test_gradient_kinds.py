"""Merged and reduced gradients: their layout, their dtype and the memory that they take."""

import copy
import functools
import io

import pytest
import torch
from torch import nn, optim

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same
from rank_pool import on_ranks
from training import assert_close_weights, batch, error_of, gradients_of, net, optimize

MERGED = {"gradient_merge": {"k_steps": 2}}


def tables():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Embedding(12, 4, sparse=True), nn.EmbeddingBag(12, 4, sparse=True)])


def lookup_error(model, step, rank):
    """Rows come and go, and the first of each batch gets a gradient of zero."""
    rows = torch.randint(12, (3,), generator=torch.Generator().manual_seed(10 * step + rank))
    loss = model[0](rows)[1:].square().sum()
    return loss + model[1](rows[None]).square().sum() if (step + rank) % 5 == 0 else loss


def assert_sparse_adam_is_plain(world, **switches):
    ranks, rank = (world.size, world.rank) if world else (1, 0)
    model, plain = tables(), tables()
    optimizer = optimize(model, world, optim.SparseAdam(model.parameters(), 0.1), **switches)
    expected = optim.SparseAdam(plain.parameters(), 0.1)
    merged = 2 if switches else 1
    for step in range(12):
        optimizer.minimize(lookup_error(model, step, rank))
        for each in range(ranks):
            (lookup_error(plain, step, each) / (merged * ranks)).backward()
        if (step + 1) % merged == 0:
            expected.step(), expected.zero_grad()
        if step == 4:
            state = copy.deepcopy(optimizer.state_dict())
            optimizer = optimize(model, world, optim.SparseAdam(model.parameters()), **switches)
            optimizer.load_state_dict(state)
    assert_close_weights(model, plain)


def test_sparse_adam():
    assert_sparse_adam_is_plain(None, **MERGED)
    assert_sparse_adam_is_plain(None, **MERGED, amp={"init_loss_scaling": 4}, max_grad_norm=1e3)


@on_ranks(2)
def test_sparse_adam_on_two_ranks(world):
    assert_sparse_adam_is_plain(world)
    assert_sparse_adam_is_plain(world, **MERGED)


def test_sparse_adam_loads_a_state_that_names_no_rows():
    model, plain = tables(), tables()
    optimizer = optimize(model, inner=optim.SparseAdam(model.parameters()), **MERGED)
    optimizer.minimize(model[0](torch.tensor([1, 2])).sum())
    state = copy.deepcopy(optimizer.state_dict())
    state["refleet"] = {k: v for k, v in state["refleet"].items() if ".rows." not in k}
    optimizer = optimize(model, inner=optim.SparseAdam(model.parameters()), **MERGED)
    optimizer.load_state_dict(state)
    optimizer.minimize(model[0](torch.tensor([2, 3])).sum())
    (plain[0](torch.tensor([1, 2, 2, 3])).sum() / 2).backward()
    optim.SparseAdam(plain.parameters()).step()
    assert_close_weights(model, plain)


def test_merged_gradients_of_several_dtypes_can_be_saved():
    dtypes = (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16)
    model = nn.ParameterList(torch.ones(2 * n + 1, dtype=dtype) for n, dtype in enumerate(dtypes))
    optimizer, file = optimize(model, **MERGED), io.BytesIO()
    optimizer.minimize(sum(weight.sum() for weight in model))
    optimizer.backward(sum(weight.sum() for weight in model) * 3)
    torch.save([weight.grad for weight in model], file)
    file.seek(0)
    assert_same(torch.load(file), [torch.full_like(weight, 2) for weight in model])


def test_sparse_adam_refuses_a_dense_gradient():
    model = net()
    optimizer = optimize(model, inner=optim.SparseAdam(model.parameters()), **MERGED)
    with pytest.raises(RuntimeError, match="must be sparse by rows"):
        optimizer.minimize(error_of(model, batch(0)))


def with_grad_dtype(dtype, grad_dtype):
    model = net().to(dtype)
    for parameter in model.parameters():
        parameter.grad_dtype = grad_dtype
    return model


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.float64, torch.bfloat16, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_merged_gradients_have_the_grad_dtype(dtype, grad_dtype):
    plain, batches = with_grad_dtype(dtype, grad_dtype), [batch(n).to(dtype) for n in range(2)]
    for x in batches:
        (error_of(plain, x) / 2).backward()
    for compiled in (False, True):
        model, seen = with_grad_dtype(dtype, grad_dtype), {}
        optimizer = optimize(model, **MERGED)
        optimizer.register_step_pre_hook(lambda *_, m=model, s=seen: s.update(gradients_of(m)))
        step = fleet.compile(functools.partial(error_of, model), model, optimizer=optimizer)
        for x in batches:
            step(x) if compiled else optimizer.minimize(error_of(model, x))
        assert_same(seen, gradients_of(plain))


@on_ranks(2)
def test_reduced_gradients_have_the_grad_dtype_which_ranks_must_share(world):
    model, plain = (with_grad_dtype(torch.bfloat16, torch.float32) for _ in range(2))
    optimizer = optimize(model, world)
    optimizer.backward(error_of(model, batch(0, world.rank).bfloat16()))
    for rank in range(2):
        (error_of(plain, batch(0, rank).bfloat16()) / 2).backward()
    assert_same(gradients_of(model), gradients_of(plain))
    optimizer.step(), optimizer.zero_grad()
    model[0].weight.grad_dtype = (torch.float64, torch.bfloat16)[world.rank]
    with pytest.raises(ValueError, match=r"grad_dtype of '0.weight' was set after"):
        optimizer.backward(error_of(model, batch(1).bfloat16()))
    with pytest.raises(ValueError, match=r"differ: rank 0.*with f64 gradients"):
        optimize(model, world)


@pytest.mark.parametrize(
    "make",
    [
        optim.Adafactor,
        optim.Muon,
        lambda weights: optim.AdamW(weights, torch.tensor(0.01), fused=True),
        functools.partial(optim.Adagrad, fused=True),
        functools.partial(optim.RMSprop, foreach=True),
    ],
    ids=["Adafactor", "Muon", "fused AdamW", "fused Adagrad", "foreach RMSprop"],
)
def test_other_optimizers_and_a_scheduler_that_reads_their_defaults(make):
    model, plain = (nn.Sequential(net()[0], net()[3]) for _ in range(2))
    inner, expected = (make([m[0].weight, m[1].weight]) for m in (model, plain))
    optimizer = optimize(model, inner=inner, **MERGED)
    cycles = {"momentum", "betas"} & set(inner.defaults)
    ours, theirs = (
        optim.lr_scheduler.OneCycleLR(each, 0.01, 5, cycle_momentum=bool(cycles))
        for each in (optimizer, expected)
    )
    for step in range(8):
        (error_of(plain, batch(step)) / 2).backward()
        if optimizer.minimize(error_of(model, batch(step))):
            expected.step(), expected.zero_grad(), ours.step(), theirs.step()
    assert_same(model.state_dict(), plain.state_dict())


def assert_weighted_steps_keep_the_budget(world, dtype):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).to(dtype)
    optimizer = optimize(model, world, optim.SGD(model.parameters(), 0.01), **MERGED)
    step = fleet.compile(lambda x: model(x).square().mean(), model, "min", optimizer=optimizer)
    x = torch.randn(4, 256, dtype=dtype)
    for number, weight in enumerate((3, 5, 2, 7, 0, 4)):
        peak = allocator_peak(functools.partial(step.weighted, weight, x))
        assert step.report().measured_peak_bytes <= step.report().peak_bytes
        # The first two steps capture, and the first allocates the buckets.
        assert number < 2 or peak <= step.report().peak_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weighted_steps_keep_the_budget(dtype):
    assert_weighted_steps_keep_the_budget(None, dtype)


@on_ranks(2)
def test_weighted_steps_keep_the_budget_on_two_ranks(world):
    assert_weighted_steps_keep_the_budget(world, torch.float32)
