"""Ordinary GPU code under compile, memory_budget and recompute: right, or refused with the reason.

Kernels that are not ops have their tests here too. Those that need no device run on the CPU.
"""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from allocations import allocator_bytes
from devices import DEVICE, IS_SIMULATED, accelerator
from harness import Twins, assert_same, mlp, rows, seed_all, squared, state_of
from refleet._support.front_end import hook_graph_class
from regions import directly

pytestmark = pytest.mark.usefixtures("deterministic")
on_device, on_cuda = pytest.mark.device, pytest.mark.cuda
WAYS = ["compile", "budget", "recompute", "reentrant"]


def blocks(device=DEVICE, count=4):
    return nn.ModuleList(mlp(depth=2) for _ in range(count)).to(device)


def batch():
    return rows(1024).to(DEVICE)


def keep_busy():
    """Delays the stream, so that a missing wait shows. The simulated device's work always waits."""
    if not IS_SIMULATED:
        torch.cuda._sleep(20_000_000)


def train(way, make_model, layer, make_batch, steps=3):
    """`layer(block, x)` runs each of the model's blocks. Returns all that the steps gave."""
    seed_all(0)
    model, outcomes = make_model(), []

    def loss_fn(x):
        for block in model:
            if way in ("recompute", "reentrant"):
                x = fleet.recompute(layer, block, x, use_reentrant=way == "reentrant")
            else:
                x = layer(block, x)
        return x.square().mean()

    compiled = fleet.compile(loss_fn, model, "min", fallback=way == "fallback")
    scope = fleet.memory_budget("min") if way == "budget" else contextlib.nullcontext()
    for _ in range(steps):
        x = make_batch()
        if x.device.type == "cuda":
            keep_busy()
        if way in ("compile", "fallback"):
            loss = compiled(x)
        else:
            with scope:
                loss = loss_fn(x)
                loss.backward()
        outcomes.append((loss.detach(), state_of(model)))
        model.zero_grad()
    if way in ("compile", "fallback", "budget"):
        assert (scope if way == "budget" else compiled).report().recomputed_ops > 0
    return outcomes


def assert_trains_as_plain(way, make_model, layer, make_batch=batch, reason=None):
    """With a `reason`, compile must refuse for it and fall back."""
    expected = train("plain", make_model, layer, make_batch)
    if way == "compile" and reason:
        with pytest.warns(RuntimeWarning, match=reason):
            found = train("fallback", make_model, layer, make_batch)
    else:
        found = train(way, make_model, layer, make_batch)
    assert_same(found, expected)


# Copies between the host and the device


@on_device
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("target", ["new", "fresh pinned", "lasting pinned"])
def test_a_copy_to_the_host_and_a_wait(way, target):
    lasting = torch.zeros(32).pin_memory()

    def layer(block, x):
        y = block(x)
        mean = y.detach().mean(0)
        if target == "new":
            host = mean.to("cpu", non_blocking=True)
        else:
            host = lasting if target == "lasting pinned" else torch.empty(32, pin_memory=True)
            host.copy_(mean, non_blocking=True)
        accelerator.synchronize()
        return (y * (host + 1).to(DEVICE)).tanh()

    assert_trains_as_plain(way, blocks, layer)


@on_device
def test_a_returned_copy_on_the_host_has_arrived(budget):
    def loss_fn(model, x):
        y = model(x)
        host = y.detach().to("cpu", non_blocking=True)
        accelerator.synchronize()
        return y.square().mean(), host

    model = mlp(dropout=0).to(DEVICE)
    step = fleet.compile(lambda x: loss_fn(model, x), model, budget, fallback=False)
    for _ in range(4):
        x = batch()
        keep_busy()
        found = step(x)[1].clone()
        assert_same(found, loss_fn(model, x)[1])


@on_device
def test_a_guard_on_a_copy_to_the_host(budget):
    def loss_fn(model, x):
        flag = (x[0, 0] > 0).to("cpu", non_blocking=True)
        accelerator.synchronize()
        return squared(model, x * 2 if flag else x)

    twins = Twins(lambda: mlp().to(DEVICE), loss_fn, budget)
    for sign in (1, -1, 1, 1, -1, -1):
        twins.check_step(batch().abs() * sign)


