"""Under compile, recompute() and a strategy mark segments, and a pass clones them."""

import collections
import functools
import itertools
import re

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.llama.modeling_llama import eager_attention_forward

import refleet as fleet
from allocations import allocator_peak
from harness import Twins, assert_same, mlp, rows, squared

LAYERS = 4
# Core attention: copies of q, k and v, q k, the scale, the mask, softmax, and dropout's four ops.
CORE_CLONES = 11
# Three projections, five ops for each rotation, the product with v and its copy.
ATTENTION_CLONES = CORE_CLONES + 3 + 2 * 5 + 2
# Two norms of six ops, the output projection and its sum, and the MLP less its last product.
LAYER_CLONES = ATTENTION_CLONES + 2 * 6 + 2 + 4
CLONES = {"layer": LAYER_CLONES, "attention": ATTENTION_CLONES, "core": CORE_CLONES, None: 0}

hf.AttentionInterface.register(
    "marked", functools.partial(fleet.recompute, eager_attention_forward)
)
hf.AttentionMaskInterface.register("marked", hf.masking_utils.eager_mask)


def strategy_with(**configs):
    strategy = fleet.DistributedStrategy()
    strategy.recompute = True
    strategy.recompute_configs = configs
    return strategy


def raw(strategy=None):
    """Fusion would change the counts of ops."""
    strategy = strategy or fleet.DistributedStrategy()
    strategy.without_graph_optimization = True
    return strategy


def clones(step):
    """How many ops each segment repeats, in the order of the ids."""
    counts = collections.Counter(map(int, re.findall(r"bwd_recompute_id=(\d+)", step.program)))
    return [counts[key] for key in sorted(counts)]


def segments(step):
    return len(set(re.findall(r"fwd_recompute_id=(\d+)", step.program)))


