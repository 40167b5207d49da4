"""Sharding of the optimizer's state, against plain data parallelism and against one process."""

import contextlib
import copy
import functools

import pytest
import torch

import refleet as fleet
from allocations import allocator_bytes, allocator_peak
from harness import assert_same
from limited_jobs import Job
from rank_pool import on_ranks
from sharded_jobs import MIXES, SMALL, assert_close, shards, start, train, whole_weights
from training import batch, error_of, net, optimize, weights_of


def state_elements(optimizer):
    return sum(value.numel() for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize("mix", MIXES)
@on_ranks(2, 3)
def test_it_gives_the_bits_of_data_parallelism(world, mix):
    kind, settings = MIXES[mix]
    expected = train(world, *start(world, kind, **settings), range(8))
    model, optimizer = start(world, kind, **settings, **shards(world.size))
    found = train(world, model, optimizer, range(8), compiles=world.size == 2)
    # The norm of a weight that is cut adds up in another order.
    (assert_close if mix in ("lars", "lamb") else assert_same)(found, expected)
    assert "sharding" in optimizer.applied() and optimizer.stats().updates > 2


@pytest.mark.parametrize(
    ("degree", "settings"),
    [(2, {}), (4, {}), (2, {"lamb": True}), (4, {"amp": {"use_pure_bf16": True}})],
)
@on_ranks(4)
def test_a_huge_embedding_is_cut_and_a_replica_has_the_same_shard(world, degree, settings):
    def run(**sharding):
        made = []

        def train_from_scratch():
            torch.manual_seed(0)
            layers = torch.nn.Embedding(20003, 16), *(net(seed) for seed in range(3))
            model = torch.nn.Sequential(*layers)
            inner = torch.optim.AdamW(model.parameters(), weight_decay=0)
            optimizer = optimize(model, world, inner, **settings, **sharding)
            made.extend((model, optimizer))
            for number in range(3):
                with optimizer.autocast():
                    loss = model(torch.arange(number, 20003, 70 + world.rank)).square().mean()
                optimizer.minimize(loss)

        held = allocator_bytes(train_from_scratch)[1]
        # All else is the weights, and their gradients' float32 sums.
        weights = sum(weight.nbytes + 4 * weight.numel() for weight in made[0].parameters())
        return weights_of(made[0]), held - weights

    expected, whole = run()
    found, own = run(hybrid_configs={"dp_degree": 4 // degree, "sharding_degree": degree})
    (assert_close if "lamb" in settings else assert_same)(found, expected)
    assert own <= 1.05 * whole / degree


@on_ranks(2)
def test_unused_unfrozen_and_channels_last_weights(world):
    def run(**settings):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)]
        model = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)
        layers[0].requires_grad_(False)
        inner, seen = torch.optim.AdamW(model.parameters()), []
        inner.register_step_post_hook(lambda *_: seen.append(weights_of(model)))
        optimizer = optimize(model, world, inner, **settings)
        for number in range(4):
            layers[0].requires_grad_(number > 1)
            x = batch(number, world.rank).view(2, 4, 4, 4)
            optimizer.minimize(model[: 2 + number % 2](x).square().mean())
        return seen

    assert_same(run(**shards(2)), run())


@pytest.mark.parametrize(("stage", "weights"), [(1, 3.9), (2, 3.25)])
@on_ranks(2)
def test_a_limit_counts_only_the_own_shard(world, stage, weights):
    def run(limit, **settings):
        job = Job("foreach", width=384)
        model = job.make_model()
        optimizer = optimize(model, world, job.make_optimizer(model), **settings)
        step = fleet.compile(model, model, optimizer=optimizer, memory_limit=limit, fallback=False)
        for number in range(3):
            step(job.batch(2 * number + world.rank))
        found.append(weights_of(model) if limit is None else model.state_dict())
        return step

    found, limit = [], int(weights * Job(width=384).weight_bytes())
    with pytest.raises(fleet.BudgetError):
        run(limit, **shards(2, stage - 1))
    assert allocator_peak(lambda: run(limit, **shards(2, stage))) <= limit
    run(None)
    assert_same({name: found[0][name] for name in found[1]}, found[1])


