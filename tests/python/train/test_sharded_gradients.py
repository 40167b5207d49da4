"""Sharding's stage 2, against plain data parallelism and torch's own tools on whole gradients."""

import functools

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import refleet as fleet
from allocations import allocator_bytes, allocator_peak
from harness import assert_same
from limited_jobs import Job
from rank_pool import on_ranks
from sharded_jobs import MIXES, assert_close, shards, start, train
from training import batch, error_of, net, optimize, weights_of

SMALL_BUCKETS = {"fuse_grad_size_in_MB": 1}


@pytest.mark.parametrize("mix", MIXES)
@on_ranks(2, 3)
def test_it_follows_data_parallelism(world, mix):
    kind, settings = MIXES[mix]
    expected = train(world, *start(world, kind, **settings), range(6))
    model, optimizer = start(world, kind, **settings, **shards(world.size, 2))
    found = train(world, model, optimizer, range(6), compiles=world.size == 2)
    if world.size == 2 and not {"max_grad_norm", "lars", "lamb"} & settings.keys():
        assert_same(found[0], expected[0])
    # A difference in the last bit can round a half-precision value the other way.
    assert_close(found[0], expected[0], 0.02 if "amp" in settings else 2e-4)
    assert found[1] == pytest.approx(expected[1], rel=0.02 if "amp" in settings else 1e-4)


@pytest.mark.parametrize("way", ["plain", "minimize", "merged"])
@on_ranks(4)
def test_a_rank_holds_its_share_of_the_gradients_and_the_state(world, way):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 256) for _ in range(32)]
    model, x = torch.nn.Sequential(*layers), batch(0, world.rank, count=1, width=256)
    weights, made = sum(weight.nbytes for weight in model.parameters()), []
    settings = SMALL_BUCKETS | ({"gradient_merge": {"k_steps": 2}} if way == "merged" else {})

    def gradients():
        inner = torch.optim.AdamW(model.parameters())
        made.append(optimize(model, world, inner, **settings, **shards(4, 2)))
        for _ in range(2):
            loss = error_of(model, x)
            loss.backward() if way == "plain" else made[0].backward(loss)

    assert allocator_peak(gradients) <= 0.3 * weights + 2 * 2**20
    state = allocator_bytes(made[0].step)[1]
    assert 0.2 * 2 * weights < state <= 0.3 * 2 * weights


@on_ranks(2)
def test_a_compiled_step_keeps_its_budget_and_its_limit(world):
    job = Job("foreach", width=256, rows=512)

    def run(peaks, stage=2, **options):
        model, optimizer = start(world, "foreach", job, **shards(2, stage))
        step = fleet.compile(model, model, optimizer=optimizer, fallback=False, **options)
        for number in range(3):
            peaks.append(allocator_peak(functools.partial(step, job.batch(number + world.rank))))
        return step, model

    budget, peaks = 7 << 20, []
    step, model = run(peaks, memory_budget=budget)
    assert "reduce_scatter(embedding.weight" in str(step.program)
    assert step.report().peak_bytes <= budget < step.report().plain_peak_bytes
    assert max(peaks[1:]) <= budget
    assert_same(weights_of(model), weights_of(run([], stage=0)[1]))


def plain_loop(world, stage, after_backward, **settings):
    """Two backward passes for each update, of which only rank 0's second uses the last layer."""
    model = net(width=64)
    optimizer, seen = optimize(model, world, **settings, **shards(world.size, stage)), []
    for number in range(3):
        error_of(model, batch(number, world.rank, width=64)).backward()
        part = model[:2] if world.rank else model
        error_of(part, batch(9 + number, world.rank, width=64)).backward()
        if stage == 0:
            fleet.fused_allreduce_gradients(model.parameters())
        seen.append(after_backward(list(model.parameters())))
        optimizer.step()
        optimizer.zero_grad(set_to_none=number != 1)
    return weights_of(model), seen


