"""The generated source: what NVRTC makes of it, and what happens when it cannot be used.

A process compiles each source only once, so tests that must see it compiled run in a new one.
"""

import importlib
import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from devices import IS_SIMULATED
from harness import Twins
from rank_pool import run_in_new_processes

pytestmark = pytest.mark.sim
kernels = importlib.import_module("simulated_device.kernels") if IS_SIMULATED else None


@pytest.fixture
def nvrtc():
    if "Install NVRTC" in kernels.compile_with_nvrtc("", 80):
        pytest.skip("needs NVRTC")


def test_the_cache_keeps_an_image_and_replaces_a_damaged_one(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLEET_CACHE", str(tmp_path))
    source = 'extern "C" __global__ void fused() {}'
    size = kernels.cached_image_bytes(source)
    (file,) = (tmp_path / "kernels").iterdir()
    whole, first = file.read_bytes(), file.stat().st_ino
    assert (kernels.cached_image_bytes(source), file.stat().st_ino) == (size, first)
    for damaged in (whole[:-100], b""):
        file.write_bytes(damaged)
        assert (kernels.cached_image_bytes(source), file.read_bytes()) == (size, whole)


def check_the_workloads_kernels(_):
    # Here, so that the other tests' processes need not import transformers.
    import workloads

    for name in ("llama-1b", "gpt2-124m", "vit", "resnet50-224"):
        workload = workloads.build(name, "sim", small=True)
        for exact, budget in ((True, None), (False, "60%")):
            step = fleet.compile(workload.loss, workload.model, budget, exact=exact, fallback=False)
            step.prepare(*workload.batch(0))
            assert "Runs on ATen" not in str(step.report()), step.report()
    sources = set(kernels.sources)
    assert len(sources) > 20
    vectorized = 0
    for source in sources:
        body = source.split('extern "C"')[1]
        for architecture in (80, 90):
            output = kernels.compile_with_nvrtc(source, architecture)
            # CUDA's own sine and cosine keep a table on the stack, for huge arguments.
            assert " 0 bytes stack frame" in output or re.search("op_(sin|cos)", body), output
            assert "0 bytes spill stores, 0 bytes spill loads" in output
            if "kWidth = 8" in source and re.search(r"load_vector.*const (bf16|f32)", body):
                assert re.search(r"ld\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ub]64)", output), body
                vectorized += 1
    assert vectorized > len(sources)


def test_the_workloads_kernels_compile_with_no_spills_and_vector_loads(nvrtc):
    run_in_new_processes(check_the_workloads_kernels)


def train_with_sources_rewritten(rewrite):
    """Returns the number of warnings, the first of them, the report and the program, as text."""

    def loss_fn(model, x):
        return model((model(x) - 1) * x + 2).relu().mul(3).sum()

    kernels.rewrite = rewrite
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        twins = Twins(lambda: torch.nn.Linear(8, 8, device="sim"), loss_fn)
        twins.train(lambda: torch.randn(4, 8, device="sim"))
    return f"{len(caught)} {caught[0].message} {twins.step.report()} {twins.step.program}"


def check_with_no_compiler(_):
    output = train_with_sources_rewritten(lambda source: None)
    assert re.match(r"1 refleet runs ATen's ops .* has no compiler", output)
    assert "Runs on ATen's ops, because the simulated device has no compiler" in output
    assert "refleet::fused" not in output


def test_with_no_compiler_the_step_runs_on_aten_and_says_so_once():
    run_in_new_processes(check_with_no_compiler)


def check_with_a_wrong_subtraction(_):
    output = train_with_sources_rewritten(
        lambda source: source.replace("__fsub_rn(x, y)", "__fsub_rn(x, y * 1.000001f)")
    )
    assert re.match(r"1 refleet runs ATen's ops .* differs from ATen's ops", output)
    assert "aten::sub" in output
    assert "refleet::fused" in output


def test_a_kernel_that_differs_is_not_used_but_the_others_are():
    run_in_new_processes(check_with_a_wrong_subtraction)


def test_other_sizes_and_numbers_need_no_new_kernel():
    model = torch.nn.Linear(64, 64, device="sim", dtype=torch.bfloat16)
    step = fleet.compile(lambda x, scale: (F.silu(model(x)) * scale).sum(), model, exact=False)
    counts = []
    for rows, scale in ((64, 0.3), (65, 0.3), (131, 0.7)):
        step(torch.randn(rows, 64).to("sim", torch.bfloat16), scale)
        counts.append(len(kernels.sources))
    assert "refleet::fused" in step.program
    assert len(set(counts)) == 1


@pytest.mark.parametrize("no_device_faults", [None])
def test_a_class_that_does_not_exist_is_an_error(no_device_faults):
    model = torch.nn.Linear(8, 16, device="sim")
    step = fleet.compile(lambda x, y: F.cross_entropy(model(x), y), model, exact=False)
    x, y = torch.randn(4, 8, device="sim"), torch.tensor([1, 2, -100, 15], device="sim")
    for _ in range(3):
        step(x, y)
    assert "aten::nll_loss" not in step.program
    with pytest.raises(RuntimeError, match="neither one of its classes"):
        step(x, y + 1).item()
