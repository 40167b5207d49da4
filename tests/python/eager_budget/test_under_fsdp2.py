"""The eager budget on models under FSDP2, against the same models with no budget."""

import contextlib
import functools

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import refleet as fleet
from allocations import allocator_peak
from harness import assert_same, random_state
from rank_pool import on_ranks
from sharded_jobs import sharded_by_hand
from training import optimize

SETTINGS = {
    "default": {},
    "mixed": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "kept": {"reshard_after_forward": False},
    "two forwards": {"reshard_after_forward": False},
    "all freed": {"reshard_after_forward": True},
}


def llama(world, setting, vocabulary=96):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if setting == "stage 3":
        optimize(model, world, sharding={"sharding_degree": 2, "stage": 3})
        return model
    blocks = list(model.model.layers)
    if setting == "frozen":
        for name, weight in model.named_parameters():
            weight.requires_grad_("q_proj" in name)
    units = [block.mlp for block in blocks] + blocks + [model.lm_head] * (setting == "nested")
    sharded = units if setting == "nested" else blocks
    return sharded_by_hand(model, world, sharded, **SETTINGS.get(setting, {}))


def gradients(world, model, scope, setting="", steps=3):
    """Returns each step's results, and its peak. Each rank's lengths change from step to step."""
    optimizer, seen, peaks = torch.optim.SGD(model.parameters(), lr=0.1), [], []

    def loss_of(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    def step(tokens):
        with scope:
            if setting == "frozen":
                with torch.no_grad():
                    loss_of(tokens)
            loss = loss_of(tokens)
            if setting == "two forwards":
                loss = loss + loss_of(tokens[:1, :32])
            loss.backward()
        seen.append(loss.detach())

    for number in range(steps):
        torch.manual_seed(2 * number + world.rank)
        tokens = torch.randint(96, (2, 128 - 8 * ((number + world.rank) % 2)))
        if setting == "left gathered":
            model.set_reshard_after_backward(number == steps - 1)
        peaks.append(allocator_peak(functools.partial(step, tokens)))
        seen += [
            each.grad.to_local().clone()
            for each in optimizer.param_groups[0]["params"]
            if each.requires_grad
        ]
        if setting != "left gathered":
            optimizer.step()
            optimizer.zero_grad()
    return (seen, random_state()), peaks


@pytest.mark.parametrize("setting", [*SETTINGS, "frozen", "nested", "left gathered"])
@on_ranks(2)
def test_a_llama_keeps_its_budget_and_its_bits(world, setting):
    expected, peaks = gradients(world, llama(world, setting), contextlib.nullcontext(), setting)
    # The ranks evict different tensors.
    size = int((0.6 + 0.1 * world.rank) * max(peaks))
    budget = fleet.memory_budget(size)
    found, peaks = gradients(world, llama(world, setting), budget, setting)
    assert_same(found, expected)
    assert budget.report().peak_bytes <= size and budget.report().recomputed_ops > 0
    # The profiler misses the blocks that Gloo's threads free.
    assert max(peaks) <= 1.15 * size


@on_ranks(2)
def test_attach_at_the_smallest_budget(world):
    nothing = contextlib.nullcontext()
    expected, plain_peaks = gradients(world, llama(world, "default"), nothing)
    fleet.attach(model := llama(world, "default"), memory_budget="min")
    found, peaks = gradients(world, model, nothing)
    assert_same(found, expected)
    assert max(peaks) < 0.5 * max(plain_peaks)


@pytest.mark.parametrize("setting", ["default", "all freed", "frozen", "nested", "stage 3"])
@on_ranks(2)
def test_logits_are_tiled_wherever_the_head_is(world, setting):
    make = functools.partial(llama, world, setting, vocabulary=8192)
    expected, plain_peaks = gradients(world, make(), contextlib.nullcontext(), steps=2)
    # Not a share of the plain peak, which varies by the blocks that the profiler misses.
    size = 24 << 20
    budget = fleet.memory_budget(size, exact=False)
    found, peaks = gradients(world, make(), budget, steps=2)
    torch.testing.assert_close(found[0], expected[0])
    assert budget.report().peak_bytes <= size < min(plain_peaks)
    assert max(peaks) <= 1.15 * size
    assert "in tiles" in str(budget.report())


def two_losses(model, tokens, loss_of):
    logits = model(tokens).logits
    first, second = loss_of(logits), loss_of(logits.flip(1))
    first.backward(retain_graph=True)
    second.backward()


def backwards_in_turn(model, tokens, loss_of):
    for loss in [loss_of(model(each).logits) for each in (tokens, tokens.flip(1))]:
        loss.backward()


def resharded_by_hand(model, tokens, loss_of):
    logits = model(tokens).logits
    model.reshard()
    loss_of(logits).backward()


def metrics_after_backward(model, tokens, loss_of):
    logits = model(tokens).logits
    loss_of(logits).backward()
    return logits.detach().amax(-1)


@pytest.mark.parametrize(
    "loop", [two_losses, backwards_in_turn, resharded_by_hand, metrics_after_backward]
)
@on_ranks(2)
def test_logits_outlive_the_weights_of_the_head(world, loop):
    torch.manual_seed(world.rank)
    tokens = torch.randint(96, (2, 128))

    def loss_of(logits):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def run(scope):
        model, seen = llama(world, "default", vocabulary=4096), []
        for _ in range(2):
            with scope:
                seen.append(loop(model, tokens, loss_of))
        return seen, [weight.grad.to_local() for weight in model.parameters()]

    expected = run(contextlib.nullcontext())
    assert_same(run(fleet.memory_budget("min")), expected)
    torch.testing.assert_close(run(fleet.memory_budget("min", exact=False)), expected)
