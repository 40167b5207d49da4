"""The saved file: what opens it, what it refuses, and what a kill or a full disk leaves."""

import collections
import copy
import multiprocessing
import os
import random
import resource
import signal
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import refleet as fleet
from harness import assert_same, mlp, rows, squared, state_of
from rank_pool import run_in_new_processes
from training import optimize

FILE = "state.safetensors"


def trained(width=32, inner=torch.optim.Adam, **switches):
    model = mlp(width)
    optimizer = optimize(model, inner=inner(model.parameters()), **switches)
    optimizer.minimize(squared(model, rows(8, width)))
    return model, optimizer


def test_safetensors_opens_the_weights(tmp_path):
    model = nn.ModuleDict({'a"\\é': nn.Linear(3, 3), "b": nn.Linear(3, 3), "c": nn.BatchNorm1d(3)})
    model["b"].weight = model['a"\\é'].weight
    model["c"].half()
    fleet.save(tmp_path / "new" / "folder", model, extra={"odd": torch.ones(3, dtype=torch.bool)})
    found = safetensors.torch.load_file(tmp_path / "new" / "folder" / FILE)
    assert_same({name: found[name] for name in model.state_dict()}, dict(model.state_dict()))


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {
        "plain": [None, True, -3, 2**100, 0.1, float("inf"), "né\0", b"\xff", (), {1: {2.5: 3}}],
        "sets": ({1, 2}, frozenset("a"), collections.Counter([3, 3])),
        "tensors": [
            torch.randn(2, 3).t(),
            torch.empty(0, 2),
            torch.tensor(1j, dtype=torch.cdouble),
        ],
        "scalar": np.float32(2),
    }
    fleet.save(tmp_path, [], extra=extra | {"array": np.arange(6).reshape(2, 3).T})
    found = fleet.load(tmp_path, [])
    assert found.pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert_same(found, extra)
    assert type(found["sets"][2]) is collections.Counter and type(found["scalar"]) is np.float32


@pytest.mark.filterwarnings("ignore:.*Complex.*experimental")
def test_every_dtype_comes_back_and_safetensors_still_opens_the_file(tmp_path):
    def model_of(fill):
        model = nn.Module()
        for dtype in dtypes:
            bits = fill(torch.empty(2, 3 * dtype.itemsize, dtype=torch.uint8))
            model.register_buffer(f"of_{dtype}".replace(".", "_"), bits.view(dtype))
        return model

    def bits_of(tensors):
        return [
            (each.dtype, each.shape, each.stride(), bytes(each.untyped_storage()))
            for each in tensors
        ]

    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    dtypes = sorted((each for each in dtypes if not str(each).startswith("torch.q")), key=str)
    model, loaded = model_of(lambda bits: bits.random_(2)), model_of(torch.zero_)
    views = [each.t() for each in model.buffers()]
    fleet.save(tmp_path, model, extra={"views": views})
    assert bits_of(fleet.load(tmp_path, loaded)["views"]) == bits_of(views)
    assert bits_of(loaded.buffers()) == bits_of(model.buffers())
    found = safetensors.torch.load_file(tmp_path / FILE)
    for name in ("of_torch_float8_e8m0fnu", "of_torch_float4_e2m1fn_x2"):
        assert_same(found[name], model.get_buffer(name))


def test_what_cannot_be_saved_is_named_and_leaves_the_old_state(tmp_path):
    model, optimizer = trained()
    fleet.save(tmp_path, model, optimizer, {"old": 1})
    circle = []
    circle.append(circle)
    for error, message, extra in [
        (TypeError, r"extra\['a'\]\[0\], a Linear", {"a": [model[0]]}),
        (TypeError, "its key", {(1, 2): 3}),
        (TypeError, "must be a dict", 3),
        (ValueError, "levels deep", {"a": circle}),
        (ValueError, "sparse", {"a": torch.eye(2).to_sparse()}),
    ]:
        with pytest.raises(error, match=message):
            fleet.save(tmp_path, model, optimizer, extra)
    optimizer.backward(squared(model, rows()))
    with pytest.raises(ValueError, match=r"call step\(\) first"):
        fleet.save(tmp_path, model, optimizer)
    assert fleet.load(tmp_path, model, optimizer) == {"old": 1}
    assert os.listdir(tmp_path) == [FILE]