@on_device
def test_a_constant_that_goes_through_the_host():
    def loss_fn(model, x):
        host = torch.arange(32, device=DEVICE).to("cpu", non_blocking=True)
        accelerator.synchronize()
        return squared(model, x * (host + 1).to(DEVICE))

    Twins(lambda: mlp().to(DEVICE), loss_fn).train(batch)


@on_device
@pytest.mark.parametrize("way", WAYS)
def test_slices_of_a_pinned_batch(way):
    def layer(block, x):
        return block(x.to(DEVICE, non_blocking=True))

    assert_trains_as_plain(way, blocks, layer, lambda: rows(2048).pin_memory()[1024:])


@on_device
@pytest.mark.parametrize("way", ["compile", "budget"])
def test_a_pinned_batch_may_be_refilled_once_the_step_has_waited(way):
    def run(way):
        seed_all(0)
        model, pinned, losses = mlp(depth=8).to(DEVICE), rows(2048).pin_memory(), []

        def loss_fn(x):
            x = x.to(DEVICE, non_blocking=True)
            accelerator.current_stream().synchronize()
            return squared(model, x)

        step = fleet.compile(loss_fn, model, "min", fallback=False)
        scope = fleet.memory_budget("min") if way == "budget" else contextlib.nullcontext()
        for _ in range(4):
            pinned.copy_(rows(2048))
            keep_busy()
            if way == "compile":
                losses.append(step(pinned[1024:]))
            else:
                with scope:
                    losses.append(loss_fn(pinned[1024:]))
                    losses[-1].backward()
            pinned.zero_()
        return losses, state_of(model)

    assert_same(run(way), run("plain"))


@on_device
@pytest.mark.parametrize("way", WAYS)
def test_a_pinned_staging_buffer_that_blocks_share(way):
    staging = torch.zeros(32).pin_memory()

    def layer(block, x):
        accelerator.synchronize()
        staging.copy_(torch.rand(32))
        keep_busy()
        return block(x) * staging.to(DEVICE, non_blocking=True)

    assert_trains_as_plain(way, blocks, layer)


@pytest.mark.sim
def test_copies_from_pinned_memory_leave_the_host_ahead():
    model, x = mlp(depth=8).to(DEVICE), rows(1024).pin_memory()
    step = fleet.compile(lambda x: squared(model, x.to(DEVICE, non_blocking=True)), model)
    for _ in range(3):
        step(x)
    assert not accelerator.current_stream().query()


# Side streams


@on_device
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ends_on", ["main", "side"])
def test_a_branch_on_a_side_stream(way, ends_on):
    side = accelerator.Stream()

    def layer(block, x):
        main = accelerator.current_stream()
        hidden = block[:4](x).sin()
        side.wait_stream(main)
        with accelerator.stream(side):
            keep_busy()
            y = block[4:](hidden * 2).tanh()
        hidden.record_stream(side)
        main.wait_stream(side)
        y.record_stream(main)
        return y * hidden if ends_on == "main" else y

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        assert_trains_as_plain(way, blocks, layer, reason="gradient on a side stream")


@on_device
@pytest.mark.parametrize("way", WAYS)
def test_a_side_stream_with_no_gradient(way):
    side = accelerator.Stream()

    def layer(block, x):
        main, given = accelerator.current_stream(), x.detach()
        side.wait_stream(main)
        with accelerator.stream(side):
            keep_busy()
            gate = F.dropout(given.cos(), 0.1).sigmoid()
        given.record_stream(side)
        y = block(x)
        main.wait_stream(side)
        gate.record_stream(main)
        return (y * gate).tanh()

    assert_trains_as_plain(way, blocks, layer)


