"""Sharding on a device, against plain data parallelism there."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

import refleet as fleet
from devices import DEVICE, device_bytes
from harness import assert_same
from limited_jobs import Job
from rank_pool import on_ranks
from sharded_jobs import (
    KINDS,
    MIXES,
    SMALL,
    assert_close,
    sharded_by_hand,
    shards,
    start,
    train,
    whole_weights,
)
from training import optimize

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("deterministic")]

JOB = Job(device=DEVICE, width=128, depth=4, rows=16)
SMALL_JOB = dataclasses.replace(SMALL, device=DEVICE)


@pytest.mark.parametrize("mix", ["sgd in float16", "masters", "lamb"])
@on_ranks(2)
def test_both_stages_follow_data_parallelism(world, mix):
    kind, settings = MIXES[mix]

    def run(stage, compiles):
        started = start(world, kind, SMALL_JOB, **settings, **shards(2, stage))
        return train(world, *started, range(5), compiles, SMALL_JOB)[0]

    expected = run(0, compiles=False)
    for found in (run(1, False), run(2, False), run(2, True)):
        (assert_close if mix == "lamb" else assert_same)(found, expected)


@on_ranks(2)
def test_a_plain_loop_scales_clips_and_changes_its_stage(world, tmp_path):
    def run(*stages):
        for number, stage in enumerate(stages):
            model, optimizer = start(world, "fused", SMALL_JOB, **shards(2, stage))
            fleet.load(tmp_path, model, optimizer) if number else None
            scaler = torch.amp.GradScaler(DEVICE)
            scaler.scale(model(SMALL_JOB.batch(2 * number + world.rank))).backward()
            if stage < 2:
                fleet.fused_allreduce_gradients(model.parameters())
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            fleet.save(tmp_path, model, optimizer)
        return whole_weights(model), norm

    assert_close(run(2, 1, 2), run(0, 0, 0))


@on_ranks(2)
def test_only_its_shard_of_a_whole_state_reaches_a_device(world):
    on_host = dataclasses.replace(JOB, device="cpu")
    plain = on_host.make_model()
    saved = KINDS["adamw"](plain.parameters())
    on_host.plain_update(plain, saved, [0])

    def run(stage):
        model, optimizer = start(world, "adamw", JOB, **shards(2, stage))
        peak = device_bytes(lambda: optimizer.load_state_dict(copy.deepcopy(saved.state_dict())))[0]
        return train(world, model, optimizer, [1], job=JOB), peak

    (expected, whole), (found, own) = run(0), run(1)
    assert_same(found, expected)
    assert own < 0.57 * whole


@pytest.mark.parametrize(("limit", "compiles"), [(None, False), ("1GiB", False), ("1GiB", True)])
@on_ranks(2)
def test_optimize_offload_keeps_the_state_and_the_masters_off_the_device(
    world, limit, compiles, tmp_path
):
    def run(offloads):
        jobs = []

        def train_and_resume():
            for first in (0, 2):
                jobs.clear()
                settings = {
                    "amp": {"use_pure_bf16": True},
                    **shards(2, 2, optimize_offload=offloads),
                }
                settings |= {"recompute": {"memory_limit": limit}} if limit else {}
                jobs.extend(start(world, "adamw", JOB, **settings))
                fleet.load(tmp_path, *jobs) if first else None
                train(world, *jobs, range(first, first + 2), compiles, JOB)
                fleet.save(tmp_path, *jobs)

        held = device_bytes(train_and_resume)[1]
        return jobs[0].cpu().state_dict(), held

    (expected, all_there), (found, offloaded) = run(False), run(True)
    assert_same(found, expected)
    # Two moments and a master, for half the weights.
    assert all_there - offloaded > 0.9 * 3 * JOB.weight_bytes() / 2


@pytest.mark.sim
@on_ranks(2)
def test_stage_3_within_a_budget(world):
    """Two ranks of FSDP2 cannot share one GPU."""
    job = dataclasses.replace(JOB, rows=1024)

    def run(**settings):
        model, optimizer = start(world, "adamw", job, **settings, **shards(2, 3))

        def backward():
            with optimizer.autocast():
                loss = model(job.batch(world.rank))
            optimizer.backward(loss)

        for _ in range(2):
            backward()
            optimizer.step()
            optimizer.zero_grad()
        peak = device_bytes(backward)[0]
        return [weight.grad.to_local().cpu() for weight in model.parameters()], peak

    expected, plain_peak = run()
    budget = int(0.7 * plain_peak)
    found, peak = run(recompute={"memory_budget": budget})
    assert_same(found, expected)
    assert peak <= budget


@pytest.mark.sim
@pytest.mark.parametrize("plain", [False, True])
@on_ranks(2)
def test_stage_3_waits_for_a_reduction_that_fsdp2_has_left_running(world, plain):
    def run(waits_itself):
        merge = {"gradient_merge": {"k_steps": 2}}
        model, optimizer = start(world, "adamw", SMALL_JOB, **merge, **shards(2, 3))
        for number in range(3):
            model.set_is_last_backward(waits_itself)
            loss = model(SMALL_JOB.batch(2 * number + world.rank))
            loss.backward() if plain else optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.flush()
        return [weight.to_local().cpu() for weight in model.parameters()]

    assert_same(run(waits_itself=False), run(waits_itself=True))


@pytest.mark.sim
@on_ranks(2)
def test_stage_3_is_refused_on_all_ranks_if_one_has_another_current_device(world):
    another = mock.patch("torch.accelerator.current_device_index", return_value=world.rank)
    with another, pytest.raises(ValueError, match="set_device"):
        start(world, "adamw", SMALL_JOB, **shards(2, 3))


@pytest.mark.sim
@on_ranks(2)
def test_shards_that_fsdp2_offloads_resume_on_the_host(world, tmp_path):
    def make():
        model = SMALL.make_model()
        sharded_by_hand(model, world, model.layers, DEVICE, offload_policy=CPUOffloadPolicy())
        return model, optimize(model, world, KINDS["adamw"](model.parameters()), max_grad_norm=0.1)

    def update(model, optimizer, number):
        optimizer.minimize(model(SMALL_JOB.batch(2 * number + world.rank)))
        return [weight.to_local().clone() for weight in model.parameters()]

    job, resumed = make(), make()
    update(*job, 0)
    fleet.save(tmp_path, *job)
    expected = update(*job, 1)
    peak = device_bytes(lambda: fleet.load(tmp_path, *resumed))[0]
    assert_same(update(*resumed, 1), expected)
    assert peak < SMALL.weight_bytes() / 4
