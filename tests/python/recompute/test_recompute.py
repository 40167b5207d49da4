"""Eager recomputation gives the plain gradients, buffers and generator state, in both modes."""

import concurrent.futures
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refleet as fleet
from harness import assert_same, mlp, rows, state_of
from regions import assert_equals_plain, directly


def stacked(model, region):
    x = rows()
    for _ in range(3):
        x = region(model, x)
    after_forward = state_of(model)["buffers"]
    x.square().mean().backward()
    return x, after_forward


def test_dropout_batch_norm_and_a_layer_in_several_regions(region):
    """The input needs no gradient, and the weights' sums keep their order."""
    assert_equals_plain(mlp, lambda model, way: [stacked(model, way) for _ in range(2)], region)


@pytest.mark.parametrize("new_style", [False, True])
def test_spectral_norm_sees_its_earlier_buffer(region, new_style):
    norm = nn.utils.parametrizations.spectral_norm if new_style else nn.utils.spectral_norm
    assert_equals_plain(lambda: norm(nn.Linear(32, 32)), stacked, region)


def test_frozen_weights_beside_trainable_ones(region):
    flags = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, frozen, adapter):
            ctx.save_for_backward(x, frozen, adapter)
            return x @ (frozen + adapter)

        @staticmethod
        def backward(ctx, grad):
            flags.append(ctx.needs_input_grad)
            assert_same(ctx.saved_tensors, ctx.saved_tensors)
            return None, None, ctx.saved_tensors[0].T @ grad

    def scenario(model, way):
        model[0].requires_grad_(False)
        way(lambda x: Product.apply(x, model[0].weight, model[4].weight), rows()).sum().backward()

    assert_equals_plain(mlp, scenario, region)
    assert flags == [(False, False, True)] * 2


def test_gradients_off_runs_once(region):
    calls = []
    with torch.no_grad():
        y = region(lambda x: calls.append(1) or x.sin(), rows().requires_grad_())
    assert (calls, y.grad_fn) == ([1], None)


def test_nested_arguments_and_results(region):
    def scenario(model, way):
        def block(pair, nothing, *, extra, label):
            assert (nothing, label, extra["count"]) == (None, "text", 2)
            y = model(pair[0] * pair[1]) + extra["bias"]
            return {"y": y, "rest": (None, y.argmax(1), extra["mask"], y.exp(), extra["mask"] * 2)}

        leaves = [rows().requires_grad_() for _ in range(3)]
        extra = {"bias": leaves[2] * 2, "mask": rows(), "count": 2}
        result = way(block, [leaves[0], leaves[1].sin()], None, extra=extra, label="text")
        result["y"].square().sum().backward()
        assert result["rest"][2] is extra["mask"]
        return result, [t.requires_grad for t in result["rest"][1:]], [t.grad for t in leaves]

    assert_equals_plain(mlp, scenario, region)


def test_same_tensor_twice_and_aliased_results(region):
    def scenario(model, way):
        x = rows().requires_grad_().sin()
        y = way(lambda q, k, v: model(q, k, v)[0], x, x, x)
        whole, part = way(lambda y: (z := y * 2, z[:3]), y)
        part.mul_(3)
        whole.square().sum().backward()

    assert_equals_plain(lambda: nn.MultiheadAttention(32, 4, dropout=0.1), scenario, region)


def test_regions_capture_a_computed_tensor(region):
    def scenario(model, way):
        bias = model[0](rows()).tanh()
        x = rows()
        for _ in range(3):
            x = way(lambda x: model[4](x * bias).sin() + bias, x)
        x.sum().backward()

    assert_equals_plain(mlp, scenario, region)


def test_hooks_on_weights_and_inputs_fire_once(region):
    def scenario(model, way):
        model[0].weight.register_hook(lambda grad: grad + 1)
        x = model[4](rows())
        x.register_hook(lambda grad: grad * 3)
        way(model, x).square().sum().backward()

    assert_equals_plain(mlp, scenario, region)


def test_region_ends_in_place(region):
    def make_model():
        norm = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
        return nn.Sequential(nn.Linear(32, 32), nn.Unflatten(1, (4, 8)), norm, nn.ReLU(True))

    assert_equals_plain(make_model, lambda m, way: way(m, rows()).sum().backward(), region)


@pytest.mark.parametrize(
    "head", [lambda x: x.mul_(2).sin(), lambda x: F.rrelu(x, training=True), torch.relu_]
)
def test_region_writes_its_input_or_what_it_saved(region, head):
    def scenario(model, way):
        hidden = model(rows())
        loss = way(head, hidden).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return hidden

    assert_equals_plain(lambda: nn.Linear(32, 32), scenario, region)