@on_device
def test_record_stream_holds_a_block_under_a_budget():
    side, x = accelerator.Stream(), batch()
    with fleet.memory_budget("1GiB"):
        doubled = x * 2
        side.wait_stream(accelerator.current_stream())
        with accelerator.stream(side):
            keep_busy()
            copy = doubled.clone()
        doubled.record_stream(side)
        del doubled
        others = [torch.full_like(x, 7) for _ in range(4)]
    accelerator.current_stream().synchronize()
    accelerator.synchronize()
    assert_same(copy, x * 2)
    assert all(other.eq(7).all() for other in others)


def prefetching(stream):
    def make_batch():
        host = rows(1024).pin_memory()
        stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(stream):
            keep_busy()
            return host.to(DEVICE, non_blocking=True)

    return make_batch


@on_device
@pytest.mark.parametrize("way", ["compile", "budget"])
def test_a_prefetched_batch_that_the_step_takes_over(way):
    side = accelerator.Stream()

    def layer(block, x):
        if not x.requires_grad:
            x.record_stream(accelerator.current_stream())
            accelerator.current_stream().wait_stream(side)
        return block(x)

    assert_trains_as_plain(way, blocks, layer, prefetching(side), "from another stream")


@on_cuda
@pytest.mark.parametrize("wait", ["wait_stream", "synchronize"])
def test_a_wait_for_work_from_before_the_step(wait):
    side = torch.cuda.Stream()

    def layer(block, x):
        if wait == "synchronize":
            side.synchronize()
        else:
            torch.cuda.current_stream().wait_stream(side)
        return block(x)

    assert_trains_as_plain("compile", blocks, layer, prefetching(side), "begun outside it")


# Triton


@pytest.fixture(scope="module")
def triton_square():
    pytest.importorskip("triton")
    from triton_square import square

    return square


@on_cuda
@pytest.mark.parametrize("way", WAYS)
def test_a_triton_kernel(way, triton_square):
    def layer(block, x):
        return triton_square(block(x).tanh()).sin()

    assert_trains_as_plain(way, blocks, layer, reason="Triton")


# torch.compile


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "inductor"), pytest.param("cuda", "inductor", marks=on_cuda)],
)
def test_blocks_under_torch_compile(way, device, backend):
    """Batch norm's statistics must move once, although Inductor writes them with no op."""

    def make_model():
        model = blocks(device, count=3)
        model[1].compile(backend=backend, fullgraph=True)
        return model

    torch.compiler.reset()
    assert_trains_as_plain(
        way, make_model, directly, lambda: rows(1024).to(device), "under torch.compile"
    )


@pytest.mark.parametrize("named", [False, True], ids=["recompute", "checkpoints"])
def test_a_compiled_block_that_writes_a_buffer_with_no_op(named):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(32, 32)
            self.register_buffer("calls", torch.zeros(1))

        @torch.compiler.disable
        def forward(self, x):
            memory.__iadd__(1)
            return super().forward(x * float(memory[0])).sin()

    model = nn.ModuleDict({"block": torch.compile(Counting(), backend="eager")})
    memory, x = model.block.calls.numpy(), rows().requires_grad_()
    if named:
        strategy = fleet.DistributedStrategy()
        strategy.recompute, strategy.recompute_configs = True, {"checkpoints": ["block"]}
        fleet.distributed_optimizer(torch.optim.SGD(model.parameters()), strategy, model=model)
    (model.block(x) if named else fleet.recompute(model.block, x)).sum().backward()
    assert memory[0] == 1
    expected = F.linear(x, model.block.weight, model.block.bias).sin().sum()
    assert_same(x.grad, torch.autograd.grad(expected, x)[0])


def test_a_region_keeps_none_of_a_compiled_blocks_results(region):
    model, x, losses = mlp(depth=2), rows(1024).requires_grad_(), []
    model.compile(fullgraph=True)
    region(model, x).sum().backward()
    kept = allocator_bytes(lambda: losses.append(region(model, x).sum()))[1]
    assert kept < x.nbytes / 4


def test_a_refusal_leaves_torch_compile_working():
    graphs = []
    model = mlp()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    with pytest.raises(fleet.CaptureError, match=r"under torch\.compile"):
        fleet.compile(lambda x: squared(model, x), model, fallback=False)(rows())
    assert not graphs
    model(rows())
    assert len(graphs) == 1


