"""Each of refleet's waits for a stream. On the simulated device a missing one gives wrong numbers;
on a GPU it does so only by chance."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import refleet as fleet
from devices import DEVICE, accelerator
from harness import Twins, assert_same, mlp, rows, squared, state_of
from rank_pool import on_ranks
from refleet._support.front_end import hook_graph_class
from regions import assert_equals_plain
from training import batch, error_of, net, optimize

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("deterministic")]


class Pair(nn.Module):
    """Two branches side by side, with the waits and records that plain PyTorch needs."""

    def __init__(self, left, right, stream):
        super().__init__()
        self.left, self.right, self.stream = left, right, stream

    def forward(self, x):
        main = accelerator.current_stream()
        self.stream.wait_stream(main)
        with accelerator.stream(self.stream):
            right = self.right(x)
        x.record_stream(self.stream)
        left = self.left(x)
        main.wait_stream(self.stream)
        right.record_stream(main)
        return (left * right).tanh()


def test_an_offloaded_input_returns_when_backward_is_on_another_stream():
    def scenario(model, way):
        x, side = rows().to(DEVICE), accelerator.Stream()
        side.wait_stream(accelerator.current_stream())

        def block(x):
            with accelerator.stream(side):
                return squared(model, x)

        loss = way(block, x)
        with accelerator.stream(side):
            loss.backward()
        side.synchronize()

    def offloaded(block, x):
        return fleet.recompute(block, x, offload_indices=[0])

    assert_equals_plain(lambda: mlp().to(DEVICE), scenario, offloaded)


@pytest.mark.parametrize("first_done", ["main", "side"])
def test_a_replay_rewinds_a_buffer_that_a_side_stream_writes(first_done):
    def scenario(model, way):
        x, main, side = rows().to(DEVICE), accelerator.current_stream(), accelerator.Stream()
        count = torch.zeros((), device=DEVICE)
        side.wait_stream(main)

        def block(x):
            with accelerator.stream(side):
                return (model(x) * count.add_(1).clone()).sin()

        y = way(block, way(block, x))
        with accelerator.stream(side):
            y.sum().backward()
            seen = count.clone()
        (main if first_done == "main" else side).synchronize()
        accelerator.synchronize()
        return seen, count

    assert_equals_plain(lambda: nn.Linear(32, 32).to(DEVICE), scenario, fleet.recompute)


def test_a_capture_frees_a_saved_tensor_that_a_side_stream_reads():
    side = accelerator.Stream()

    def loss_fn(model, x):
        main, hidden = accelerator.current_stream(), model(x).tanh()
        side.wait_stream(main)
        with accelerator.stream(side), torch.no_grad():
            largest = hidden.max()
        loss = hidden.square().mean()
        del hidden
        main.wait_stream(side)
        return loss * 2 if largest > 0 else loss

    Twins(lambda: mlp().to(DEVICE), loss_fn).train(lambda: rows().to(DEVICE))


@pytest.mark.parametrize("backward", ["inside", "outside"])
def test_a_budget_evicts_and_rematerializes_across_streams(backward):
    def run(scope):
        torch.manual_seed(0)
        pairs = (Pair(mlp(depth=2), mlp(depth=2), accelerator.Stream()) for _ in range(4))
        model, x = nn.Sequential(*pairs).to(DEVICE), rows(1024).to(DEVICE)
        with contextlib.ExitStack() as inside, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward is running outside")
            inside.enter_context(scope)
            loss = squared(model, x)
            if backward == "outside":
                inside.close()
            loss.backward()
        accelerator.synchronize()
        return loss, state_of(model)

    budget = fleet.memory_budget("min")
    assert_same(run(budget), run(contextlib.nullcontext()))
    assert budget.report().peak_bytes < 0.8 * budget.report().plain_peak_bytes


class IdleGraph:
    def capture_begin(self):
        raise AssertionError("it is only replayed")

    def replay(self):
        """A budget cannot know that this writes nothing."""


hook_graph_class(IdleGraph)


def test_a_budget_saves_what_a_graph_on_a_side_stream_may_overwrite():
    def run(scope):
        torch.manual_seed(0)
        model, x, side = mlp(depth=6).to(DEVICE), rows(1024).to(DEVICE), accelerator.Stream()
        with scope:
            loss = squared(model, x)
            with accelerator.stream(side):
                IdleGraph().replay()
            side.synchronize()
            loss.backward()
        return loss, state_of(model)

    assert_same(run(fleet.memory_budget("min")), run(contextlib.nullcontext()))


@on_ranks(2)
def test_a_groups_results_have_arrived(world):
    def own():
        return torch.full((5,), world.rank + 1.0, device=DEVICE)

    assert world.all_gather(own()).tolist() == [[1] * 5, [2] * 5]
    summed, sent = own(), own()
    world.all_reduce(summed)
    assert summed.tolist() == [3] * 5
    world.broadcast(sent, root=1)
    assert sent.tolist() == [2] * 5


@on_ranks(2)
def test_a_bucket_leaves_after_its_gradients_from_other_streams(world):
    def train(stream):
        model = Pair(net(0), net(1), stream).to(DEVICE)
        optimizer = optimize(model, world)
        for number in range(3):
            optimizer.minimize(error_of(model, batch(number, world.rank).to(DEVICE)))
        return list(model.parameters())

    assert_same(train(accelerator.Stream()), train(accelerator.current_stream()))


def waits_in(action):
    before = accelerator.counts()
    action()
    return (accelerator.counts() - before).waits


@pytest.mark.sim
@pytest.mark.parametrize("way", ["recompute", "offload", "budget", "compile", "lamb"])
def test_a_steady_step_does_not_make_the_host_wait(way):
    model, x = mlp(depth=8).to(DEVICE), rows(1024).to(DEVICE)
    budget = fleet.memory_budget("50%")
    optimizer = optimize(model, inner=torch.optim.Adam(model.parameters()), lamb=True)

    def in_budget():
        with budget:
            squared(model, x).backward()

    def in_region(**options):
        return lambda: fleet.recompute(model, x, **options).sum().backward()

    compiled = fleet.compile(lambda x: squared(model, x), model, "50%", fallback=False)
    step = {
        "recompute": in_region(),
        "offload": in_region(offload_indices=[0]),
        "budget": in_budget,
        "compile": lambda: compiled(x),
        "lamb": lambda: optimizer.minimize(squared(model, x)),
    }[way]
    assert [waits_in(step) for _ in range(4)][-1] == 0
