"""Data parallelism on real processes, against DDP and against one process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.utils.checkpoint
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.testing import assert_close

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, mlp, rows, squared, state_of
from rank_pool import on_ranks, process_group
from training import (
    Vector,
    assert_close_weights,
    assert_same_weights,
    batch,
    error_of,
    gradients_of,
    is_same_on_all_ranks,
    net,
    optimize,
    weights_of,
)

ONE_EACH = {"fuse_all_reduce_ops": False}


def assert_mean_gradients(world, model, plain, loss_on_rank):
    plain.zero_grad()
    for rank in range(world.size):
        (loss_on_rank(plain, rank) / world.size).backward()
    assert_close(gradients_of(model), gradients_of(plain))


@pytest.mark.parametrize("way", ["minimize", "plain backward", "twice", "program", "half"])
@on_ranks(2)
def test_it_is_ddp_bit_for_bit(world, way):
    model = net(seed=world.rank)
    plain = copy.deepcopy(model)
    ddp = torch.nn.parallel.DistributedDataParallel(plain, process_group=process_group(world))
    if way == "half":
        ddp.register_comm_hook(process_group(world), fp16_compress_hook)
    inner, expected = (torch.optim.AdamW(m.parameters(), 0.01) for m in (model, plain))
    optimizer = optimize(model, world, inner, fp16_allreduce=way == "half")
    step = fleet.compile(functools.partial(error_of, model), model, optimizer=optimizer)
    for x in (batch(number, world.rank) for number in range(20)):
        if way == "program":
            step(x)
        elif way == "plain backward":
            error_of(model, x).backward()
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
        else:
            if way == "twice":
                optimizer.backward(error_of(model, -x))
                error_of(ddp, -x).backward()
            optimizer.minimize(error_of(model, x))
        error_of(ddp, x).backward()
        expected.step(), expected.zero_grad()
    if way == "half":
        # DDP divides after it has rounded, which differs for subnormal numbers.
        assert_close(weights_of(model), weights_of(plain), rtol=0, atol=2e-4)
    else:
        assert_same_weights(model, plain)
    dense = 20 * (2 if way == "twice" else 1) * sum(p.nbytes for p in model.parameters())
    assert 1 <= optimizer.stats().bytes_sent / dense * (2 if way == "half" else 1) < 1.1
    with pytest.raises(ValueError, match="reduced twice"):
        optimize(ddp, world)


@on_ranks(2)
def test_buckets_leave_while_backward_still_runs(world):
    model, sent = net(), []
    optimizer = optimize(model, world, **ONE_EACH)
    hidden = model[0](batch(0))
    hidden.register_hook(lambda _: sent.append(optimizer.stats().bytes_sent))
    optimizer.backward(model[1:](hidden).sum())
    assert model[3].weight.nbytes < sent[0] < optimizer.stats().bytes_sent - model[0].weight.nbytes


REGIONS = {
    "none": lambda layer, x: layer(x),
    "hooks": fleet.recompute,
    "reentrant": functools.partial(fleet.recompute, use_reentrant=True),
    "torch": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "torch reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
}


@pytest.mark.parametrize("region", REGIONS)
@on_ranks(2)
def test_tied_weights_a_layer_in_six_regions_and_two_forwards(world, region):
    def loss(model, rank, run=REGIONS["none"]):
        total = 0
        for x in (batch(number, rank), -batch(number, rank)):
            x = model[0](x)
            for _ in range(6):
                x = run(model[1:], x)
            total = total + model[3](x).square().mean()
        return total

    model = net()
    model[0].weight = model[3].weight
    optimizer = optimize(model, world, **ONE_EACH)
    for number in range(3):
        plain, before = copy.deepcopy(model), optimizer.stats().bytes_sent
        optimizer.backward(loss(model, world.rank, REGIONS[region]))
        assert_mean_gradients(world, model, plain, loss)
        # It takes one step to learn that backward runs inside backward.
        if (number, region) != (0, "torch reentrant"):
            sent = optimizer.stats().bytes_sent - before
            assert 0 < sent - sum(p.nbytes for p in model.parameters()) < 64
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2, 3)
def test_parameters_that_some_ranks_or_all_leave_unused(world, compiled):
    def loss(model, x, choice):
        return error_of(model[choice], x)

    model = torch.nn.ModuleList(net(seed) for seed in range(4))
    plain = copy.deepcopy(model)
    inner, expected = (
        torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, weight_decay=0.1) for m in (model, plain)
    )
    optimizer = optimize(model, world, inner, **ONE_EACH)
    step = fleet.compile(functools.partial(loss, model), model, optimizer=optimizer)
    for number, choices in enumerate([(0, 1, 2), (0, 0, 0), (1, 0, 1), (2, 2, 0), (0, 1, 2)]):
        arguments = batch(number, world.rank), choices[world.rank]
        step(*arguments) if compiled else optimizer.minimize(loss(model, *arguments))
        for rank in range(world.size):
            (loss(plain, batch(number, rank), choices[rank]) / world.size).backward()
        expected.step(), expected.zero_grad()
    assert_close_weights(model, plain)
    assert_same_weights(model[3], net(3))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_token_counts_make_one_big_batch(world, compiled):
    counts = [(3, 50, 0), (0, 7, 20)]
    tokens = [[batch(i, rank, count) for i, count in enumerate(counts[rank])] for rank in range(2)]
    model, plain = net(), net()
    optimizer = optimize(model, world, gradient_merge={"k_steps": 3})

    def loss_fn(x):
        return (model(x) - x.roll(1, -1)).square().sum() / (16.0 * torch.tensor(len(x)))

    step = fleet.compile(loss_fn, model, optimizer=optimizer)
    for x in tokens[world.rank]:
        step.weighted(len(x), x) if compiled else optimizer.minimize(loss_fn(x), len(x))
    error_of(plain, torch.cat(tokens[0] + tokens[1])).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close_weights(model, plain)
    assert optimizer.stats().bytes_sent < 1.1 * sum(p.nbytes for p in model.parameters())
    assert not any(optimizer.minimize(model(batch(0)).sum() * torch.nan, 0) for _ in range(3))
    assert_close_weights(model, plain)


@on_ranks(3)
def test_scale_strategy_sum(world):
    model = Vector([0.0])
    optimizer = optimize(model, world, gradient_scale_configs={"scale_strategy": "sum"})
    for total in (6, 12):
        optimizer.backward(model(world.rank + 1.0))
        assert model.weight.grad == total


@on_ranks(2)
def test_a_rank_that_runs_out_of_batches_joins_by_flush(world):
    model = Vector([0.0])
    optimizer = optimize(model, world, torch.optim.SGD(model.parameters(), lr=1))
    for _ in range((5, 3)[world.rank]):
        optimizer.minimize(model((2.0, 4.0)[world.rank]))
    while optimizer.flush():
        pass
    assert (model.weight, optimizer.stats().updates) == (-3 * 3 - 2 * 2, 5)


@pytest.mark.parametrize(
    "switches", [{}, {"gradient_merge": {"k_steps": 2}}, {"dgc": {}}], ids="+".join
)
@on_ranks(2)
def test_flush_outlasts_overflows_and_batches_of_weight_0(world, switches):
    """This is the manual's loop."""
    model = Vector([0.0])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = optimize(model, world, inner, amp={"init_loss_scaling": 4}, **switches)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    batches = [(8.0, 1), (torch.inf, 1), (4.0, 1), (torch.nan, 0), (4.0, 1), (torch.inf, 1)]
    for gradient, weight in batches if world.rank else batches[:1]:
        for _ in range(2 if "gradient_merge" in switches else 1):
            if optimizer.minimize(model(gradient), weight):
                scheduler.step()
    while True:
        skipped = optimizer.stats().skipped_steps
        if optimizer.flush():
            scheduler.step()
        elif optimizer.stats().skipped_steps == skipped:
            break
    optimizer.synchronize()
    assert (model.weight, optimizer.stats().skipped_steps) == (-8 - 4 / 2 - 4 / 4, 2)


