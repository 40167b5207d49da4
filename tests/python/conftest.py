"""Settings and fixtures for all Python tests.

The folders mirror src/. Tests import shared code from support/ and from the repository's bench/
by module name, so every file in these folders needs a name of its own.
"""

import functools
import gc
import os
import re

import pytest
import torch

import refleet as fleet
from devices import DEVICE, IS_SIMULATED, accelerator

pytest.register_assert_rewrite("command_line", "harness", "regions")


def pytest_configure():
    """One thread is cheapest for small tensors. Tests of parallel kernels use `two_threads`."""
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
    # No test may see another's plans, or the user's. Those of the cache name a folder of their own.
    os.environ["REFLEET_PLAN_CACHE"] = "off"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from scanning torch's and transformers' modules over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path):
    """The simulated device's run does not import files that have no test for it."""
    if IS_SIMULATED and collection_path.match("test_*.py"):
        return not re.search(r"\bmark\.(device|sim)\b", collection_path.read_text()) or None
    return None


def pytest_collection_modifyitems(items):
    """The simulated device changes the process's accelerator, so no other tests share its run."""

    def marks(item):
        return {mark.name for mark in item.iter_markers()} & {"device", "cuda", "sim"}

    if IS_SIMULATED:
        items[:] = [item for item in items if marks(item) and "cuda" not in marks(item)]
        return
    for item in items:
        if "sim" in marks(item):
            item.add_marker(pytest.mark.skip("needs REFLEET_TEST_DEVICE=sim"))
        elif marks(item) and not accelerator.is_available():
            item.add_marker(pytest.mark.skip(f"needs a {DEVICE} device"))


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def two_threads():
    """The simulated device stays on one. Its kernels also run on autograd's thread, which keeps the
    count that it started with, and sums would then round differently from thread to thread."""
    # Here, so that pytest has been told to rewrite the module's assertions.
    from harness import threads

    with threads(1 if IS_SIMULATED else 2):
        yield


@pytest.fixture(autouse=IS_SIMULATED)
def no_device_faults():
    """A kernel's error can be caught here, but on a GPU it would end the process's use of it."""
    before = accelerator.counts()
    yield
    accelerator.synchronize()
    assert (accelerator.counts() - before).faults == 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1234)


@pytest.fixture(params=[None, "min"], ids=["ample", "min"])
def budget(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["hooks", "reentrant"])
def reentrant(request):
    return request.param


@pytest.fixture
def region(reentrant):
    return functools.partial(fleet.recompute, use_reentrant=reentrant)


@pytest.fixture
def no_rng_streams_left():
    yield
    fleet.get_rng_state_tracker().reset()
