"""Seeded random tensor programs equal plain autograd at every budget."""

import pytest
import torch

import refleet as fleet
from harness import Twins
from random_programs import SIDE, RandomProgram, run


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    def train(budget):
        twins = Twins(lambda: RandomProgram(seed), run, budget)
        return twins.train(lambda: torch.randn(SIDE, SIDE), steps=3).step.report()

    with pytest.raises(fleet.BudgetError) as caught:
        train(1)
    smallest, largest = caught.value.smallest_bytes, train(None).peak_bytes
    for budget in (smallest, (smallest + largest) // 2):
        assert train(budget).measured_peak_bytes <= budget
    assert train("min").measured_peak_bytes <= largest