@pytest.mark.parametrize("switches", [{}, {"localsgd": {"k_steps": 4, "begin_step": 0}}], ids=str)
@on_ranks(2)
def test_uneven_batches_make_every_rank_raise(world, switches):
    model = Vector([0.0])
    optimizer = optimize(model, world, **switches)
    with pytest.raises(RuntimeError, match=r"out of step.*synchronize\(\) after 3 updates"):
        for _ in range((5, 3)[world.rank]):
            optimizer.minimize(model(1.0))
        optimizer.synchronize()


@on_ranks(2)
def test_a_backward_that_fails_on_one_rank_fails_on_all_and_training_goes_on(world):
    model, plain = net(), net()
    optimizer = optimize(model, world, **ONE_EACH)
    hidden = model[0](batch(0))
    hidden.register_hook(lambda gradient: gradient * (1 / (1 - world.rank)))
    with pytest.raises((RuntimeError, ZeroDivisionError)[world.rank], match=r"rank 1|by zero"):
        optimizer.minimize(model[1:](hidden).sum())
    optimizer.backward(error_of(model, batch(1, world.rank)))
    assert_mean_gradients(world, model, plain, lambda m, rank: error_of(m, batch(1, rank)))


@on_ranks(2)
def test_a_failure_inside_an_accumulation_cycle_keeps_the_ranks_in_step(world):
    model = Vector([0.0])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = optimize(model, world, inner, gradient_merge={"k_steps": 2})
    first = model(3.0)
    first.register_hook(lambda gradient: gradient * (1 / (1 - world.rank)))
    with contextlib.suppress(ZeroDivisionError):
        optimizer.minimize(first)
    assert optimizer.minimize(model(6.0))
    assert model.weight == -(3 + 6 + 6) / 3


