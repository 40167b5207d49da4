"""Parameters with unusual names, and ones that an optimizer reshapes."""

import os

import pytest
import torch
from torch import nn

import refleet as fleet
from harness import assert_same, mlp, rows, squared, state_of


def test_a_name_that_is_not_utf_8_trains_and_resumes(tmp_path):
    def make():
        model = nn.Sequential()
        model.add_module(os.fsdecode(b"caf\xe9"), mlp(dropout=0))
        return model, fleet.distributed_optimizer(
            torch.optim.AdamW(model.parameters()), model=model
        )

    first, second, x = make(), make(), rows()
    first[1].minimize(squared(first[0], x))
    fleet.save(tmp_path, *first)
    fleet.load(tmp_path, *second)
    for model, optimizer in (first, second):
        optimizer.minimize(squared(model, x))
    assert_same(state_of(second[0]), state_of(first[0]))


def test_an_optimizer_that_reshapes_a_weight_with_a_master_raises():
    class Growing(torch.optim.SGD):
        def step(self):
            model.weight.data = torch.zeros(5, 40)

    model, strategy = nn.Linear(32, 2), fleet.DistributedStrategy()
    strategy.amp, strategy.amp_configs = True, {"use_pure_bf16": True}
    optimizer = fleet.distributed_optimizer(Growing(model.parameters()), strategy, model)
    before = state_of(model)["weights"]
    with optimizer.autocast():
        loss = model(rows()).sum()
    with pytest.raises(RuntimeError, match="'weight' another shape"):
        optimizer.minimize(loss)
    assert_same(state_of(model)["weights"], before)