def assert_refused(path, model, optimizer, message=None):
    before = copy.deepcopy((state_of(model), optimizer.state_dict()))
    with pytest.raises(ValueError, match=message):
        fleet.load(path, model, optimizer)
    assert_same((state_of(model), optimizer.state_dict()), before)


def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    fleet.save(tmp_path, *trained(gradient_merge={"k_steps": 3}))
    assert_refused(tmp_path, *trained(16), r"'0.weight' is f32\[32, 32\], and the model's is")
    assert_refused(tmp_path, *trained(), r"has `switches \[gradient_merge\]`")
    assert_refused(tmp_path, *trained(inner=torch.optim.SGD), "this one has `SGD`")
    model = mlp()
    model[0].bias.requires_grad_(False)
    optimizer = optimize(
        model, None, torch.optim.Adam(model.parameters()), gradient_merge={"k_steps": 3}
    )
    assert_refused(tmp_path, model, optimizer, "it has 'window.sum.0.bias'")
    assert_refused(tmp_path / "nowhere", model, optimizer, "there is no file")


def test_unknown_truncated_and_damaged_files_change_nothing(tmp_path):
    model, optimizer = trained(4)
    fleet.save(tmp_path, *trained(4))
    whole, path = (tmp_path / FILE).read_bytes(), tmp_path / FILE
    torch.save(model.state_dict(), path)
    assert_refused(tmp_path, model, optimizer, "not written by refleet")
    safetensors.torch.save_file(model.state_dict(), path)
    assert_refused(tmp_path, model, optimizer, "not written by refleet")
    path.write_bytes(whole[:-16] + (2).to_bytes(8, "little") + whole[-8:])
    assert_refused(tmp_path, model, optimizer, "format 2.*upgrade")
    choose = random.Random(0)
    for at in [
        0,
        7,
        8,
        *range(len(whole) - 40, len(whole), 3),
        *choose.sample(range(len(whole)), 40),
    ]:
        flipped = bytes([whole[at] ^ 1 << choose.randrange(8)])
        for rest in (b"", whole[at + 1 :], flipped + whole[at + 1 :]):
            path.write_bytes(whole[:at] + rest)
            assert_refused(tmp_path, model, optimizer)


def save_for_ever(folder, model, ready):
    for number in range(1, 1 << 30):
        for weight in model.parameters():
            weight.detach().numpy().fill(number)
        fleet.save(folder, model, extra={"number": number})
        ready.send(None)


def kill_two_hundred_savers(_, folder):
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(8)))
    choose, drafts = random.Random(0), 0
    for _ in range(200):
        ours, theirs = multiprocessing.Pipe()
        if (saver := os.fork()) == 0:
            try:
                ours.close()
                save_for_ever(folder, model, theirs)
            finally:
                os._exit(1)
        try:
            assert ours.poll(60)
            time.sleep(choose.random() / 200)
        finally:
            os.kill(saver, signal.SIGKILL)
            os.waitpid(saver, 0)
        drafts += len(os.listdir(folder)) - 1
        assert len(os.listdir(folder)) <= 2
        number = fleet.load(folder, model)["number"]
        assert all((weight == number).all() for weight in model.parameters())
    assert drafts > 0


def test_two_hundred_kills_each_leave_a_whole_state(tmp_path):
    # A new process is small, so it forks faster than pytest's.
    run_in_new_processes(kill_two_hundred_savers, folder=tmp_path)


def test_a_disk_that_fills_at_any_point_leaves_the_old_state(tmp_path):
    model, optimizer = trained()
    fleet.save(tmp_path, model, optimizer, {"old": 1})
    size, limits = (tmp_path / FILE).stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for most_bytes in (0, 100, size // 2, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                fleet.save(tmp_path, model, optimizer, {"new": 1})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert fleet.load(tmp_path, model, optimizer) == {"old": 1}
        assert os.listdir(tmp_path) == [FILE]
