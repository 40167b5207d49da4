import pytest
import torch

pytest.register_assert_rewrite("harness")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1234)


@pytest.fixture(params=[None, "min"], ids=["ample", "min"])
def budget(request):
    return request.param
