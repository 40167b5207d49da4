"""A run with every kind of state, which a test can stop anywhere."""

import random

import numpy as np
import torch
from torch import nn

import refleet as fleet
from harness import seed_all, state_of
from training import optimize

WIDTH = 128
STEPS = 9

STRATEGIES = {
    "plain": {},
    "merge, amp, lamb": {
        "gradient_merge": {"k_steps": 3},
        "amp": {"init_loss_scaling": 2.0**19, "incr_every_n_steps": 2, "decr_ratio": 0.1},
        "lamb": {},
    },
    "pure float16": {"amp": {"init_loss_scaling": 64, "use_pure_fp16": True}},
    "pure bfloat16, lars": {"amp": {"use_pure_bf16": True}, "lars": {"lars_coeff": 0.1}},
    "dgc": {"dgc": {"rampup_begin_step": 2, "rampup_step": 4, "sparsity": [0.5, 0.9, 0.99]}},
    "localsgd": {"localsgd": {"k_steps": 3}, "fp16_allreduce": True},
    "adaptive_localsgd": {
        "adaptive_localsgd": {"init_k_steps": 2},
        "gradient_merge": {"k_steps": 2},
    },
    "budget": {"recompute": {"memory_budget": "90%"}, "gradient_merge": {"k_steps": 2}},
}
# The strategies that have something to do on a single rank.
ALONE = [name for name in STRATEGIES if "dgc" not in name and "local" not in name]


class Run:
    def __init__(self, name, world=None, seed=0, device="cpu"):
        rank = world.rank if world else 0
        seed_all(10 * seed + rank)
        fleet.get_rng_state_tracker().reset()
        fleet.get_rng_state_tracker().add("own", 10 * seed + rank + 1)
        layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.GELU()]
        self.model = nn.Sequential(*layers, nn.Linear(WIDTH, 4)).to(device)
        uses_sgd = "lars" in name or "dgc" in name
        inner = None if uses_sgd else torch.optim.Adam(self.model.parameters())
        self.optimizer = optimize(self.model, world, inner, 1.0, **STRATEGIES[name])
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 2, 5], 0.7)
        self.step = self.eager_step
        if name == "budget":
            self.step = fleet.compile(self.loss, self.model, optimizer=self.optimizer).weighted
        self.device, self.done = device, 0
        # Only a budget needs large activations, to have something to recompute.
        self.rows = 256 if name == "budget" else 16

    def loss(self, x):
        return (self.model(x).float() - x[:, :4]).square().mean()

    def eager_step(self, weight, x):
        with self.optimizer.autocast():
            loss = self.loss(x)
        self.optimizer.minimize(loss, weight)

    def train(self, until=STEPS):
        for self.done in range(self.done + 1, until + 1):  # noqa: B020
            with fleet.get_rng_state_tracker().rng_state("own"):
                x = torch.randn(self.rows, WIDTH, device=self.device) * (1 + np.random.rand())
            self.step(random.randint(1, 9), x)
            if self.optimizer.stats().updated:
                self.scheduler.step()
        return self

    def save(self, folder):
        extra = {"done": self.done, "scheduler": self.scheduler.state_dict()}
        fleet.save(folder, self.model, self.optimizer, extra)

    def load(self, folder):
        extra = fleet.load(folder, self.model, self.optimizer)
        self.scheduler.load_state_dict(extra["scheduler"])
        self.done = extra["done"]
        return self

    def outcome(self):
        return state_of(self.model), repr(self.optimizer.stats()), random.random(), np.random.rand()