@on_ranks(2)
def test_added_and_unfrozen_parameters_train_from_the_values_of_rank_0(world):
    model, head = net(), net(seed=world.rank + 1)
    model[3].requires_grad_(False)
    optimizer = optimize(model, world)
    optimizer.add_param_group({"params": list(head.parameters())})
    model[3].requires_grad_()
    both, plain = torch.nn.Sequential(model, head), torch.nn.Sequential(net(), net(seed=1))
    optimizer.backward(error_of(both, batch(0, world.rank)))
    assert_mean_gradients(world, both, plain, lambda m, rank: error_of(m, batch(0, rank)))


@on_ranks(2)
def test_synchronize_spreads_what_rank_0_has_loaded_and_refuses_other_shapes(world):
    model = net()
    model[0].requires_grad_(False)
    optimizer = optimize(model, world)
    if world.rank == 0:
        model.load_state_dict(net(seed=5).state_dict())
    optimizer.synchronize()
    assert_same_weights(model, net(seed=5))
    model.register_buffer("cache", torch.ones(3 + world.rank))
    with pytest.raises(ValueError, match=r"cache: f32\[3\].*cache: f32\[4\]"):
        optimizer.synchronize()


@on_ranks(2)
def test_a_gradient_that_bypassed_the_reduction_is_refused(world):
    model = net()
    optimizer = optimize(model, world)
    optimizer.backward(error_of(model, batch(0)))
    error_of(model, batch(1, world.rank)).backward()
    with pytest.raises(RuntimeError, match="neither scaled nor reduced"):
        optimizer.step()


@on_ranks(2)
def test_weights_buffers_and_frozen_weights_start_equal(world):
    torch.manual_seed(world.rank)
    model = mlp()
    model(rows())
    model[0].requires_grad_(False)
    first = [world.all_gather(tensor)[0] for tensor in model.state_dict().values()]
    optimize(model, world)
    assert_same(list(model.state_dict().values()), first)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("shape", r"f32\[16, 16\].*f32\[17, 17\]"),
        ("frozen", "trainable"),
        ("strategy", "k_steps: 2.*k_steps: 3"),
        ("refusal", "lamb"),
        ("optimizer", "SGD.*Adam"),
        ("setting", "nesterov false.*nesterov true"),
    ],
)
@on_ranks(3)
def test_ranks_that_differ_all_raise_at_set_up(world, difference, message):
    differs = difference if world.rank == 2 else None
    model = net(world.rank, 17 if differs == "shape" else 16)
    model[1].requires_grad_(differs != "frozen")
    before = weights_of(model)
    inner = torch.optim.Adam(model.parameters()) if differs == "optimizer" else None
    if differs == "setting":
        inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    merge = {"k_steps": 3 if differs == "strategy" else 2}
    with pytest.raises(ValueError, match=f"differ: rank 0.*{message}"):
        optimize(model, world, inner, gradient_merge=merge, lamb=differs == "refusal")
    assert_same(weights_of(model), before)


