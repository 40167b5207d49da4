"""Messages name the user's line, whatever library it calls and whatever its file is called."""

import collections
import copy
import inspect
import os

import pytest
import torch
from torch import nn

import refleet as fleet
from harness import Twins, assert_same, mlp, rows, squared

LATIN_1 = os.fsdecode(b"caf\xe9")


def function_in(path, source):
    return eval(compile(source, path, "eval"), {"copy": copy, "squared": squared})


def test_a_refusal_inside_libraries_names_the_line_that_called_them():
    log = function_in("/env/site-packages/logger.py", "lambda x: copy.deepcopy(x.detach())")
    fit = function_in("/env/site-packages/trainer.py", "lambda step, x: step(x)")
    model, line = mlp(), inspect.currentframe().f_lineno
    step = fleet.compile(lambda x: squared(model, x) + log(x).sum(), model)
    place = rf"\(at test_source_lines.py:{line + 1} via logger.py:1\)"
    with pytest.warns(RuntimeWarning, match=place) as caught:
        fit(step, rows())
    (warning,) = (each for each in caught if each.category is RuntimeWarning)
    assert (warning.filename, warning.lineno) == (__file__, line + 4)


def test_an_installed_loss_function_is_named_itself():
    loss = function_in("/env/site-packages/task.py", "lambda m, x: squared(m, copy.deepcopy(x))")
    model = mlp()
    with pytest.raises(fleet.CaptureError, match=r"\(at task.py:1\)"):
        fleet.compile(loss, model, fallback=False)(model, rows())


def test_names_that_are_not_utf_8(tmp_path):
    def make_model():
        return nn.ModuleDict({LATIN_1: mlp(depth=6)})

    loss = function_in(f"/{LATIN_1}.py", "lambda m, x: next(m.children())(x).square().mean()")
    twins = Twins(make_model, loss, "60%").train(rows, steps=3)
    assert r"caf\udce9.py:1" in twins.step.program
    assert r"caf\udce9" in str(twins.step.report())
    twins.step.report().save_html(tmp_path / f"{LATIN_1}.html")

    x, budget = rows(), fleet.memory_budget("70%")
    torch.manual_seed(0)
    with budget:
        loss(twins.model, x).backward()
    torch.manual_seed(0)
    loss(twins.plain, x).backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in twins.models))
    assert r"caf\udce9" in str(budget.report())


def test_errors_in_a_file_whose_name_is_not_utf_8(region):
    model = mlp()
    failing = function_in(f"/{LATIN_1}.py", "lambda x: {}[x.shape]")
    with pytest.raises(KeyError):
        fleet.compile(failing, model)(rows())

    def fails_in_replay(x):
        return failing(x) if fleet.is_recomputing() else model(x)

    with pytest.raises(KeyError):
        region(fails_in_replay, rows()).sum().backward()

    refused = function_in(f"/{LATIN_1}.py", "lambda m, x: squared(m, x) * x.tolist()[0][0]")
    with pytest.warns(RuntimeWarning, match=r"run eagerly.*caf\\udce9.py:1"):
        fleet.compile(refused, model)(model, rows())


def test_a_refusal_that_names_an_attribute_that_is_not_utf_8():
    def loss(x):
        model.register_parameter(LATIN_1, nn.Parameter(torch.ones(1)))
        return squared(model, x)

    model = mlp()
    with pytest.warns(RuntimeWarning, match=r"caf\\udce9` a new parameter"):
        fleet.compile(loss, model, verify_every=100)(rows())


def test_checkpoints_beside_a_module_whose_name_is_not_utf_8():
    strategy = fleet.DistributedStrategy()
    strategy.recompute, strategy.recompute_configs = True, {"checkpoints": ["last"]}
    twins = Twins(
        lambda: nn.Sequential(collections.OrderedDict({LATIN_1: mlp(), "last": mlp()})),
        squared,
        strategy=strategy,
    )
    assert twins.train(rows, steps=1).step.report().recomputed_ops > 0


def test_errors_while_saving_and_loading_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    model, folder = mlp(), tmp_path / LATIN_1
    failing = function_in(f"/{LATIN_1}.py", "lambda *_: 1 / 0")
    with pytest.raises(ValueError, match=r"there is no file .*caf\\xe9"):
        fleet.load(folder, model)
    fleet.save(folder, model)
    with model.register_load_state_dict_pre_hook(failing), pytest.raises(ZeroDivisionError):
        fleet.load(folder, model)
    with model.register_state_dict_pre_hook(failing), pytest.raises(ZeroDivisionError):
        fleet.save(folder, model)
