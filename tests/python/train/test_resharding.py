"""A sharded job's state, loaded on other ranks and stages, and by torch.distributed.checkpoint."""

import multiprocessing
import os

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same
from limited_jobs import Job
from paths import FIXTURES
from rank_pool import first_ranks, on_ranks, process_group
from sharded_jobs import KINDS, MIXES, SMALL, assert_close, shards, start, whole_weights
from training import assert_close_weights, batch, error_of, net, optimize

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def same_batches(model, optimizer, numbers):
    """Every rank has the same batches and dropout, so their number changes only the rounding."""
    for number in numbers:
        torch.manual_seed(number)
        with optimizer.autocast():
            loss = model(SMALL.batch(number))
        optimizer.minimize(loss)
    return whole_weights(model)


def job_on(world, ranks, degree, stage, mix):
    """None on the ranks that take no part."""
    kind, settings = MIXES[mix]
    group = first_ranks(ranks) if world.rank < ranks else None
    return group and start(group, kind, **settings, **shards(degree, stage))


# Ranks, degree and stage. Sums of equal numbers are exact over one, two and four ranks.
LAYOUTS = [(4, 2, 1), (2, 2, 2), (4, 4, 2), (1, 1, 0), (3, 3, 1), (2, 2, 3), (4, 4, 3), (2, 2, 1)]


@pytest.mark.parametrize("mix", ["adamw", "lamb", "masters", "adafactor", "adagrad"])
@on_ranks(4)
def test_a_run_goes_on_through_every_layout(world, mix, tmp_path):
    whole_only = mix in ("masters", "adafactor")
    layouts = [each for each in LAYOUTS if not whole_only or (each[2] < 3 and each[0] != 3)]
    expected = same_batches(*job_on(fleet.Group(), 1, 1, 0, mix), range(2 * len(layouts)))
    for index, layout in enumerate(layouts):
        if job := job_on(world, *layout, mix):
            if index > 0:
                assert fleet.load(tmp_path, *job) == {"index": index - 1}
            found = same_batches(*job, range(2 * index, 2 * index + 2))
            fleet.save(tmp_path, *job, {"index": index})
        dist.barrier(process_group(world))
    if job:
        assert_same(found, expected) if whole_only else assert_close(found, expected, 1e-4)
        assert job[1].stats().updates == 2 * len(layouts)


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(3)
def test_it_resumes_bit_for_bit_within_an_update(world, stage, tmp_path):
    mix = "fused, clipped and merged"
    job, resumed = (job_on(world, 3, 3, stage, mix) for _ in range(2))
    same_batches(*job, range(3))
    saved = whole_weights(job[0])
    fleet.save(tmp_path, *job)
    fleet.load(tmp_path, *resumed)
    assert_same(same_batches(*resumed, range(3, 6)), same_batches(*job, range(3, 6)))

    if other := job_on(world, 2, 2, stage, mix):
        with pytest.raises(ValueError, match="by 3 ranks between the micro-batches"):
            fleet.load(tmp_path, *other)
    fleet.load(tmp_path, plain := SMALL.make_model())
    stored = safetensors.torch.load_file(tmp_path / "state.safetensors")
    assert_same([whole_weights(plain), {name: stored[name] for name in saved}], [saved] * 2)


