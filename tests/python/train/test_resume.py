"""A run that is stopped and resumed equals an unbroken one, bit for bit."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch

import refleet as fleet
from devices import DEVICE
from harness import assert_same, state_of, threads
from paths import FIXTURES
from rank_pool import on_ranks, process_group, run_in_new_processes
from resumable import ALONE, STEPS, STRATEGIES, WIDTH, Run
from training import Vector, optimize

FIXTURE = FIXTURES / "state_format_1"

pytestmark = pytest.mark.usefixtures("no_rng_streams_left")


def outcome_file(world, folder):
    return folder / f"outcome {world.rank if world else 0}"


def save_at_every_step(world, names, root):
    """Leaves the states in root/STRATEGY/STEP, and the unbroken run's outcome beside them."""
    for name in names:
        run = Run(name, world)
        for stop in range(STEPS):
            run.train(stop).save(root / name / str(stop))
        expected = run.train().outcome()
        assert name != "merge, amp, lamb" or run.optimizer.stats().skipped_steps > 0
        assert_same(Run(name, world).train().outcome(), expected, "saving changed the run")
        outcome_file(world, root / name).write_bytes(pickle.dumps(expected))


def resume_from_every_step(world, names, root):
    for name, stop in itertools.product(names, range(STEPS)):
        found = Run(name, world, seed=1).load(root / name / str(stop)).train().outcome()
        expected = pickle.loads(outcome_file(world, root / name).read_bytes())
        assert_same(found, expected, f"{name}, from step {stop}")


def test_from_every_step_in_a_new_process(tmp_path):
    with threads(1):
        save_at_every_step(None, ALONE, tmp_path)
    run_in_new_processes(resume_from_every_step, names=ALONE, root=tmp_path)


def test_from_every_step_in_two_new_processes(tmp_path):
    for half in (save_at_every_step, resume_from_every_step):
        run_in_new_processes(half, 2, names=list(STRATEGIES), root=tmp_path)


@pytest.mark.parametrize("name", ["merge, amp, lamb", "pure float16"])
def test_state_dict_alone(name, tmp_path):
    run, other = Run(name).train(7), Run(name, seed=1)
    torch.save(run.optimizer.state_dict(), tmp_path / "optimizer.pt")
    other.optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
    other.model.load_state_dict(run.model.state_dict())
    for each in (run, other):
        torch.manual_seed(5)
        for _ in range(3):
            each.step(1, torch.randn(each.rows, WIDTH))
    assert_same(other.model.state_dict(), run.model.state_dict())


def test_recomputation_may_be_switched_between_runs(tmp_path, monkeypatch):
    run = Run("budget").train(3)
    run.save(tmp_path)
    expected = run.train().outcome()
    monkeypatch.setitem(STRATEGIES, "merge", {"gradient_merge": {"k_steps": 2}})
    switched = Run("merge", seed=1)
    switched.rows = run.rows
    assert_same(switched.load(tmp_path).train().outcome(), expected)


@on_ranks(2)
def test_one_ranks_failure_is_every_ranks(world, tmp_path):
    run = Run("dgc", world).train(4)
    run.save(tmp_path)
    saved = (tmp_path / "state.safetensors").read_bytes()
    run.train(5)
    with pytest.raises((TypeError, RuntimeError), match=r"extra\['bad'\]"):
        fleet.save(tmp_path, run.model, run.optimizer, {"bad": object() if world.rank else 0})
    assert (tmp_path / "state.safetensors").read_bytes() == saved
    before = copy.deepcopy((state_of(run.model), run.optimizer.state_dict()))
    with pytest.raises((ValueError, RuntimeError), match="there is no file"):
        run.load(tmp_path / "elsewhere" if world.rank else tmp_path)
    assert_same((state_of(run.model), run.optimizer.state_dict()), before)

    warnings.filterwarnings("ignore", "dgc is inactive")
    alone = Run("dgc", fleet.Group())
    with pytest.raises(ValueError, match="saved by 2 ranks, and this job has 1"):
        alone.load(tmp_path)
    assert fleet.load(tmp_path, alone.model)["done"] == 4
    fleet.get_rng_state_tracker().reset()


def fixture_run():
    model = torch.nn.Linear(2, 1)
    strategy = fleet.DistributedStrategy()
    strategy.lars = strategy.gradient_merge = True
    strategy.gradient_merge_configs = {"k_steps": 2}
    strategy.lars_configs = {"lars_weight_decay": 0}
    inner = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    return model, fleet.distributed_optimizer(inner, strategy, model)