@on_ranks(3)
def test_ranks_plan_differently_and_capture_at_different_steps(world):
    def train(compiled):
        torch.manual_seed(world.rank)
        model = mlp(depth=5)
        optimizer = optimize(model, world, last_comm_group_size_MB=0.005)
        budget = (None, "min", "70%")[world.rank]

        def loss_fn(x):
            return squared(model, x) * (2 if x[0, 0] > 0 else 1)

        step = fleet.compile(loss_fn, model, budget, optimizer=optimizer)
        for number in range(8):
            x = rows(256 + 8 * (number == 3 + world.rank))
            if number == 5 and world.rank == 0:
                step.reset()
            if compiled:
                step(x)
                assert step.report().measured_peak_bytes <= step.report().peak_bytes
            else:
                optimizer.minimize(loss_fn(x))
        return state_of(model)

    assert_same(train(compiled=True), train(compiled=False))


@on_ranks(2)
def test_the_printed_program_shows_its_collectives_and_keeps_its_budget(world):
    model = mlp(depth=5)
    optimizer = optimize(model, world, without_graph_optimization=True, **ONE_EACH)
    step = fleet.compile(functools.partial(squared, model), model, "70%", optimizer=optimizer)
    for x in (rows(), rows(), rows()):
        peak = allocator_peak(functools.partial(step, x))
    assert peak <= step.report().budget_bytes
    start_up, main = step.program.split("# main\n")
    assert start_up.count("refleet::broadcast(") == len(model.state_dict())
    assert main.count("refleet::all_reduce(") == len(list(model.parameters()))
    assert main.index("refleet::all_reduce(") < main.rindex("aten::mm(")
    assert is_same_on_all_ranks(world, model.parameters())


@on_ranks(2)
def test_channels_last_sparse_gradients_and_mixed_types(world):
    def loss(model, rank):
        images = model["embedding"](torch.tensor([[rank, 2], [3, 4]])).view(1, 4, 2, 2)
        return model["linear"](model["convolution"](images).flatten().double()).square().sum()

    model = torch.nn.ModuleDict(
        {
            "embedding": torch.nn.Embedding(8, 4, sparse=True),
            "convolution": torch.nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last),
            "linear": torch.nn.Linear(3, 2).double(),
        }
    )
    plain = copy.deepcopy(model)
    plain["embedding"].sparse = False
    optimize(model, world).backward(loss(model, world.rank))
    assert_mean_gradients(world, model, plain, loss)
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


@on_ranks(2)
def test_lbfgs_takes_the_path_of_one_process(world):
    def train(model, optimizer, x):
        def closure():
            optimizer.zero_grad()
            loss = error_of(model, x.double())
            loss.backward()
            return loss

        return optimizer.step(closure).item()

    model, plain = net().double(), net().double()
    inner, expected = (
        torch.optim.LBFGS(m.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        for m in (model, plain)
    )
    ours = train(model, optimize(model, world, inner), batch(0, world.rank))
    assert ours == pytest.approx(train(plain, expected, torch.cat([batch(0, 0), batch(0, 1)])))
    assert_close(weights_of(model), weights_of(plain), rtol=0, atol=1e-5)


@on_ranks(2)
def test_ranks_with_different_rates_raise_before_they_drift(world):
    model = Vector([0.0])
    optimizer = optimize(model, world, torch.optim.SGD(model.parameters(), lr=1))
    optimizer.param_groups[0]["lr"] += world.rank
    with pytest.raises(RuntimeError, match="different learning rates"):
        optimizer.minimize(model(1.0))
    optimizer.param_groups[0]["lr"] = 1
    optimizer.minimize(model(1.0))
    assert model.weight == -1


@on_ranks(2)
def test_float8_and_float4_tensors_take_the_values_of_rank_0(world):
    model, bits = Vector([0.0]), torch.full([2, 3], world.rank + 1, dtype=torch.uint8)
    model.packed = torch.nn.Parameter(bits.clone().view(torch.float4_e2m1fn_x2).t(), False)
    model.register_buffer("scales", bits.clone().view(torch.float8_e8m0fnu))
    optimizer = optimize(model, world)
    assert (model.packed.view(torch.uint8) == 1).all()
    model.scales.view(torch.uint8).add_(bits)
    optimizer.synchronize()
    assert (model.scales.view(torch.uint8) == 2).all()


@on_ranks(2)
def test_synchronize_passes_over_a_sparse_buffer(world):
    model = Vector([0.0])
    model.register_buffer("edges", torch.eye(3).to_sparse())
    model.register_buffer("mean", torch.tensor(0.0))
    optimizer = optimize(model, world)
    model.mean += world.rank
    optimizer.synchronize()
    assert model.mean == 0.5
