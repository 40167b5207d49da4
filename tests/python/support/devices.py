"""The device of this process's tests: CUDA, or with REFLEET_TEST_DEVICE=sim the simulated one.

Tests are marked `device` if they run on either, and else `cuda` or `sim`.
"""

import importlib
import os

import torch

DEVICE = os.environ.get("REFLEET_TEST_DEVICE", "cuda")
IS_SIMULATED = DEVICE == "sim"

# What torch.cuda is to CUDA.
accelerator = importlib.import_module("simulated_device") if IS_SIMULATED else torch.cuda


def device_bytes(action):
    """The most bytes live during `action`, and those it leaves, by torch's own statistics."""
    accelerator.reset_peak_memory_stats()
    base = accelerator.memory_stats()["requested_bytes.all.current"]
    action()
    after = accelerator.memory_stats()
    return after["requested_bytes.all.peak"] - base, after["requested_bytes.all.current"] - base


def device_peak(action):
    return device_bytes(action)[0]
