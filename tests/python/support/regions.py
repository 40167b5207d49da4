"""Runs code with and without recomputation, and compares all that it changes."""

import torch

from harness import assert_same, state_of


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_equals_plain(make_model, scenario, region):
    """`scenario(model, region)` runs forward and backward, and may return more to compare."""
    outcomes = []
    for way in (directly, region):
        torch.manual_seed(0)
        model = make_model()
        outcomes.append((scenario(model, way), state_of(model)))
    assert_same(outcomes[1], outcomes[0])
    return outcomes[1][0]
