"""Custom op lists, against casts written by hand."""

import concurrent.futures
import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from harness import Twins, assert_same, rows, state_of
from refleet import _native
from regions import assert_equals_plain

HALF = torch.bfloat16


def scope(white=(), black=(), dtype=HALF):
    return contextlib.closing(_native.enter_autocast("cpu", dtype, list(white), list(black)))


def on_another_thread(action):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(32, 8)
        self.second = torch.nn.Linear(8, 8)

    def forward(self, x):
        hidden = F.gelu(self.first(x))
        return self.second(F.dropout(hidden.float() * 1.1 + hidden, 0.1)).softmax(-1)

    def by_hand(self, x, half):
        hidden = F.gelu(self.first(x).to(half))
        return self.second(
            F.dropout((hidden.float() * 1.1).to(half) + hidden, 0.1).float()
        ).softmax(-1)


LISTS = {"white": ["gelu", "elementwise_add"], "black": ["matmul"]}


def loss_of(result):
    return result.float().square().sum()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_results_and_gradients_equal_casts_by_hand(half, backward_inside):
    model, x = Net(), rows(4)
    plain = copy.deepcopy(model)
    torch.manual_seed(0)
    expected = plain.by_hand(x, half)
    loss_of(expected).backward()
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(scope(**LISTS, dtype=half))
        result = model(x)
        if not backward_inside:
            stack.close()
        loss_of(result).backward()
    assert_same((result, state_of(model)), (expected, state_of(plain)))


LABELS = torch.tensor([0, 1, 2, 3])
CALLS = [
    ("matmul", lambda x: x @ x),
    ("matmul", lambda x: torch.addmm(x, x, x)),
    ("matmul_v2", lambda x: torch.bmm(x[None], x[None])),
    ("mul", lambda x: F.linear(x, x, x[0])),
    ("aten::mul", lambda x: x * 1.1),
    ("aten::softmax", lambda x: x.softmax(0)),
    ("conv2d", lambda x: F.conv2d(x[None], x[None, None])),
    ("elementwise_sub", lambda x: 1 - x),
    ("reduce_sum", lambda x: x.sum(0)),
    ("reduce_mean", lambda x: x.mean()),
    ("concat", lambda x: torch.cat([x, x])),
    ("softmax_with_cross_entropy", lambda x: F.cross_entropy(x, LABELS)),
    ("lookup_table_v2", lambda x: F.embedding(LABELS, x)),
    ("layer_norm", lambda x: F.layer_norm(x, [4], x[0], x[1])),
    ("bilinear_interp_v2", lambda x: F.interpolate(x[None, None], 6, mode="bilinear")),
]


@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_a_name_covers_its_ops_in_either_list(name, call):
    x = torch.randn(4, 4)
    half, double = x.to(HALF), x.double()
    with scope(white=[name]):
        lowered = call(x), call(double)
    with scope(black=[name]):
        raised = call(half), call(double)
    assert_same(lowered, (call(half), call(double)))
    assert_same(raised, (call(half.float()), call(double)))


def test_other_ops_follow_autocast():
    model, x = Net().eval(), rows(4)
    results = []
    for way in (torch.autocast("cpu", HALF), scope(black=["conv2d"])):
        torch.manual_seed(0)
        with way:
            results.append(model(x))
    assert_same(*results)


