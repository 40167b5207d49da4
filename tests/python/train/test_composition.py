"""Every pair of switches, and the longest chains, on real processes."""

import functools
import itertools

import pytest
import torch

import refleet as fleet
from harness import assert_same, state_of
from rank_pool import on_ranks
from reference import Reference
from training import batch, error_of, is_same_on_all_ranks, strategy_of

WIDTH = 128
UPDATES = 6

# Outermost first.
SWITCHES = {
    "fp16_allreduce": True,
    "gradient_merge": {"k_steps": 2},
    "localsgd": {"k_steps": 2},
    "adaptive_localsgd": {"init_k_steps": 3},
    "amp": {"init_loss_scaling": 256},
    "recompute": {"checkpoints": ["3"]},
    "lars": {"lars_coeff": 0.1},
    "lamb": {},
    "dgc": {"rampup_begin_step": 2, "rampup_step": 2, "sparsity": [0.75, 0.99]},
}
REFUSED = [
    ("lars", "lamb"),
    ("localsgd", "adaptive_localsgd"),
    *(
        (name, "dgc")
        for name in ("fp16_allreduce", "localsgd", "adaptive_localsgd", "lars", "lamb")
    ),
]


def combines(names):
    return not any(set(pair) <= set(names) for pair in REFUSED)


def subsets(*lengths):
    return [names for length in lengths for names in itertools.combinations(SWITCHES, length)]


CHAINS = [names for names in subsets(*range(len(SWITCHES))) if combines(names)]
LONGEST = [names for names in CHAINS if not any(set(names) < set(other) for other in CHAINS)]
NOT_LOCAL = ("fp16_allreduce", "gradient_merge", "amp", "recompute", "lamb")


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(WIDTH, WIDTH),
        torch.nn.LayerNorm(WIDTH),
        torch.nn.Tanh(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(WIDTH, WIDTH),
    )


def make_inner(names, weights):
    if "lamb" in names:
        return torch.optim.Adam(weights, lr=0.01, eps=1e-4)
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9)


def micro_batches(names, update, rank):
    numbers = [2 * update, 2 * update + 1][: 2 if "gradient_merge" in names else 1]
    return [(10 * number + rank, batch(number, rank, 4, WIDTH)) for number in numbers]


def make_strategy(names):
    return strategy_of(last_comm_group_size_MB=0.01, **{name: SWITCHES[name] for name in names})


def train(world, names, compiled):
    model = make_model(seed=world.rank)
    inner = make_inner(names, model.parameters())
    optimizer = fleet.distributed_optimizer(
        inner, make_strategy(names), model, max_grad_norm=0.5, group=world
    )
    assert optimizer.applied() == list(names)
    loss_fn = functools.partial(error_of, model)
    step = fleet.compile(loss_fn, model, optimizer=optimizer) if compiled else None
    for update in range(UPDATES):
        for seed, x in micro_batches(names, update, world.rank):
            torch.manual_seed(seed)
            if compiled:
                step(x)
            else:
                with optimizer.autocast():
                    loss = loss_fn(x)
                optimizer.minimize(loss)
    assert optimizer.stats().updates == UPDATES
    if compiled:
        assert (step.report().recomputed_ops > 0) == ("recompute" in names)
    return model, optimizer


def check_chain(world, names):
    model, optimizer = train(world, names, compiled=False)
    eager = state_of(model)
    program, program_optimizer = train(world, names, compiled=True)
    assert_same(state_of(program), eager)
    assert program_optimizer.stats() == optimizer.stats()

    start = make_model(seed=0)
    make_optimizer = functools.partial(make_inner, names)
    reference = Reference(start, make_optimizer, make_strategy(names), world.size, 0.5)
    for update in range(UPDATES):
        reference.train(error_of, [micro_batches(names, update, r) for r in range(world.size)])
    expected = reference.replicas[world.rank].weights
    tolerance = 5e-3 if {"amp", "fp16_allreduce"} & set(names) else 1e-4
    for ours, theirs, first in zip(model.parameters(), expected, start.parameters(), strict=True):
        error = (ours - theirs).norm() / (theirs - first).norm()
        assert error < tolerance, error

    if {"localsgd", "adaptive_localsgd"} & set(names):
        optimizer.synchronize()
    assert is_same_on_all_ranks(world, model.parameters())


@pytest.mark.parametrize("names", [*subsets(0, 1, 2), NOT_LOCAL, *LONGEST], ids="+".join)
@on_ranks(2)
def test_matches_the_reference_or_is_refused_naming_both(world, names):
    if combines(names):
        check_chain(world, names)
        return
    with pytest.raises(ValueError, match="do not combine") as refusal:
        train(world, names, compiled=False)
    assert set(names) <= set(str(refusal.value).split())


@pytest.mark.parametrize("names", [(), ("dgc",), NOT_LOCAL, *LONGEST], ids="+".join)
@on_ranks(3, 4)
def test_eager_and_program_agree_on_more_ranks(world, names):
    check_chain(world, names)
