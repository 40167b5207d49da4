"""Runs a test on several real processes.

They are forked from a server that has already imported torch, so starting one is cheap.
"""

import atexit
import contextlib
import datetime
import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import refleet as fleet
from devices import IS_SIMULATED, accelerator

MOST_RANKS = 4
# Only a hang should take this long, even for a test of low priority on a busy machine.
SECONDS = 480

_process_groups = {}


def process_group(world):
    """torch's own group behind a test's `world`."""
    return _process_groups[world.size]


def first_ranks(size):
    """A smaller `world`, for the ranks below `size`."""
    return fleet.Group(_process_groups.get(size))


def _join(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=SECONDS / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    for size in range(2, ranks + 1):
        _process_groups[size] = dist.new_group(list(range(size)), timeout)
        if IS_SIMULATED and rank < size:
            accelerator.add_backend(_process_groups[size])


def _serve(rank, ranks, store, pipe):
    gc.freeze()
    torch.set_num_threads(1)
    if ranks > 1:
        _join(rank, ranks, store)
    while True:
        module, name, size, arguments = pipe.recv()
        try:
            test = getattr(importlib.import_module(module), name)
            world = fleet.Group(_process_groups[size]) if size > 1 else None
            torch.manual_seed(1234)
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                getattr(test, "on_one_rank", test)(world, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


class _Pool:
    def __init__(self, ranks):
        context = multiprocessing.get_context("forkserver")
        # Making an optimizer imports torch._dynamo, which takes seconds.
        context.set_forkserver_preload(["torch._dynamo", "refleet", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = (rank, ranks, f"{self.folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
        atexit.register(self.close)

    def first_failure(self, test, size, arguments):
        waiting = self.pipes[:size]
        for pipe in waiting:
            pipe.send((test.__module__, test.__name__, size, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            if not ready:
                return "a rank hangs"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    if failure := pipe.recv():
                        return failure
                except EOFError:
                    return "a rank has died"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


@functools.cache
def _pool():
    return _Pool(MOST_RANKS)


def run_in_new_processes(function, size=1, **arguments):
    """Calls `function(world, **arguments)` in processes that have run nothing else.

    `world` is their group, or None if there is only one.
    """
    with contextlib.closing(_Pool(size)) as pool:
        if failure := pool.first_failure(function, size, arguments):
            pytest.fail(failure, pytrace=False)


def on_ranks(*sizes):
    """Runs a test once for each size, on processes that tests share. It takes its group first."""

    def decorate(test):
        def run(world_size, **arguments):
            if failure := _pool().first_failure(test, world_size, arguments):
                _pool().close()
                _pool.cache_clear()
                pytest.fail(failure, pytrace=False)

        world, *others = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([world.replace(name="world_size"), *others])
        run.__name__, run.on_one_rank = test.__name__, test
        return pytest.mark.parametrize("world_size", sizes)(run)

    return decorate