@on_ranks(4)
def test_no_rank_holds_the_whole_state_and_a_plain_optimizer_takes_it(world, tmp_path):
    job = Job(width=64, depth=12)
    model, optimizer = start(world, "adamw", job, **shards(4, 2))
    optimizer.minimize(model(job.batch(0)))
    weights = job.weight_bytes()
    assert allocator_peak(lambda: fleet.save(tmp_path, model, optimizer)) < 0.3 * weights
    if world.rank < 3:
        resumed = start(first_ranks(3), "adamw", job, **shards(3))
        assert allocator_peak(lambda: fleet.load(tmp_path, *resumed)) < weights + 0.45 * 2 * weights

    plain, expected = job.make_model(), job.make_model()
    inner, reference = (KINDS["adamw"](each.parameters()) for each in (plain, expected))
    job.plain_update(expected, reference, [0])
    fleet.load(tmp_path, plain, inner, group=fleet.Group())
    assert_same(inner.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_a_recorded_sharded_state_resumes(world, stage):
    """It was saved after the first two steps."""

    def job():
        model = net(width=4)
        inner = torch.optim.AdamW(model.parameters())
        return model, optimize(model, world, inner, **shards(2, stage))

    def take_steps(model, optimizer, numbers):
        for number in numbers:
            optimizer.minimize(error_of(model, batch(number, world.rank, width=4)))

    expected, resumed = job(), job()
    take_steps(*expected, range(4))
    fleet.load(FIXTURES / "sharded_state_format_1", *resumed)
    take_steps(*resumed, range(2, 4))
    assert_close_weights(resumed[0], expected[0])


RECORDED_JOBS = {
    "lamb": (torch.optim.Adam, {"lamb": True, "gradient_merge": {"k_steps": 2}}),
    "rmsprop": (torch.optim.RMSprop, {}),
    "masters": (torch.optim.Adam, {"lamb": True, "amp": {"use_pure_bf16": True}}),
}


def recorded_job(world, name):
    kind, settings = RECORDED_JOBS[name]
    model = net(width=4)
    inner = kind(model.parameters(), lr=0.1, eps=1e-2)
    return model, optimize(model, world, inner, **settings, **shards(2))


def train_recorded_job(world, model, optimizer, numbers):
    for number in numbers:
        with optimizer.autocast():
            loss = error_of(model, batch(number, world.rank, width=4))
        optimizer.minimize(loss)
    return whole_weights(model)


def recorded_state(world, name):
    """Saved after three batches, by a release that cut no weight for these optimizers."""
    return torch.load(FIXTURES / "shard_state_dicts_format_1.pt")[world.rank][name]


@pytest.mark.parametrize("name", RECORDED_JOBS)
@on_ranks(2)
def test_a_state_dict_with_other_owners_resumes(world, name, tmp_path):
    expected = train_recorded_job(world, *recorded_job(world, name), range(10))
    job = recorded_job(world, name)
    train_recorded_job(world, *job, range(20, 22))
    for part, state in zip(job, recorded_state(world, name), strict=True):
        part.load_state_dict(state)
    train_recorded_job(world, *job, range(3, 6))
    fleet.save(tmp_path, *job)
    later = recorded_job(world, name)
    fleet.load(tmp_path, *later)
    for each in (job, later):
        found = train_recorded_job(world, *each, range(6, 10))
        assert_close(found, expected, 1e-2 if name == "masters" else 2e-5)


@on_ranks(2)
def test_owners_change_on_all_ranks_or_not_at_all(world):
    expected = train_recorded_job(world, *recorded_job(world, "masters"), range(3))
    model, optimizer = recorded_job(world, "masters")
    train_recorded_job(world, model, optimizer, range(2))
    _, state = recorded_state(world, "masters")
    with pytest.raises(ValueError, match="parameter groups"):
        optimizer.load_state_dict(state | {"param_groups": []})
    assert_same(train_recorded_job(world, model, optimizer, [2]), expected)
    if world.rank:
        optimizer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="disagree on who updates"):
        train_recorded_job(world, model, optimizer, [3])


@on_ranks(2)
def test_a_state_dict_belongs_to_its_rank(world):
    model, optimizer = job_on(world, 2, 2, 2, "lamb")
    same_batches(model, optimizer, [0])
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    state["refleet"]["rank"] = 1 - world.rank
    with pytest.raises(ValueError, match="its 'rank' is"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize(
    ("mix", "stage", "options"),
    [
        ("adamw", 1, {}),
        ("fused, clipped and merged", 2, {"flatten_optimizer_state_dict": True}),
        ("masters", 2, {}),
        ("adafactor", 1, {}),
        ("lamb", 2, {}),
        ("lamb", 3, {}),
    ],
)
@on_ranks(4)
def test_torchs_checkpoint_moves_a_run_to_other_ranks(world, mix, stage, options, tmp_path):
    options = StateDictOptions(**options)

    def state_of(job):
        parts = get_state_dict(*job, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))

    undisturbed, job = (job_on(world, 4, 4, stage, mix) for _ in range(2))
    expected = same_batches(*undisturbed, range(4))
    state_of(job)
    same_batches(*job, range(2))
    dcp.save(state_of(job), checkpoint_id=tmp_path, process_group=process_group(world))
    assert_same(same_batches(*job, range(2, 4)), expected, "saving changed the run")
    for ranks in (4, 2):
        if resumed := job_on(world, ranks, ranks, stage, mix):
            state = state_of(resumed)
            dcp.load(state, checkpoint_id=tmp_path, process_group=process_group(first_ranks(ranks)))
            set_state_dict(*resumed, **state, options=options)
            found = same_batches(*resumed, range(2, 4))
            assert_same(found, expected) if ranks == 4 else assert_close(found, expected)


