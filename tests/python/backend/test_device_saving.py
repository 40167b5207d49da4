"""A run on a device that is stopped and resumed equals an unbroken one, bit for bit."""

import pytest
import torch

import refleet as fleet
from devices import DEVICE
from harness import assert_same
from rank_pool import on_ranks
from resumable import ALONE, STRATEGIES, Run

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("deterministic", "no_rng_streams_left")]

# Within an accumulation cycle, and between two averages.
STOP = 5


def check_resuming(name, world, folder):
    run = Run(name, world, device=DEVICE).train(STOP)
    run.save(folder)
    expected = run.train().outcome()
    assert_same(Run(name, world, seed=1, device=DEVICE).load(folder).train().outcome(), expected)


@pytest.mark.parametrize("name", ALONE)
def test_alone(name, tmp_path):
    check_resuming(name, None, tmp_path)


@on_ranks(2)
def test_on_two_ranks(world, tmp_path):
    for name in STRATEGIES:
        check_resuming(name, world, tmp_path / name)
    fleet.get_rng_state_tracker().reset()


@pytest.mark.parametrize("name", ["merge, amp, lamb", "pure float16"])
@pytest.mark.parametrize(("source", "target"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_state_moves_between_the_device_and_the_cpu(name, source, target, tmp_path):
    run = Run(name, device=source).train(STOP)
    run.save(tmp_path)
    moved = Run(name, seed=1, device=target).load(tmp_path)
    for part in ("model", "optimizer"):
        found, saved = (getattr(each, part).state_dict() for each in (moved, run))
        assert_same(on_cpu(found), on_cpu(saved), part)
    assert moved.train().optimizer.stats().updates > run.optimizer.stats().updates


def on_cpu(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
