import functools

import pytest
import torch

import refleet as fleet

pytest.register_assert_rewrite("harness", "regions")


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
