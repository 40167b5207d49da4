"""Model parallelism on two real processes, and the random streams that it needs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refleet as fleet
from harness import assert_same


def test_tensor_parallel_block_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        Path(__file__).with_name("tensor_parallel.py"),
    ]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("agrees") == 2


def test_alone_the_world_is_a_group_of_one():
    world, x = fleet.init(), torch.ones(3)
    world.all_reduce(x)
    assert (world.rank, world.size) == (0, 1)
    assert_same(world.all_gather(x), torch.ones(1, 3))


@pytest.mark.usefixtures("no_rng_streams_left")
def test_named_stream_keeps_its_progress_and_leaves_the_main_one_alone():
    tracker = fleet.get_rng_state_tracker()
    tracker.reset()
    main = torch.get_rng_state()
    tracker.add("stream", 7)
    expected = torch.Generator().manual_seed(7)
    for _ in range(2):
        with tracker.rng_state("stream"):
            assert_same(torch.rand(5), torch.rand(5, generator=expected))
    assert_same(torch.get_rng_state(), main)
    for name, seed in (("stream", 8), ("other", 7)):
        with pytest.raises(ValueError, match="its own name and seed"):
            tracker.add(name, seed)