def test_writes_integers_and_asked_dtypes_are_left_alone():
    x, out = torch.randn(8), torch.empty(8)
    expected = x + x
    with scope(white=["add", "sum"]):
        results = x.clone().add_(x), torch.add(x, x, out=out), x.sum(dtype=torch.float32)
        assert (LABELS + LABELS).dtype == torch.int64
    assert_same(results, (expected, expected, x.sum()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_lists_reach_the_parts_of_composite_ops_but_not_into_kernels(mode):
    x = torch.randn(8)
    with mode(), scope(white=["aten::mul", "pow"]):
        assert x.square().dtype == HALF
        assert torch.native_dropout(x, 0.5, True)[0].dtype == torch.float32


@pytest.mark.parametrize("listed", ["white", "black"])
def test_batch_norm_still_moves_its_statistics(listed):
    plain, x = torch.nn.BatchNorm1d(32), rows(4).to(HALF)
    norm = copy.deepcopy(plain).to(torch.float32 if listed == "white" else HALF)
    with scope(**{listed: ["batch_norm"]}):
        result = norm(x.float() if listed == "white" else x)
    assert_same(result, plain(x if listed == "white" else x.float()))
    assert_same(norm.running_var, plain.running_var.to(norm.weight.dtype))
    result.sum().backward()


def test_scopes_nest_and_restore():
    x = torch.randn(2, 2)

    def dtypes():
        return x.exp().dtype, (x @ x).dtype

    outside = torch.get_autocast_dtype("cpu")
    with scope(white=["exp"], dtype=torch.float16):
        with torch.autocast("cpu", enabled=False):
            assert dtypes() == (torch.float32, torch.float32)
        with scope():
            assert dtypes() == (torch.float32, HALF)
        with scope(black=["matmul"]):
            assert dtypes() == (torch.float32, torch.float32)
        assert on_another_thread(dtypes) == (torch.float32, torch.float32)
        assert dtypes() == (torch.float16, torch.float16)
    assert dtypes() == (torch.float32, torch.float32)
    assert torch.get_autocast_dtype("cpu") == outside


def test_cached_casts_last_until_the_outermost_scope_ends():
    weight = torch.zeros(2, requires_grad=True)
    with scope(white=["exp"]):
        with scope(white=["exp"]):
            weight.exp()
        weight.data.fill_(1)
        assert weight.exp()[0] == 1
    with scope(white=["exp"]):
        assert weight.exp()[0] > 2


@pytest.mark.parametrize(
    ("white", "black", "message"),
    [
        (["sofmax"], [], 'custom_white_list has "sofmax".*Did you mean "softmax"'),
        ([], ["reduce_summ"], 'custom_black_list.*Did you mean "reduce_sum"'),
        (["aten::lineer"], [], 'Did you mean "aten::linear"'),
        (["matmul"], ["linear"], 'aten::linear is in both.*"matmul".*"linear"'),
        (["add_"], [], "in place"),
        ([], ["view"], "may return a view"),
    ],
)
def test_bad_lists_are_refused(white, black, message):
    with pytest.raises(ValueError, match=message):
        scope(white, black)
    assert not torch.is_autocast_enabled("cpu")


def test_bad_devices_and_dtypes_are_refused():
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        scope(dtype=torch.float64)
    with pytest.raises(ValueError, match="no autocast for the device 'meta'"):
        _native.enter_autocast("meta", HALF, [], [])


@pytest.mark.parametrize("backward", ["outside", "thread", "inside", "other lists"])
def test_a_region_replays_under_its_own_lists(region, backward):
    def scenario(model, region):
        with scope(**LISTS):
            loss = loss_of(region(model, rows(4)))
            if backward == "inside":
                loss.backward()
                return F.gelu(rows(1))
        if backward == "thread":
            return on_another_thread(loss.backward)
        with scope(black=["gelu", "matmul"]) if backward != "outside" else contextlib.nullcontext():
            return loss.backward()

    assert_equals_plain(Net, scenario, region)


def test_a_step_that_opens_a_scope_replays_exactly(budget):
    def loss_fn(model, x):
        with scope(LISTS["white"] + ["aten::mul"], LISTS["black"]):
            return loss_of(torch.native_dropout(fleet.recompute(model, x), 0.5, True)[0])

    Twins(Net, loss_fn, budget).train(rows)


def test_a_step_inside_a_scope_follows_its_lists():
    twins = Twins(Net, lambda model, x: loss_of(model(x)))
    for lists in (LISTS, {}, {"white": ["aten::mul", "sum"], "black": ["gelu"]}, LISTS):
        for _ in range(3):
            with scope(**lists):
                twins.check_step(rows(4))
            twins.update()
