"""`recompute_configs.checkpoints` without compile, against plain autograd."""

import contextlib
import copy
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

import refleet as fleet
from allocations import allocator_bytes, allocator_peak
from harness import Twins, assert_same, mlp, rows, squared, state_of
from refleet import _native
from refleet._recompute.checkpoints import install as install_checkpoints
from regions import assert_equals_plain

PATTERN = {"main_ops": ["matmul"], "num": -1}


def install(model, checkpoints, **settings):
    configs = {"checkpoints": checkpoints, "no_recompute_segments": [], "refined_ops_patterns": []}
    install_checkpoints([model], configs | settings)


def train(model, loss_fn=lambda model: squared(model, rows())):
    """The outcome of a step, and the number of regions in its forward."""
    torch.manual_seed(1)
    before = _native.regions_run()
    loss = loss_fn(model)
    regions = _native.regions_run() - before
    loss.backward()
    return (loss, state_of(model)), regions


def regions_in_exact_step(model, plain, *loss_fn):
    outcome, regions = train(model, *loss_fn)
    assert_same(outcome, train(plain, *loss_fn)[0])
    return regions


class Counted(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


def counted_layers():
    return torch.nn.Sequential(*(Counted(32, 32) for _ in range(5)))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("names", "regions"), [(["7", "3", "3"], 2), (["1", "2", "11"], 3), ([""], 1), (["", "3"], 2)]
)
def test_a_sequential_equals_plain(names, regions, offload):
    model = mlp()
    plain = copy.deepcopy(model)
    install(model, names, enable_offload=offload)
    assert regions_in_exact_step(model, plain) == regions
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(
    ("skipped", "calls"), [([], [2, 2, 2, 2, 1]), ([0], [1, 1, 2, 2, 1]), ([1], [2, 2, 1, 1, 1])]
)
def test_segments_run_twice_unless_skipped(skipped, calls):
    model = counted_layers()
    install(model, ["3", "1"], no_recompute_segments=skipped)
    train(model)
    assert [layer.calls for layer in model] == calls


@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_fire_once(everywhere):
    model, fired = counted_layers(), []
    install(model, ["3"])
    register = (
        torch.nn.modules.module.register_module_forward_hook
        if everywhere
        else model[1].register_forward_hook
    )
    with register(lambda module, *_: fired.append(module)):
        assert train(model)[1] == (4 if everywhere else 3)
    assert fired == ([*model, model] if everywhere else [model[1]])
    assert [layer.calls for layer in model] == [2, 2, 2, 2, 1]


def test_the_peak_falls_and_offload_frees_the_checkpoints():
    model, x = mlp(depth=16), rows(2048)
    names = [str(layer) for layer in range(7, 64, 8)]
    losses = []
    plain_peak = allocator_peak(lambda: squared(model, x).backward())
    install(model, names)
    assert allocator_peak(lambda: squared(model, x).backward()) < 0.4 * plain_peak
    kept = allocator_bytes(lambda: losses.append(model(x).sum()))[1]
    install(model, names, enable_offload=True)
    offloaded = allocator_bytes(lambda: losses.append(model(x).sum()))[1]
    assert kept >= 7 * x.nbytes > x.nbytes > offloaded


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32)
    return transformers.GPT2LMHeadModel(config), ["transformer.h.0", "transformer.h.1"]


def llama():
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        vocab_size=32,
    )
    return transformers.LlamaForCausalLM(config), ["model.layers.0", "model.layers.1"]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("make", [gpt2, llama])
def test_transformers_blocks_equal_plain(make, use_cache):
    model, names = make()
    plain, results = copy.deepcopy(model), []
    install(model, names)

    def loss_fn(model):
        tokens = torch.randint(32, (2, 8))
        results.append(model(input_ids=tokens, labels=tokens, use_cache=use_cache))
        return results[-1].loss

    assert regions_in_exact_step(model, plain, loss_fn) == 2
    blocks = [each.get_submodule(names[0]) for each in (model, plain)]
    assert inspect.signature(blocks[0].forward) == inspect.signature(blocks[1].forward)
    if use_cache:
        assert_same(*([layer.keys for layer in each.past_key_values.layers] for each in results))
        loss_fn(model)
        cache = weakref.ref(results.pop().past_key_values)
        assert cache() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_recomputes_with_its_own_weights(clone):
    model = mlp()
    plain = copy.deepcopy(model)
    install(model, ["3", "7"])
    copied = clone(model)
    install(model, [])
    model[0].weight.data.zero_()
    assert regions_in_exact_step(copied, plain) == 2
    assert model[0].weight.grad is None


