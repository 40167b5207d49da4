"""Sharding on a device, against plain data parallelism there."""

import dataclasses

import pytest

import refleet as fleet
from devices import DEVICE, device_bytes
from harness import assert_same
from limited_jobs import Job
from rank_pool import on_ranks
from sharded_jobs import MIXES, SMALL, assert_close, shards, start, train

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("deterministic")]

JOB = Job(device=DEVICE, width=128, depth=4, rows=16)


@pytest.mark.parametrize("mix", ["sgd in float16", "masters", "lamb"])
@on_ranks(2)
def test_both_stages_follow_data_parallelism(world, mix):
    kind, settings = MIXES[mix]
    job = dataclasses.replace(SMALL, device=DEVICE)

    def run(stage, compiles):
        started = start(world, kind, job, **settings, **shards(2, stage))
        return train(world, *started, range(5), compiles, job)[0]

    expected = run(0, compiles=False)
    for found in (run(1, False), run(2, False), run(2, True)):
        (assert_close if mix == "lamb" else assert_same)(found, expected)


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