@on_ranks(2)
def test_a_plain_optimizers_state_is_cut_down(world):
    def run(**settings):
        model = SMALL.make_model()
        inner = torch.optim.AdamW(model.parameters(), fused=True)
        SMALL.plain_update(model, inner, [0])
        optimizer = optimize(model, world, inner, **settings)
        return state_elements(inner), train(world, model, optimizer, range(2))

    (whole, expected), (own, found) = run(), run(**shards(2))
    assert_same(found, expected)
    assert own < 0.55 * whole


@on_ranks(2)
def test_a_whole_state_stays_whole_and_a_shard_never_passes_for_one(world):
    model = SMALL.make_model()
    plain, inner = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    SMALL.plain_update(model, plain, [0])
    before = copy.deepcopy(plain.state_dict())
    optimizer = optimize(model, world, inner, **shards(2))
    optimizer.load_state_dict(plain.state_dict())
    assert_same(plain.state_dict(), before)
    with pytest.raises(RuntimeError, match="only its rank's shard"):
        inner.state_dict()


@on_ranks(2)
def test_weights_may_share_a_storage_but_no_elements(world):
    model, flat = net(), torch.randn(2 * 256)
    model[0].weight.data, model[3].weight.data = flat.view(2, 16, 16)
    assert "sharding" in optimize(model, world, **shards(2)).applied()
    for tied in (model[0].weight.data.t(), flat[255:511].view(16, 16)):
        model[3].weight.data = tied
        for stage in (1, 2):
            with pytest.raises(ValueError, match=r"'0\.weight' and '3\.weight' overlap"):
                optimize(model, world, **shards(2, stage))


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@on_ranks(2)
def test_every_level_clips_the_mean_gradient(world, level):
    def run(model, optimizer, ranks):
        for number in range(2):
            for part in (number, 9 + number):
                is_early = part == number and model is not plain
                with model.no_sync() if is_early else contextlib.nullcontext():
                    error_of(model, torch.cat([batch(part, rank) for rank in ranks])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
        return whole_weights(model)

    plain, model = net(), net()
    reference, inner = (torch.optim.SGD(each.parameters(), lr=1) for each in (plain, model))
    sharded = fleet.group_sharded_parallel(model, inner, level, group=world)[:2]
    assert_close(run(*sharded, [world.rank]), run(plain, reference, range(2)))


class Failing(torch.optim.RMSprop):
    def step(self):
        if any(hasattr(weight, "fails") for weight in self.param_groups[0]["params"]):
            raise ZeroDivisionError
        super().step()


@on_ranks(2)
def test_a_failure_on_one_rank_raises_on_all(world):
    model = net()
    optimizer = optimize(model, world, Failing(model.parameters()), **shards(2))
    if world.rank:
        model[0].weight.fails = True
    with pytest.raises(ZeroDivisionError if world.rank else RuntimeError):
        optimizer.minimize(error_of(model, batch(0)))


class Normalized(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


@on_ranks(2)
def test_refusals(world):
    model = net(seed=world.rank)
    before, patched = weights_of(model), torch.optim.AdamW(model.parameters())
    patched.step = functools.partial(patched.step)
    for settings, message in [
        ({"sharding": True}, "sharding_degree is 8; it must be a divisor of the 2 ranks"),
        ({"sharding": {"sharding_degree": 2, "stage": 4}}, "it must be 1, 2 or 3"),
        ({"inner": patched, **shards(2)}, "its `step` has been replaced"),
        ({"localsgd": True, **shards(2)}, "localsgd and sharding do not combine"),
        ({"hybrid_configs": {"sharding_degree": 2}, **shards(1)}, "set only one"),
        ({"inner": Normalized(model.parameters()), **shards(2)}, "does not treat weights one by"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimize(model, world, **settings)
    assert_same(weights_of(model), before)


@on_ranks(2)
def test_a_failure_between_the_norms_of_a_cut_weight_raises_on_all(world):
    model = net()
    optimizer = optimize(model, world, torch.optim.Adam(model.parameters()), lamb=True, **shards(2))
    optimizer.backward(error_of(model, batch(0)))
    if world.rank:
        model[0].weight.grad = model[0].weight.grad.to_sparse()
    with pytest.raises((ValueError, RuntimeError), match="." if world.rank else "on another rank"):
        optimizer.step()
    optimizer.zero_grad()
    assert optimizer.minimize(error_of(model, batch(0)))


def test_one_worker_has_nothing_to_shard():
    with pytest.warns(RuntimeWarning, match="sharding is inactive"):
        assert optimize(net(), sharding=True).applied() == []
