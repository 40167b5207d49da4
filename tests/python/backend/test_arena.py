"""Tensors in an arena stay intact, whoever keeps them and whichever thread runs."""

import concurrent.futures
import gc

import pytest
import torch

import refleet as fleet
from harness import Twins, assert_same, mlp, rows, squared

pytestmark = pytest.mark.usefixtures("two_threads")


def test_what_the_user_keeps_is_never_overwritten():
    def loss_fn(model, x):
        y = model(x)
        return y.square().mean(), y

    twins, kept = Twins(lambda: mlp(width=128), loss_fn), []
    for number in range(12):
        y = twins.check_step(rows(4096 + 64 * (number % 5 == 4), 128))[1]
        if number % 3 == 0:
            kept += [(tensor, tensor.clone()) for tensor in (y, twins.model[0].weight.grad)]
            twins.update()
        elif number % 3 == 1:
            twins.update()
    del twins
    gc.collect()
    assert_same(*zip(*kept, strict=True))


def test_two_threads_run_steps_at_once():
    def make():
        model, x = torch.nn.Linear(64, 512), rows(4096, 64)
        step = fleet.compile(lambda: squared(model, x), model)
        step(), step()
        return model, step, torch.autograd.grad(squared(model, x), model.weight)[0]

    def train(model, step, expected):
        for _ in range(12):
            model.zero_grad()
            step()
            assert_same(model.weight.grad, expected)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for job in [pool.submit(train, *parts) for parts in (make(), make())]:
            job.result()