@pytest.mark.parametrize(
    "tool",
    [
        "clip_grad_norm_(weights, 0.1)",
        "clip_grad_norm_(weights, 0.01, float('inf'), foreach=False)",
        "clip_grad_value_(weights, 0.01)",
        "[weight.grad.data.mul_(0.5).detach().norm() for weight in weights]",
        "[setattr(each.grad, 'data', each.grad.data.div_(2).float()) for each in weights]",
        "[weight.grad.norm(dtype=torch.float64) for weight in weights]",
        "[torch.linalg.norm(weight.grad.sub_(0.01).neg_()) for weight in weights]",
    ],
)
@on_ranks(3)
def test_torchs_tools_work_on_the_gradients_of_a_plain_backward(world, tool):
    names = {"clip_grad_norm_": clip_grad_norm_, "clip_grad_value_": clip_grad_value_}

    def use(weights):
        return eval(tool, names | {"weights": weights, "torch": torch})

    # This brings in deferred tensors, which share the gradients' dispatch key.
    with fleet.memory_budget("1GiB", exact=False):
        error_of(net(), batch(0)).backward()

    assert_close(plain_loop(world, 2, use), plain_loop(world, 0, use))


@on_ranks(2)
def test_what_needs_a_whole_gradient_is_refused(world):
    model = net()
    optimizer = optimize(model, world, **shards(2, 2))
    error_of(model, batch(0)).backward()
    gradient = model[0].weight.grad
    assert gradient.shape == model[0].weight.shape
    whole_uses = (torch.sum, torch.Tensor.tolist, torch.Tensor.double, torch.from_dlpack, repr)
    for use in (*whole_uses, lambda g: g[0], lambda g: g.norm(dim=0)):
        with pytest.raises(RuntimeError, match="each rank has only its shard"):
            use(gradient)
    with pytest.raises(RuntimeError, match="only its shard"):
        gradient.mul_(torch.ones(16, 16))
    if world.rank:
        model.zero_grad()
    with pytest.raises(RuntimeError, match="only some ranks have cleared"):
        optimizer.step()


@pytest.mark.parametrize("plain", [False, True])
@on_ranks(3)
def test_uneven_batches_and_weights_under_gradient_merge(world, plain):
    def run(stage):
        model = net()
        optimizer = optimize(model, world, gradient_merge={"k_steps": 3}, **shards(3, stage))
        for number in range(2 + 3 * world.rank):
            loss = error_of(model, batch(number, world.rank))
            loss.backward() if plain else optimizer.backward(loss, (number + world.rank) % 4)
            optimizer.step()
            optimizer.zero_grad()
        while optimizer.flush():
            pass
        return weights_of(model), optimizer.stats().updates

    assert_close(run(2), run(0))


@on_ranks(4)
def test_replicas_sums_half_messages_and_nested_backward(world):
    def run(stage, degree, **settings):
        model = torch.nn.Sequential(*(net(seed, width=48) for seed in range(3)))
        model[0][0].weight.data = model[0][0].weight.data.t()
        optimizer = optimize(model, world, max_grad_norm=0.5, **settings, **shards(degree, stage))
        for number in range(3):
            x = batch(number, world.rank, width=48)
            # The middle block gets gradients from the outer backward and from a nested one.
            hidden = checkpoint(model[1], model[0](x), use_reentrant=True)
            loss = error_of(model[1:], hidden)
            optimizer.backward(loss) if number % 2 or stage == 0 else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model), optimizer.stats().grad_norm

    for degree, settings, tolerance in [
        (2, {}, 2e-5),
        (4, {"gradient_scale_configs": {"scale_strategy": "sum"}}, 2e-5),
        (2, {"fp16_allreduce": True}, 1e-3),
    ]:
        assert_close(run(2, degree, **settings), run(0, 1, **settings), tolerance)


@pytest.mark.parametrize("plain", [False, True])
@on_ranks(2)
def test_a_backward_that_fails_on_one_rank_is_dropped_on_all(world, plain):
    def run(fails):
        model = net()
        optimizer = optimize(model, world, **shards(2, 2))
        backward = torch.Tensor.backward if plain else optimizer.backward
        if fails:
            hidden = model[:2](batch(5))
            if world.rank:
                hidden.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError if world.rank else RuntimeError):
                backward(model[2:](hidden).sum())
            optimizer.zero_grad()
        backward(error_of(model, batch(0, world.rank)))
        optimizer.step()
        return weights_of(model)

    assert_same(run(fails=True), run(fails=False))


@on_ranks(2)
def test_a_failed_backward_is_dropped_even_while_its_graph_lives(world):
    model = net()
    optimizer, before = optimize(model, world, **shards(2, 2)), weights_of(model)
    loss = checkpoint(error_of, model, batch(0).requires_grad_(), use_reentrant=True)
    loss.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    optimizer.step()
    assert_same(weights_of(model), before)