@on_ranks(2)
def test_torchs_full_state_is_a_plain_optimizers(world):
    jobs = [job_on(world, 2, 2, stage, "adamw") for stage in (0, 2)]
    for job in jobs:
        same_batches(*job, range(2))
    options = StateDictOptions(full_state_dict=True)
    assert_same(*(get_optimizer_state_dict(*job, options=options) for job in jobs))


@on_ranks(2)
def test_torchs_checkpoint_keeps_the_state_of_a_frozen_weight(world):
    model = net()
    inner = torch.optim.AdamW(model.parameters())
    error_of(model, batch(0)).backward()
    inner.step()
    inner.zero_grad()
    moment = inner.state[model[0].requires_grad_(False).weight]["exp_avg"].clone()
    state = get_optimizer_state_dict(model, optimize(model, world, inner, **shards(2)))
    assert_same(state["state"]["0.weight"]["exp_avg"], moment)


@on_ranks(2)
def test_sums_within_an_update_do_not_move_between_stages_1_and_2(world, tmp_path):
    jobs = [start(world, "adamw", gradient_merge={"k_steps": 2}, **shards(2, at)) for at in (1, 2)]
    for saved, other in (jobs, jobs[::-1]):
        same_batches(*saved, range(1))
        fleet.save(tmp_path, *saved)
        with pytest.raises(ValueError, match="only one of the two jobs is in sharding's stage 2"):
            fleet.load(tmp_path, *other)


@on_ranks(2)
def test_a_state_that_does_not_fit_changes_no_rank(world, tmp_path):
    def job(rows, stage, frozen=False, **settings):
        model = torch.nn.Sequential(torch.nn.Embedding(rows, 16), *net(seed=rows + frozen))
        model[1].bias.requires_grad_(not frozen)
        return model, optimize(model, world, **settings, **shards(2, stage))

    masters = {"amp": {"use_pure_bf16": True}}
    for saved, other, message in [
        # The first rank's piece has 4 rows in both.
        (job(7, 3), job(8, 3), "has the shape"),
        (job(8, 3), job(4, 1), "has the shape"),
        (job(8, 1, **masters), job(8, 1, True, **masters), "amp.master.1.bias"),
        (job(8, 1, True, **masters), job(8, 1, **masters), "amp.master.1.bias"),
    ]:
        fleet.save(tmp_path, *saved)
        before = whole_weights(other[0])
        with pytest.raises((ValueError, RuntimeError), match=message):
            fleet.load(tmp_path, *other)
        assert_same(whole_weights(other[0]), before)
    with pytest.raises(ValueError, match=r"save with all of them|neighbouring ranks"):
        fleet.save(tmp_path, job(8, 3)[0], group=fleet.Group())


def save_until_killed(rank, folder, victim):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    world = fleet.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = optimize(model, world, torch.optim.AdamW(model.parameters()), **shards(2, 2))
    for number in range(2):
        optimizer.minimize(error_of(model, batch(number, rank, width=512)))
        if number == 1 and rank == victim:
            (folder / "victim").touch()
        dist.barrier()
        fleet.save(folder / "state", model, optimizer, {"number": number})


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_during_a_save_leaves_the_old_state(victim, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "refleet", "pytest"])
    ranks = [
        context.Process(target=save_until_killed, args=(at, tmp_path, victim)) for at in (0, 1)
    ]
    for process in ranks:
        process.start()
    try:
        # The new state's draft has begun to fill once the folder has a second file.
        while ranks[0].is_alive() and not has_draft(tmp_path):
            ranks[victim].join(0.0005)
        ranks[victim].kill()
    finally:
        for process in ranks:
            process.join(240)
            process.kill()
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    number = fleet.load(tmp_path / "state", model, optimizer)["number"]
    assert [int(each["step"]) for each in optimizer.state.values()] == [number + 1] * 16
    assert number == 0 and all(process.exitcode != 0 for process in ranks)


def has_draft(folder):
    return (folder / "victim").exists() and len(os.listdir(folder / "state")) > 1