def train_llama(marked, **options):
    """Returns the step, its ten losses, and its peak."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
        attn_implementation="marked" if marked == "core" else "eager",
    )
    model = hf.LlamaForCausalLM(config)
    for layer in model.model.layers if marked in ("layer", "attention") else ():
        module = layer if marked == "layer" else layer.self_attn
        module.forward = functools.partial(fleet.recompute, module.forward)

    def loss(ids):
        return model(input_ids=ids, labels=ids).loss

    def plain(ids):
        result = loss(ids)
        result.backward()
        return result

    step = plain if marked == "plain" else fleet.compile(loss, model, **options)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(10):
        losses.append(step(torch.randint(64, (4, 64))))
        optimizer.step()
        optimizer.zero_grad()
    return step, losses, allocator_peak(functools.partial(step, torch.randint(64, (4, 64))))


@pytest.fixture(scope="module")
def plain_losses():
    return train_llama("plain")[1]


def assert_rising(peaks):
    assert all(lower < higher for lower, higher in itertools.pairwise(peaks)), peaks


def test_llama_with_each_kind_of_mark(plain_losses):
    peaks = []
    for marked, count in CLONES.items():
        step, losses, peak = train_llama(marked, strategy=raw())
        assert_same(losses, plain_losses)
        assert segments(step) == (LAYERS if marked else 0)
        assert clones(step) == ([count] * LAYERS if marked else [])
        peaks.append(peak)
    assert_rising(peaks)
    _, losses, fused_peak = train_llama("layer")
    assert_same(losses, plain_losses)
    assert fused_peak <= peaks[0]


def test_llama_with_a_pattern(plain_losses):
    peaks = []
    for num in (0, 1, 2):
        pattern = {"pre_ops": ["multiply"], "main_ops": ["matmul"], "num": num}
        strategy = strategy_with(refined_ops_patterns=[pattern])
        step, losses, peak = train_llama("layer", strategy=raw(strategy))
        assert_same(losses, plain_losses)
        assert clones(step) == [LAYER_CLONES - num] * LAYERS
        peaks.append(peak)
    assert_rising(peaks)


def test_budget_starts_from_the_marks(plain_losses):
    marked = train_llama("layer")[0].report()
    for budget in (marked.peak_bytes, int(0.9 * marked.peak_bytes)):
        step, losses, peak = train_llama("layer", memory_budget=budget)
        assert_same(losses, plain_losses)
        assert peak <= budget
        assert len(clones(step)) == LAYERS
    assert train_llama("layer", memory_budget="1GiB")[0].report().recomputed_ops == 0


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(4))
    )


def marked_blocks(model, x):
    for block in model:
        x = fleet.recompute(block, x)
    return x.square().mean()


def test_clones_stand_just_before_their_first_use():
    step = Twins(blocks, marked_blocks).train(rows).step
    # Backward reads the first product and its GELU. The second product is the block's result.
    assert clones(step) == [2] * 4
    lines = step.program.splitlines()
    for number in range(4):
        first, last = (i for i, line in enumerate(lines) if f"bwd_recompute_id={number}" in line)
        assert last == first + 1
        assert re.search(lines[last].split(":")[0] + r"\b", lines[last + 1])


def test_marks_with_batch_norm_dropout_and_nesting(budget):
    def loss(model, x):
        return (
            fleet.recompute(fleet.recompute_sequential, {"segments": 3}, model, x).square().mean()
        )

    assert segments(Twins(mlp, loss, budget).train(rows).step) == 1


def test_excluded_ops_are_kept():
    def loss(model, x):
        for block in model:
            first = fleet.exclude_ops_in_recompute(block[0])
            x = fleet.recompute(lambda x, first=first, block=block: block[1:](first(x)), x)
        return x.square().mean()

    assert clones(Twins(blocks, loss).train(rows).step) == [1] * 4


def test_no_recompute_segments():
    strategy = strategy_with(no_recompute_segments=[0, 2])
    program = Twins(blocks, marked_blocks, strategy=strategy).train(rows).step.program
    assert set(re.findall(r"bwd_recompute_id=(\d+)", program)) == {"1", "3"}


@pytest.mark.parametrize(("switch", "expected"), [(True, [2, 5]), (False, [])])
def test_checkpoints_count_only_with_the_switch_on(switch, expected):
    strategy = fleet.DistributedStrategy()
    strategy.recompute = switch
    strategy.recompute_configs["checkpoints"] = ["2", "0"]
    twins = Twins(blocks, squared, strategy=strategy).train(rows)
    assert clones(twins.step) == expected
    assert not twins.model[0]._forward_hooks


@pytest.mark.parametrize(
    ("configs", "error", "message"),
    [
        ({"checkpoints": ["1.22"]}, ValueError, r'"1\.22".*Did you mean "1\.2"'),
        ({"checkpoints": "1"}, TypeError, "list of str"),
        ({"checkpoint": ["1"]}, ValueError, "did you mean 'checkpoints'"),
        ({"no_recompute_segments": [4]}, ValueError, "has 4, but the step has 4 segments"),
        ({"refined_ops_patterns": [{"main_ops": ["gelo"]}]}, ValueError, 'Did you mean "gelu"'),
        ({"refined_ops_patterns": [{"num": 1}]}, ValueError, "no main_ops"),
        ({"refined_ops_patterns": [{"main": []}]}, ValueError, "did you mean 'main_ops'"),
    ],
)
def test_bad_settings(configs, error, message):
    with pytest.raises(error, match=message):
        Twins(blocks, marked_blocks, strategy=strategy_with(**configs)).step(rows())


def test_misspelt_and_mistyped_switches():
    strategy = fleet.DistributedStrategy()
    with pytest.raises(AttributeError, match="did you mean 'recompute'"):
        strategy.recomput = True
    with pytest.raises(TypeError, match="must be a bool"):
        strategy.recompute = "yes"


def test_offload_is_refused_under_compile():
    twins = Twins(mlp, lambda model, x: fleet.recompute(model, x, offload_indices=[0]).sum())
    twins.assert_refused(rows, "offload or partition")