# CUDA graphs


class HostGraph:
    """Writes its output through a pointer that it took beforehand, as a CUDA graph does."""

    def __init__(self, given, made):
        self._given, self._made = given.numpy(), made.numpy()

    def capture_begin(self):
        raise AssertionError("it should have been refused")

    def replay(self):
        self._made[:] = self._given * self._given


hook_graph_class(HostGraph)


def graph_of_square(device):
    given = torch.zeros(1024, 32, device=device)
    if device == "cpu":
        made = torch.zeros_like(given)
        return HostGraph(given, made), given, made
    graph = torch.cuda.CUDAGraph()
    torch.mul(given, given)
    with torch.cuda.graph(graph):
        made = given * given
    return graph, given, made


with_graphs = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])


@with_graphs
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_that_every_block_replays(way, device):
    graph, given, made = graph_of_square(device)
    replay = graph.replay

    def layer(block, x):
        y = block(x)
        given.copy_(y.detach().tanh())
        replay()
        return y * (made + 1).sin()

    assert_trains_as_plain(
        way, lambda: blocks(device), layer, lambda: rows(1024).to(device), "CUDA graph"
    )


@with_graphs
def test_recording_a_graph_inside_a_budget_is_refused(device):
    graph = graph_of_square(device)[0] if device == "cpu" else torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="Record it before"), fleet.memory_budget("1GiB"):
        graph.capture_begin()


@on_cuda
@pytest.mark.parametrize("way", ["compile", "budget", "recompute"])
def test_a_graphed_callable(way):
    def make_model():
        model = blocks(count=3)
        model[1] = torch.cuda.make_graphed_callables(
            nn.Sequential(nn.Linear(32, 32), nn.Tanh()).cuda(), (batch().requires_grad_(),)
        )
        return model

    def layer(block, x):
        return block(x.sin()).cos()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        assert_trains_as_plain(way, make_model, layer, reason="CUDA graph|data_ptr")


# cuDNN's recurrent layers


def recurrent(dropout):
    return lambda: nn.ModuleList(nn.LSTM(32, 32, 2, dropout=dropout) for _ in range(2)).cuda()


def recurrent_layer(block, x):
    return F.dropout(block(F.dropout(x.sin(), 0.2).cos())[0].sin(), 0.2).tanh().sin()


def sequences():
    return torch.randn(8, 128, 32, device="cuda")


@on_cuda
@pytest.mark.parametrize("way", ["compile", "budget"])
def test_cudnns_dropout_goes_on_as_in_plain(way):
    """Setting the generator to draw a mask again must not make cuDNN take a new seed."""
    assert_trains_as_plain(way, recurrent(0.3), recurrent_layer, sequences, "cuDNN")


@on_cuda
@pytest.mark.parametrize("way", ["recompute", "reentrant"])
def test_cudnns_recurrent_layers_in_a_region(way):
    assert_trains_as_plain(way, recurrent(0), recurrent_layer, sequences)
    with pytest.raises(RuntimeError, match="recurrent layers with dropout"):
        train(way, recurrent(0.3), recurrent_layer, sequences)
    with torch.backends.cudnn.flags(enabled=False):
        assert_trains_as_plain(way, recurrent(0.3), recurrent_layer, sequences)


@pytest.mark.parametrize(("dropout", "layers"), [(0.5, 2), (0.0, 2), (0.5, 1)])
def test_a_region_refuses_only_cudnn_calls_that_draw(region, dropout, layers):
    def block(x):
        with torch.no_grad():
            settings = (2, 32, 0, layers, False, dropout, True, False, [], None)
            torch._cudnn_rnn(x, [], 4, None, x, None, *settings)
        return x.sin().sin()

    x = rows().requires_grad_()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", lambda x, *_: tuple(x.clone() for _ in range(5)), "CPU")
        loss = region(block, x).sum()
        if dropout and layers > 1:
            with pytest.raises(RuntimeError, match="recurrent layers with dropout"):
                loss.backward()
        else:
            loss.backward()
            assert_same(x.grad, torch.autograd.grad(x.sin().sin().sum(), x)[0])