@pytest.mark.parametrize("target", ["input", "weight", "bias"])
def test_overwriting_between_forward_and_backward_raises(region, target):
    layer, x = nn.Linear(32, 32), rows()
    y = region(lambda x: layer(x + 1).sin(), x)
    with torch.no_grad():
        (x if target == "input" else getattr(layer, target)).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_functional_grad_and_chosen_inputs(region):
    def scenario(model, way):
        x = rows().requires_grad_()
        loss = way(model, x).square().sum()
        gradients = torch.autograd.grad(loss, [x, model[0].weight], retain_graph=True)
        assert all(p.grad is None for p in model.parameters())
        loss.backward(inputs=[model[4].weight])
        return gradients, x.grad

    assert_equals_plain(mlp, scenario, region)


def test_gradient_penalty(region, reentrant):
    def scenario(model, way):
        x = rows().requires_grad_()
        (slope,) = torch.autograd.grad(way(model, x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()

    if reentrant:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            scenario(mlp(), region)
    else:
        assert_equals_plain(mlp, scenario, region)


def test_gradient_taken_inside(region):
    def scenario(model, way):
        def forces(x):
            return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0].sin()

        way(forces, rows().requires_grad_() * 2).sum().backward()

    assert_equals_plain(mlp, scenario, region)


@pytest.mark.parametrize("modes", range(8))
def test_three_deep_in_mixed_modes(modes):
    def scenario(model, way):
        def nested(x, level=0):
            if level == 3:
                return model(x)
            options = {} if way is directly else {"use_reentrant": bool(modes >> level & 1)}
            return F.dropout(way(nested, F.dropout(x.sin()), level + 1, **options)).tanh()

        nested(rows()).sum().backward()

    assert_equals_plain(mlp, scenario, fleet.recompute)


def test_five_thousand_regions(region):
    def scenario(model, way):
        for run_backward in (False, True):
            x, total = rows(2), 0
            for _ in range(5000):
                x = way(lambda x: model(x).tanh(), x)
                total = total + x.sum()
            if run_backward:
                total.backward()

    assert_equals_plain(lambda: nn.Linear(32, 32), scenario, region)


def test_nesting_has_a_limit(region):
    def endless(x):
        return region(endless, x)

    with pytest.raises(ValueError, match="at most 100 deep"):
        endless(rows())


def test_code_can_tell_a_replay_which_stops_early(region, reentrant):
    seen = []

    def block(x):
        seen.append(("head", fleet.is_recomputing()))
        y = x.sin()
        seen.append(("tail", fleet.is_recomputing()))
        return y + 1

    region(block, rows().requires_grad_()).sum().backward()
    expected = [("head", False), ("tail", False), ("head", True), ("tail", True)]
    assert seen == expected[: 4 if reentrant else 3]
    assert not fleet.is_recomputing()


def test_cache_as_an_argument_grows_once(region):
    def scenario(model, way):
        def attend(x, cache):
            cache.append(model(x))
            return torch.cat(cache).sin()

        cache = [rows()]
        way(attend, rows(), cache).sum().backward()
        return cache

    assert len(assert_equals_plain(mlp, scenario, region)) == 2


def test_cache_in_the_closure_is_an_error_that_names_the_region(region):
    cache = []

    def attend(x):
        cache.append(x.detach())
        return (torch.cat(cache) * x[0]).sin()

    with pytest.raises(RuntimeError, match=r"region '.*attend'.*f32\[256, 32\].*f32\[512, 32\]"):
        region(attend, rows().requires_grad_()).sum().backward()


@pytest.mark.parametrize("restored", [True, False])
def test_two_adapters_and_one_backward(region, restored):
    def scenario(model, way):
        def block(x, adapter):
            if restored:
                model.active = adapter
            return model[model.active](x).sin()

        loss = 0
        for model.active in (0, 4):
            loss = loss + way(block, rows(), model.active).sum()
        loss.backward()

    if restored:
        assert_equals_plain(mlp, scenario, region)
    else:
        with pytest.raises(RuntimeError, match="reads another tensor"):
            scenario(mlp(), region)


@pytest.mark.parametrize(
    ("replayed", "message"),
    [
        (lambda x: x[:5].sin().sin(), r"was f32\[256, 32\].* now f32\[5, 32\]"),
        (lambda x: x.double().sin().sin(), "now f64"),
        (lambda x: x.sin(), "saved 2 tensors and now saves 1"),
    ],
)
def test_replay_that_differs(region, replayed, message):
    def router(x):
        return replayed(x) if fleet.is_recomputing() else x.sin().sin()

    with pytest.raises(RuntimeError, match=f"router.*{message}"):
        region(router, rows().requires_grad_()).sum().backward()


def test_stable_routing_with_an_idle_expert(region):
    def scenario(model, way):
        def experts(x):
            choice, y = (x[:, 0] > 0).long(), torch.zeros_like(x)
            for number in range(3):
                y[choice == number] = model[4 * number](x[choice == number])
            return y

        way(experts, rows()).square().sum().backward()

    assert_equals_plain(mlp, scenario, region)


def test_other_generators_are_restored(region):
    def scenario(model, way):
        generator = torch.Generator().manual_seed(1)
        random.seed(2)
        np.random.seed(3)

        def noisy(x):
            noise = torch.rand(32, generator=generator) * random.random() * np.random.rand()
            return model(x * noise)

        x = way(noisy, way(noisy, rows()))
        # Every second normal number comes from a spare, and does not move the generator itself.
        for normal in [np.random.randn] * 2 + [random.gauss] * 2:
            x = way(lambda x, normal=normal: (x * normal()).sin(), x)
        x.sum().backward()
        return generator.get_state(), random.random(), np.random.rand()

    assert_equals_plain(mlp, scenario, region)


def test_without_preserving_the_replay_draws_anew(region):
    x = torch.ones(1000, requires_grad=True)
    y = region(F.dropout, x, preserve_rng_state=False)
    y.sum().backward()
    assert not torch.equal(x.grad, y)


@pytest.mark.parametrize("in_replay", [False, True])
def test_region_that_throws(region, in_replay):
    model = mlp()

    def failing(x):
        y = model(x)
        if fleet.is_recomputing() == in_replay:
            raise KeyError("planned")
        return y.sin()

    if in_replay:
        with torch.autocast("cpu"):
            loss = region(failing, rows()).sum()
        torch.rand(3)
        before = state_of(model)
        with pytest.raises(KeyError, match="planned"):
            loss.backward()
        assert_same(state_of(model), before)
    else:
        with pytest.raises(KeyError, match="planned"):
            region(failing, rows())
    assert torch.is_grad_enabled()
    assert not (torch.is_autocast_enabled("cpu") or fleet.is_recomputing())
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert_equals_plain(mlp, stacked, region)


def test_autocast_is_restored_on_another_thread(region):
    def scenario(model, way):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = way(model, rows())
        loss = way(model, hidden.float()).sum()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()

    assert_equals_plain(mlp, scenario, region)


def test_cached_casts_over_many_steps(region):
    def scenario(model, way):
        for _ in range(5):
            with torch.autocast("cpu", torch.bfloat16):
                with torch.no_grad():
                    model(rows())
                loss = way(model, way(model, model[0](rows()))).float().square().mean()
            model.zero_grad()
            loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

    assert_equals_plain(mlp, scenario, region)


@pytest.mark.parametrize(
    ("segments", "replayed"), [(3, [3, 4, 5, 0, 1, 2]), (None, [3, 4, 5, 0, 1, 2]), (1, [])]
)
def test_sequential_cuts_as_fleet_does(segments, replayed):
    seen = []

    def layer(number):
        return lambda x: (fleet.is_recomputing() and seen.append(number)) or x.sin()

    ctx = {"segments": segments} if segments else {}
    fleet.recompute_sequential(ctx, map(layer, range(10)), rows().requires_grad_()).sum().backward()
    assert seen == replayed


@pytest.mark.parametrize("segments", range(1, 13))
def test_sequential_at_every_cut(segments, reentrant):
    """Some cuts land just before an in-place ReLU."""
    ctx = {"segments": segments, "use_reentrant": reentrant}
    assert_equals_plain(mlp, stacked, lambda model, x: fleet.recompute_sequential(ctx, model, x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fleet.recompute_sequential({"segments": 0}, mlp(), rows()), "12 layers into 0"),
        (lambda: fleet.recompute_sequential({"segments": 13}, mlp(), rows()), "into 13"),
        (lambda: fleet.recompute_sequential({"segment": 2}, mlp(), rows()), "mean 'segments'"),
        (lambda: fleet.recompute(mlp(), rows(), offload_indices=[1]), "offload_indices has 1"),
        (lambda: fleet.recompute(mlp(), rows().to_sparse(), offload_indices=[0]), "sparse"),
        (lambda: fleet.recompute_hybrid({}, mlp(), rows()), "needs an mp_group"),
        (lambda: fleet.get_rng_state_tracker().rng_state("none").__enter__(), "does not exist"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_rebound_buffer_raises(region):
    state = {"mean": torch.zeros(32)}

    def block(x):
        state["mean"] = 0.9 * state["mean"] + 0.1 * x.detach().mean(0)
        return (x - state["mean"]).tanh()

    with pytest.raises(RuntimeError, match="reads another tensor"):
        region(block, rows().requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_resized_buffer_raises_until_it_has_its_size(region):
    quantization = torch.ao.quantization

    def make():
        observer = quantization.MovingAveragePerChannelMinMaxObserver
        return nn.Sequential(nn.Linear(32, 4), quantization.FakeQuantize(observer, ch_axis=1))

    def scenario(model, way):
        with torch.no_grad():
            model(rows())
        way(model, rows()).square().sum().backward()

    with pytest.raises(RuntimeError, match="has resized a buffer"):
        region(make(), rows()).sum().backward()
    assert_equals_plain(make, scenario, region)


def test_the_replay_sees_an_inputs_class_and_attributes(region):
    class Doubled(torch.Tensor):
        pass

    def scenario(model, way):
        x, y = model(rows()), model(rows()).as_subclass(Doubled)
        x.scale = 3.0

        def block(x, y):
            return (x * getattr(x, "scale", 1.0) + y * (1 + isinstance(y, Doubled))).sin()

        way(block, x, y).sum().backward()

    assert_equals_plain(mlp, scenario, region)