@on_ranks(2)
def test_a_later_optimizer_takes_the_weights_over(world):
    def run(*stages):
        model = net()
        optimizers = [optimize(model, world, **shards(2, stage)) for stage in stages]
        model[0].requires_grad_(False)
        for number in range(2):
            error_of(model, batch(number, world.rank)).backward()
            optimizers[-1].step()
            optimizers[-1].zero_grad()
            model[0].requires_grad_(True)
        return weights_of(model)

    assert_same([run(2, 2), run(2, 0)], [run(0)] * 2)


@pytest.mark.parametrize("second", [0, 2])
@on_ranks(2)
def test_two_optimizers_and_a_layer_that_one_rank_skips(world, second):
    def run(stages):
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))
        halves = torch.nn.ModuleList([model[0::2], model[1::2]])
        optimizers = [
            optimize(part, world, fuse_grad_size_in_MB=0, **shards(2, stage))
            for part, stage in zip(halves, stages, strict=True)
        ]
        for number in range(2):
            used = [layer for at, layer in enumerate(model) if at != 7 or world.rank]
            x = batch(number, world.rank, width=128)
            loss = error_of(torch.nn.Sequential(*used), x)
            loss.backward() if second else optimizers[1].backward(loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    results = []
    for stages in [(2, second), (0, 0)]:
        torch.manual_seed(0)
        results.append(run(stages))
    assert_same(*results)


def unfreeze_a_layer(model, number):
    model[0].requires_grad_(number > 0)


def train_layers_in_turn(model, number):
    model.requires_grad_(False)
    model[3 * (max(number, 0) % 2)].requires_grad_(True)


def cast_and_back(model, number):
    if number == 0:
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient)
    if number == 1:
        model.double().float()


@pytest.mark.parametrize("change", [unfreeze_a_layer, train_layers_in_turn, cast_and_back])
@on_ranks(2)
def test_clipping_sees_all_ranks_after_the_weights_have_changed(world, change):
    def run(is_sharded):
        model, norms = net(), []
        change(model, -1)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = optimize(model, world, inner, **shards(2, 2)) if is_sharded else inner
        for number in range(4):
            change(model, number)
            for part in (number, 9 + number):
                ranks = [world.rank] if is_sharded else range(2)
                error_of(model, torch.cat([batch(part, rank) for rank in ranks])).backward()
            norms.append(clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model), norms

    assert_close(run(is_sharded=True), run(is_sharded=False))


@on_ranks(2)
def test_reentrant_checkpoints_make_one_backward(world):
    def run(stage):
        model = torch.nn.Sequential(*(net(seed, width=48) for seed in range(6)))
        optimizer = optimize(model, world, **shards(2, stage))
        for number in range(2):
            sent = optimizer.stats().bytes_sent
            hidden = batch(number, world.rank, width=48).requires_grad_()
            for block in model[world.rank :]:
                hidden = checkpoint(block, hidden, use_reentrant=True)
            hidden.square().mean().backward()
            sent = optimizer.stats().bytes_sent - sent
            optimizer.step()
            optimizer.zero_grad()
        assert sent < 1.1 * sum(weight.nbytes for weight in model.parameters())
        return weights_of(model)

    assert_close(run(2), run(0))


@on_ranks(2)
def test_a_norm_on_one_rank_updates_no_shard(world):
    model = net()
    optimizer, before = optimize(model, world, **shards(2, 2)), weights_of(model)
    error_of(model, batch(0)).backward()
    with pytest.raises(RuntimeError, match="out of step"):
        optimizer.step() if world.rank else clip_grad_norm_(model.parameters(), 1)
    assert_same(weights_of(model), before)


@pytest.mark.parametrize("fault", ["flush", "scales", "change", "layout"])
@on_ranks(2)
def test_what_would_reach_only_some_shards_is_refused(world, fault):
    model = torch.nn.Conv2d(4, 4, 3)
    optimizer, before = optimize(model, world, **shards(2, 2)), weights_of(model)
    scaler = torch.amp.GradScaler("cpu", 2.0 ** (4 + world.rank * (fault == "scales")))
    messages = {
        "flush": "different numbers of backward|out of step",
        "scales": "different scales",
        "change": "different numbers of backward",
        "layout": "another memory format",
    }
    with pytest.raises((RuntimeError, ValueError), match=messages[fault]):
        if fault == "layout":
            model.to(memory_format=torch.channels_last)
        if fault in ("flush", "change") and world.rank:
            optimizer.flush()
        scaler.scale(model(batch(0).view(2, 4, 4, 4)).sum()).backward()
        if fault == "change":
            clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
        scaler.step(optimizer)
    assert_same(weights_of(model), before)
