"""Steps that capture keep the budget too, by an outside meter, or else they say what they took."""

import copy
import queue
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, random_state, rows, set_random_state, squared, state_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROWS, CLASSES = 512, 2000
LOGIT_BYTES = ROWS * CLASSES * 4


class Model(nn.Module):
    def __init__(self, width=16, tied=False):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(CLASSES, width), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, CLASSES, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(F.dropout(self.norm(self.embedding(ids)), 0.1) / 8)


def entropy(model, ids):
    return F.cross_entropy(model(ids), ids.flip(0))


def train(model, loss_fn, budget, exact, rows=ROWS):
    """Compares three steps with the plain ones, and returns the highest of their peaks."""
    plain, peaks = copy.deepcopy(model), []
    step = fleet.compile(
        lambda ids: loss_fn(model, ids), model, budget, exact=exact, fallback=False
    )
    for ids in torch.randint(CLASSES, (3, rows)):
        start = random_state()
        loss_fn(plain, ids).backward()
        expected = state_of(plain)
        set_random_state(start)
        peaks.append(allocator_peak(lambda ids=ids: step(ids)))
        (assert_same if exact else torch.testing.assert_close)(state_of(model), expected)
        model.zero_grad(), plain.zero_grad()
    return max(peaks), step.report()


def checks_for_nan(model, ids):
    loss = entropy(model, ids)
    if torch.isnan(loss) or torch.isinf(loss):
        raise ValueError("diverged")
    return loss


def branches_on_the_loss(model, ids):
    loss = entropy(model, ids)
    # The loss is near log(CLASSES), and would be 0 on made-up values.
    return loss * (2 if loss > 5 else 3)


def selects_rows(model, ids):
    losses = F.cross_entropy(model(ids), ids, reduction="none")
    return losses[losses > 0].mean()


def checks_in_backward(model, ids):
    def check(gradient):
        assert gradient.abs().sum() > 0

    hidden = model.embedding(ids)
    hidden.register_hook(check)
    return F.cross_entropy(model.head(hidden), ids)