@fleet.exclude_ops_in_recompute
def decorated(x):
    return x.sin()


class Excluding(torch.nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.inner = torch.nn.Linear(32, 32)
        wrapped = map(fleet.exclude_ops_in_recompute, (self.inner, self.inner.forward, squared))
        self.module, self.method, self.function = wrapped
        self.decorated = decorated

    @fleet.exclude_ops_in_recompute
    def forward(self, x):
        return self.function(self.module, self.decorated(self.method(x)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_excluded_functions_follow_a_module_into_its_copy(clone):
    model, x = Excluding(), rows()
    copied = clone(model)
    copied(x).backward()
    assert model.inner.weight.grad is None
    squared(model.inner, model.inner(x).sin()).backward()
    assert_same(state_of(copied), state_of(model))


def test_the_latest_installation_counts_and_removal_restores():
    model = counted_layers()
    model[1].forward = own = torch.sin
    install(model, ["1", "3"])
    install(model, ["1", "2"])
    assert train(model)[1] == 2
    assert [layer.calls for layer in model] == [2, 0, 2, 1, 1]
    install(model, [])
    assert [vars(each).get("forward") for each in model.modules()] == [None, None, own] + [None] * 3


def test_bad_names_change_nothing():
    model, names = gpt2()
    with pytest.raises(ValueError, match=r'Did you mean "transformer\.h\.1"'):
        install(model, [names[0], "transformer.hh.1"])
    with pytest.raises(ValueError, match="ModuleList, which has no forward"):
        install(model, [names[0], "transformer.h"])
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"refined_ops_patterns": [PATTERN]}, "an eager forward cannot"),
        ({"no_recompute_segments": [1]}, "make 1 segments"),
    ],
)
def test_only_an_eager_forward_refuses_settings_for_programs(settings, message):
    model = mlp()
    install(model, ["3"], **settings)
    with torch.no_grad():
        model(rows())
    with pytest.raises(ValueError, match=message):
        model(rows())


def test_a_program_is_the_same_with_and_without():
    strategy = fleet.DistributedStrategy()
    strategy.recompute = True
    strategy.recompute_configs = {"checkpoints": ["3", "7"], "refined_ops_patterns": [PATTERN]}
    twins = [Twins(mlp, squared, strategy=strategy) for _ in range(2)]
    install_checkpoints([twins[0].model], strategy.recompute_configs)
    assert twins[0].train(rows).step.program == twins[1].train(rows).step.program


def test_eager_forwards_do_not_make_a_step_capture_again():
    model, runs = mlp(), []
    install(model, ["3"])
    step = fleet.compile(lambda x: runs.append(None) or squared(model, x), model, verify_every=100)
    with pytest.warns(RuntimeWarning, match="runs"):
        for _ in range(5):
            step(rows())
            train(model)
    assert len(runs) == 2


def test_offloading_all_regions_equals_plain(region):
    def scenario(model, region):
        def outer(x, sparse):
            return region(model, x + sparse.to_dense()).sin()

        with contextlib.closing(_native.offload_regions()):
            loss = region(outer, rows() * 2, rows().to_sparse()).sum()
            loss.backward(retain_graph=True)
        loss.backward()

    assert_equals_plain(mlp, scenario, region)


def test_offloading_all_regions_frees_inputs_until_closed():
    x, results = rows().requires_grad_(), []

    def kept():
        return allocator_bytes(lambda: results.append(fleet.recompute(torch.sin, x + 1).sum()))[1]

    with contextlib.closing(_native.offload_regions()):
        offloaded = kept()
        step = fleet.compile(lambda x: fleet.recompute(torch.sin, x).sum(), [], fallback=False)
        with pytest.raises(fleet.CaptureError, match="offload"):
            step(x)
    assert offloaded < x.nbytes <= kept()


def test_a_refused_checkpoint_leaves_the_weights_uncast():
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([torch.nn.Linear(2, 2)])})
    strategy = fleet.DistributedStrategy()
    strategy.amp = strategy.recompute = strategy.amp_configs.use_pure_bf16 = True
    strategy.recompute_configs.checkpoints = ["blocks"]
    with pytest.raises(ValueError, match="has no forward"):
        fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), strategy, model)
    assert model["blocks"][0].weight.dtype == torch.float32
