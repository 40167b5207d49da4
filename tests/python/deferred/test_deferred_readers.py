"""Any code that needs deferred logits gets them, or an error that says why not."""

import concurrent.futures
import copy
import ctypes
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from allocations import allocator_peak
from deferred_steps import (
    BUDGET,
    CLASSES,
    Language,
    compare,
    cross_entropy,
    gradients,
    simple,
    tokens,
)


def through_pointer(logits):
    values = (ctypes.c_float * logits.numel()).from_address(logits.data_ptr())
    return torch.frombuffer(values, dtype=torch.float32).clone()


def through_file(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_another_thread(logits):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: logits.exp().sum(1)).result()


READERS = {
    "cummax": lambda logits: logits.cummax(-1).values,
    "numpy": lambda logits: torch.tensor(logits.numpy()),
    "tolist": lambda logits: torch.tensor(logits[1, 2].tolist()),
    "print": lambda logits: torch.tensor(len(str(logits))),
    "data_ptr": through_pointer,
    "save": through_file,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "deepcopy": copy.deepcopy,
    "dlpack": lambda logits: torch.from_dlpack(logits).clone(),
    "copy_": lambda logits: torch.empty(logits.shape).copy_(logits),
    "dropout": F.dropout,
    "mask": lambda logits: logits[logits[..., 0].argsort() < 2],
    "thread": on_another_thread,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("where", ["before backward", "after backward", "after the scope"])
def test_code_that_needs_the_logits_whole_gets_them(name, where):
    model, x = Language(), tokens(16)
    plain, read, is_deferred = copy.deepcopy(model), {}, []

    def step(model, scope):
        torch.manual_seed(0)
        with scope:
            logits = model(x)
            is_deferred.append("GenericWrapper" in str(torch._C._dispatch_keys(logits)))
            loss = cross_entropy(logits, x)
            if where == "before backward":
                read[model] = READERS[name](logits.detach())
            loss.backward()
            if where == "after backward":
                read[model] = READERS[name](logits.detach())
        if where == "after the scope":
            read[model] = READERS[name](logits.detach())

    step(plain, torch.enable_grad())
    step(model, fleet.memory_budget("8MiB", exact=False))
    assert is_deferred == [False, True]
    torch.testing.assert_close(read[model], read[plain])
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_the_error_names_the_line_that_needed_the_logits_whole():
    with (
        pytest.raises(fleet.BudgetError, match=r"made whole for aten::cumprod \(.*readers.py:\d"),
        fleet.memory_budget(BUDGET, exact=False),
    ):
        Language()(tokens()).cumprod(-1).mean().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loss_is_inside", [True, False])
def test_evaluation_is_tiled_even_outside_the_scope(mode, loss_is_inside):
    model, x, budget, got = Language(), tokens(), fleet.memory_budget(BUDGET, exact=False), []

    def evaluate():
        with budget:
            logits = model(x)
            got.extend([cross_entropy(logits, x)] if loss_is_inside else [])
        got.extend([] if loss_is_inside else [cross_entropy(logits, x)])
        got.append(logits.argmax(-1))

    with mode():
        assert allocator_peak(evaluate) <= BUDGET
        torch.testing.assert_close(got, [cross_entropy(model(x), x), model(x).argmax(-1)])


def test_backward_outside_the_scope():
    model, x = Language(), tokens()
    simple(plain := copy.deepcopy(model), x)
    with fleet.memory_budget(BUDGET, exact=False):
        loss = cross_entropy(model(x), x)
    loss.backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


UPDATES = {
    "optimizer": lambda model: torch.optim.SGD(model.parameters(), 1).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 1, fused=True).step(),
    "data": lambda model: model.head.weight.data.mul_(2),
    "numpy": lambda model: model.head.weight.detach().numpy().fill(0),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_logits_that_are_read_after_the_update_raise(name, tied, is_inside):
    model, x = Language(tied=tied), tokens()
    expected = cross_entropy(model(x), x)
    with fleet.memory_budget(BUDGET, exact=False):
        logits = model(x)
        loss = cross_entropy(logits, x)
        loss.backward()
        if is_inside:
            UPDATES[name](model)
    if not is_inside:
        UPDATES[name](model)
    torch.testing.assert_close(loss, expected)
    with pytest.raises(RuntimeError, match=r"aten::addmm \(.*\.py:\d+\).*before that change"):
        logits.argmax(-1)


def test_operands_that_change_inside_the_scope_are_copied():
    def step(model, x):
        shift = torch.ones(4 * x.shape[1], 32)
        logits = model(x).view(-1, CLASSES) + shift[:, 5:6]
        shift.normal_()
        labels = x.clone()
        total = logits.logsumexp(-1).view_as(x) + labels
        labels.zero_()
        total.mean().backward()
        return total

    assert compare(step, rtol=1e-4, atol=1e-3)[1] <= BUDGET


def test_a_loss_that_gets_no_backward_outlasts_the_update():
    model, x = Language(), tokens()
    expected = cross_entropy(model(x), x)
    attached = fleet.attach(model, BUDGET, exact=False)
    held_out = cross_entropy(model(x), x).detach()
    simple(model, x)
    UPDATES["optimizer"](model)
    attached.detach()
    torch.testing.assert_close(held_out, expected)