@pytest.mark.parametrize(
    ("loss_fn", "budget"),
    [
        (checks_for_nan, LOGIT_BYTES // 2),
        (branches_on_the_loss, "20%"),
        (selects_rows, LOGIT_BYTES // 2),
        (checks_in_backward, LOGIT_BYTES // 2),
    ],
)
def test_a_step_that_looks_at_values_behind_its_logits(loss_fn, budget):
    peak, report = train(Model(), loss_fn, budget, exact=False)
    assert peak <= report.budget_bytes


def test_the_step_sees_the_true_value_with_its_dropout_and_its_buffers():
    model, ids = Model(), torch.randint(CLASSES, (ROWS,))

    def loss_fn(model):
        model.norm.running_mean.add_(1)
        loss = entropy(model, ids) + model.norm.running_mean.sum()
        raise ValueError(loss.item())

    def seen_by(action):
        torch.manual_seed(0)
        with pytest.raises(ValueError) as caught:
            action()
        return caught.value.args[0]

    expected = seen_by(lambda: loss_fn(copy.deepcopy(model)))
    step, seen = fleet.compile(lambda: loss_fn(model), model, LOGIT_BYTES // 2, exact=False), []
    assert allocator_peak(lambda: seen.append(seen_by(step))) <= LOGIT_BYTES // 2
    assert seen == [pytest.approx(expected, rel=1e-6)]
    assert not model.norm.running_mean.any()


def test_a_check_in_every_layer_leaves_the_logits_inferred():
    def loss_fn(model, ids):
        hidden = model.embedding(ids)
        for _ in range(6):
            hidden = hidden.tanh()
            assert hidden.abs().max() > 0
        return F.cross_entropy(model.head(hidden), ids)

    peak, report = train(Model(width=64), loss_fn, LOGIT_BYTES * 3, exact=False, rows=4096)
    assert peak <= report.budget_bytes


def test_tied_embeddings_whose_gradient_fits_only_twice():
    model = Model(width=512, tied=True)
    budget = int(2.6 * model.head.weight.nbytes)
    assert train(model, entropy, budget, exact=False, rows=128)[0] <= budget


@pytest.mark.parametrize("budget", [int(2.2 * LOGIT_BYTES), "75%"])
@pytest.mark.parametrize("loss_fn", [entropy, checks_for_nan])
def test_an_exact_step_whose_logits_fit_only_twice(loss_fn, budget):
    peak, report = train(Model(), loss_fn, budget, exact=True)
    assert peak <= report.budget_bytes < 2.5 * LOGIT_BYTES


@pytest.mark.parametrize("prepare", [torch.clone, lambda x: x.double().float()])
def test_an_exact_step_on_channels_last_images_with_one_channel(prepare):
    twins = Twins(lambda: nn.Conv2d(1, 8, 3), lambda model, x: squared(model, prepare(x)), "min")
    twins.train(lambda: torch.randn(16, 128, 128, 1).permute(0, 3, 1, 2), steps=2)


def test_a_share_counts_the_temporaries_of_large_ops():
    # The softmax first makes its operand contiguous.
    twins = Twins(lambda: nn.Linear(32, 128), lambda m, x: m(x).t().log_softmax(1).sum(), "100%")
    x = rows(2048)
    plain = allocator_peak(lambda: twins.loss_fn(twins.plain, x).backward())
    twins.step.prepare(x)
    assert twins.step.report().plain_peak_bytes == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("looks", [0, 5])
def test_tensors_that_the_step_logs_hold_true_values(exact, looks):
    model, x = nn.Linear(32, 128), rows(16_384 if exact else 8_200)
    # refleet can see into a list, and not into a queue.
    log, hidden_log = [], queue.SimpleQueue()

    def loss_fn():
        y = model(x).tanh()
        log.append(y.mean().detach())
        hidden_log.put(y.detach())
        loss = y.square().mean()
        # So many looks make the capture start again.
        assert all(loss > 0 for _ in range(looks))
        return loss

    fleet.compile(loss_fn, model, "min", exact=exact, fallback=False)()
    expected = model(x).tanh().detach()
    torch.testing.assert_close(log, [expected.mean()])
    if not looks:
        torch.testing.assert_close((hidden_log.get(), hidden_log.empty()), (expected, True))


def test_a_draw_that_follows_one_whose_length_depends_on_values():
    def loss_fn(model, x):
        rates = model(x).abs()
        loss = (rates * torch.poisson(rates.detach())).mean()
        return loss * torch.rand(()).item()

    Twins(lambda: nn.Linear(32, 128), loss_fn, "min").train(lambda: rows(2048), steps=1)


def with_jitter_if_singular(model, x):
    hidden = model(x).tanh()
    gram = hidden.T @ hidden
    try:
        return torch.linalg.cholesky(gram).sum()
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(gram + torch.eye(128)).sum()


def test_an_error_that_only_dummy_values_cause_does_not_steer_the_step():
    twins = Twins(lambda: nn.Linear(128, 128), with_jitter_if_singular, "min")
    twins.train(lambda: rows(2048, 128), steps=2)


def test_a_step_that_catches_an_ops_error_is_refused():
    twins = Twins(lambda: nn.Linear(128, 128, bias=False), with_jitter_if_singular)
    twins.assert_refused(lambda: torch.zeros(8, 128), "catches an error from aten::_linalg_check")


@pytest.mark.parametrize("table_size", [1 << 10, 1 << 16])
def test_the_constants_that_a_first_step_makes(table_size):
    """They stay within the budget if they are small, and else the step says what it took."""
    model, x, table = mlp(64, 8), rows(2048, 64), [0.5] * table_size

    def loss_fn():
        return torch.tensor(table).sum() * squared(model, x)

    with pytest.raises(fleet.BudgetError) as caught:
        fleet.compile(loss_fn, model, 1)()
    budget = caught.value.smallest_bytes
    step = fleet.compile(loss_fn, model, budget)
    if table_size == 1 << 10:
        assert allocator_peak(step) <= budget
        return
    with pytest.warns(RuntimeWarning, match="capturing the step took") as warned:
        peak = allocator_peak(step)
    assert peak == int(re.search(r"\((\d+) bytes", str(warned[-1].message))[1]) > budget


def test_a_refusal_comes_within_the_budget():
    model, ids = Model(), torch.randint(CLASSES, (ROWS,))
    budget = LOGIT_BYTES // 2
    step = fleet.compile(
        lambda: entropy(model, ids).tolist(), model, budget, exact=False, fallback=False
    )

    def refuse():
        with pytest.raises(fleet.CaptureError, match="tolist"):
            step()

    assert allocator_peak(refuse) <= budget


@pytest.mark.parametrize("call", ["__call__", "prepare"])
def test_a_capture_that_cannot_keep_the_budget_says_what_it_took(call):
    model, ids, budget = Model(), torch.randint(CLASSES, (ROWS,)), 3 * LOGIT_BYTES // 2

    def loss_fn():
        # The code holds these, and a program has no use for them.
        _held = [torch.linspace(0, end, ROWS * CLASSES) for end in range(2)]
        return entropy(model, ids)

    step = fleet.compile(loss_fn, model, budget, exact=False)
    with pytest.warns(RuntimeWarning, match="capturing the step took .* over its budget") as caught:
        peak = allocator_peak(getattr(step, call))
    said = int(re.search(r"\((\d+) bytes", str(caught[0].message))[1])
    assert said == step.report().capture_peak_bytes == pytest.approx(peak, rel=0.01)
    assert re.search("Capture peak .* over the budget", str(step.report()))


def test_a_refused_capture_that_passed_the_budget_says_so_too():
    model, ids = Model(), torch.randint(CLASSES, (ROWS,))

    def loss_fn():
        return entropy(model, ids) * torch.linspace(1, 2, ROWS * CLASSES)[0].tolist()

    step = fleet.compile(loss_fn, model, LOGIT_BYTES // 2, exact=False, fallback=False)
    with pytest.raises(fleet.CaptureError, match=r"Trying took \d.\d MiB, over the budget"):
        step()
