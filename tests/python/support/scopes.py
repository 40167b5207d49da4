"""Runs a step under memory_budget() beside plain PyTorch, and compares all that it changes."""

import torch

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, seed_all, state_of


def train_step(loss_fn):
    def step(model, batch):
        loss = loss_fn(model, batch)
        loss.backward()
        return loss.detach()

    return step


class ScopeTwins:
    """`step` takes a model and a batch. With a float, the budget is that share of the highest
    plain peak over `batches`. `peak_of` measures an action."""

    def __init__(self, make_model, step, batches, budget=0.5, peak_of=allocator_peak):
        self.peak_of = peak_of
        self.step, self.batches, self.results, self.plain_peaks = step, batches, [], []
        seed_all(0)
        plain = make_model()
        for number, batch in enumerate(batches):
            self.plain_peaks.append(self._measure(number, lambda batch=batch: step(plain, batch)))
            self.results[-1] = (self.results[-1], state_of(plain))
            self._update(plain)
        self.expected, self.make_model = list(self.results), make_model
        is_share = isinstance(budget, float)
        self.limit = int(budget * max(self.plain_peaks)) if is_share else budget

    def _measure(self, number, action):
        seed_all(number)
        return self.peak_of(lambda: self.results.append(action()))

    def _update(self, model):
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        model.zero_grad()

    def train(self, limit=None, unseen_bytes=0):
        """Returns each step's report. The profiler misses what other threads free."""
        seed_all(0)
        model, reports = self.make_model(), []
        self.budget = fleet.memory_budget(limit or self.limit)

        def limited(batch):
            with self.budget:
                return self.step(model, batch)

        for number, batch in enumerate(self.batches):
            peak = self._measure(number, lambda batch=batch: limited(batch))
            assert_same((self.results[-1], state_of(model)), self.expected[number], f"{number}")
            reports.append(self.budget.report())
            assert peak - unseen_bytes <= (reports[-1].budget_bytes or peak), (
                number,
                peak,
                reports[-1],
            )
            self._update(model)
        return reports
