import functools

import pytest
import torch

import refleet as fleet
from devices import DEVICE, IS_SIMULATED, accelerator

pytest.register_assert_rewrite("command_line", "harness", "regions")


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
