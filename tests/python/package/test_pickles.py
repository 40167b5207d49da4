"""What refleet 0.1 pickled still loads and works. tests/fixtures/make_pickles.py wrote the file."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refleet as fleet

FILE = Path(__file__).resolve().parents[2] / "fixtures" / "pickles_0_1.pt"


@pytest.fixture
def old():
    return torch.load(FILE, weights_only=False)


def test_functions_and_classes_are_found(old):
    for name, value in old["names"].items():
        assert value is getattr(fleet, name)
    assert old["partial"](torch.neg, torch.ones(1, requires_grad=True)).item() == -1


def test_a_former_module_is_found_before_refleet_is_imported():
    code = "import pickle; pickle.loads(b'crefleet._eager_checkpoints\\n_Forward\\n.')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_plain_objects_keep_their_values(old):
    assert old["strategy"].recompute
    assert old["strategy"].recompute_configs["checkpoints"] == ["1"]
    assert old["stats"] == fleet.OptimizerStats(False, 0, 0, 1.0, None, 0)
    too_small, refused = old["errors"]
    assert (type(too_small), str(too_small)) == (fleet.BudgetError, "too small")
    assert too_small.smallest_bytes == 7
    assert (type(refused), str(refused)) == (fleet.CaptureError, "refused")
    assert old["group"].all_gather(torch.ones(2)).shape == (1, 2)
    assert isinstance(old["tracker"], fleet.RngStateTracker)


@pytest.mark.parametrize(("name", "kind"), [("lars", fleet.Lars), ("lamb", fleet.Lamb)])
def test_an_optimizer_takes_its_second_step(old, name, kind):
    weight = torch.nn.Parameter(torch.ones(2))
    fresh = kind([weight], lr=0.1)
    (loaded,) = old[name].param_groups[0]["params"]
    weight.grad = torch.tensor([1.0, -2.0])
    fresh.step()
    weight.grad, loaded.grad = torch.ones(2), torch.ones(2)
    fresh.step()
    old[name].step()
    torch.testing.assert_close(loaded, weight, rtol=1e-6, atol=0)


def test_a_model_keeps_its_checkpoints(old):
    model, x = old["model"], torch.ones(3, 2)
    first, _, last = model
    hidden = torch.nn.functional.linear(x, first.weight, first.bias).tanh()
    expected = torch.autograd.grad(last(hidden).sum(), first.weight)[0]
    before = fleet._native.regions_run()
    model(x).sum().backward()
    assert fleet._native.regions_run() == before + 1
    assert torch.equal(first.weight.grad, expected)