def test_format_1_still_loads():
    """It was saved from zero weights, after the gradients [2, 4], [4, 8] and [6, 2]."""
    model, optimizer = fixture_run()
    assert fleet.load(FIXTURE, model, optimizer) == {"note": "format 1", "sizes": (1, 2.5)}
    assert model.weight.tolist() == [[-3, -6]]
    optimizer.minimize(model(torch.tensor([2.0, 2.0])).sum())
    assert model.weight.tolist() == [[-3 - 1.5 - 4, -6 - 3 - 2]]


def fused_channels_last():
    model = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def state_of_another_dtype():
    model = torch.nn.Conv2d(3, 5, 3).double()
    return model, torch.optim.NAdam(model.parameters())


def unfrozen_after_wrapping():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Conv2d(5, 5, 3))
    model[0].requires_grad_(False)
    optimizer = optimize(model, max_grad_norm=0.1, lars={})
    return model.requires_grad_(), optimizer


def buffers_that_resize():
    observer = torch.ao.quantization.PerChannelMinMaxObserver(1)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), observer)
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [fused_channels_last, state_of_another_dtype, unfrozen_after_wrapping, buffers_that_resize],
)
def test_other_models_and_optimizers(make, tmp_path):
    def train(model, optimizer):
        for _ in range(3):
            model(torch.randn(2, 3, 8, 8, dtype=next(model.parameters()).dtype)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model)

    model, optimizer = make()
    train(model, optimizer)
    fleet.save(tmp_path, torch.compile(model), optimizer)
    expected = train(model, optimizer)
    model, optimizer = make()
    fleet.load(tmp_path, model, optimizer)
    assert_same(train(model, optimizer), expected)


def test_parameters_in_another_order_are_refused(tmp_path):
    model = torch.nn.ParameterList([torch.ones(2), torch.ones(2)])
    fleet.save(tmp_path, model, torch.optim.Adam(list(model)))
    with pytest.raises(ValueError, match=r"`group 0: 0\[2\]` where this one has `group 0: 1"):
        fleet.load(tmp_path, model, torch.optim.Adam(list(model)[::-1]))


def test_parameters_outside_the_model_are_saved(tmp_path):
    def make(value):
        model, temperature = torch.nn.Linear(2, 2), torch.tensor(value, requires_grad=True)
        return temperature, model, torch.optim.Adam([*model.parameters(), temperature])

    fleet.save(tmp_path, *make(0.07)[1:])
    temperature, *others = make(1.0)
    fleet.load(tmp_path, *others)
    assert temperature == 0.07


def test_parameters_of_one_name_keep_their_own_state():
    def make():
        twins = [Vector([1.0, 2.0]) for _ in range(2)]
        inner = torch.optim.Adam([{"params": each.named_parameters()} for each in twins])
        return twins, optimize(None, inner=inner, gradient_merge={"k_steps": 2})

    (first, second), optimizer = make()
    optimizer.minimize(first(1.0) + second(-1.0))
    (first, second), resumed = make()
    resumed.load_state_dict(optimizer.state_dict())
    resumed.minimize(first(0.0) + second(0.0))
    assert first.weight[0] < 1 < second.weight[0]


@pytest.mark.parametrize("name", ["localsgd", "merge, amp, lamb"])
@on_ranks(2)
def test_ranks_out_of_step_cannot_save_but_can_load(world, name, tmp_path):
    run = Run(name, world).train(4)
    run.save(tmp_path)
    # Neither takes a collective: one is accumulating gradients, the other is between averages.
    run.train(4 + world.rank)
    with pytest.raises(RuntimeError, match="out of step"):
        fleet.save(tmp_path, run.model, run.optimizer, group=world)
    assert run.load(tmp_path).train().done == STEPS
    fleet.get_rng_state_tracker().reset()


def group_for(device, world):
    """`world` with a backend for only this device, as init_process_group("nccl") makes it."""
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), world.rank, world.size)
    backend = process_group(world)._get_backend(torch.device(device))
    group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
    return group


@pytest.mark.device
@on_ranks(2)
def test_a_group_with_no_backend_for_the_cpu(world, tmp_path):
    group = group_for(DEVICE, world)
    for device in (DEVICE, "cpu"):
        model, other = (Vector([value]).to(device) for value in (1.0, 2.0))
        fleet.save(tmp_path, model, group=group)
        fleet.load(tmp_path, other)
        assert other.weight.item() == 1
        optimizer = torch.optim.Adam(model.parameters())
        fleet.save(tmp_path, model, optimizer, {"rank": world.rank}, group=group)
        assert fleet.load(tmp_path, model, optimizer, group=group) == {"rank": world.rank}
