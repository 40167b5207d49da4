"""torch.distributed.checkpoint's helpers neither change a run, nor drop the strategy's state."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)

import refleet as fleet
from harness import assert_same
from rank_pool import on_ranks, process_group
from training import batch, error_of, net, optimize, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STEPS = 6
STRATEGIES = {
    "lamb": {"lamb": {}},
    "lars": {"lars": {"lars_coeff": 0.1}},
    "merge": {"gradient_merge": {"k_steps": 2}},
    "pure float16": {
        "amp": {"use_pure_fp16": True, "init_loss_scaling": 2.0**19, "decr_ratio": 0.1}
    },
}
OPTIONS = {
    "default": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True, cpu_offload=True),
}


class Run:
    def __init__(self, switches, world=None, seed=0):
        self.model, self.world = net(seed), world
        inner = None if "lars" in switches else torch.optim.Adam(self.model.parameters())
        self.optimizer = optimize(self.model, world, inner, **switches)

    def train(self, start, stop):
        for step in range(start, stop):
            with self.optimizer.autocast():
                loss = error_of(self.model, batch(step, self.world.rank if self.world else 0))
            self.optimizer.minimize(loss)
        return self

    def state(self, options=None):
        parts = get_state_dict(self.model, self.optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))

    def outcome(self):
        return weights_of(self.model), repr(self.optimizer.stats())


def assert_resumes(switches, stops, folder, options=None, world=None):
    group = {"process_group": process_group(world)} if world else {"no_dist": True}
    expected = Run(switches, world).train(0, STEPS).outcome()
    for stop in stops:
        run, resumed = Run(switches, world).train(0, stop), Run(switches, world, seed=1)
        dcp.save(run.state(options), checkpoint_id=folder / str(stop), **group)
        assert_same(run.train(stop, STEPS).outcome(), expected, "saving changed the run")
        state = resumed.state(options)
        dcp.load(state, checkpoint_id=folder / str(stop), **group)
        set_state_dict(resumed.model, resumed.optimizer, **state, options=options)
        assert_same(resumed.train(stop, STEPS).outcome(), expected, f"from step {stop}")


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_run_resumes_bit_for_bit(name, tmp_path):
    assert_resumes(STRATEGIES[name], (0, 1, 4), tmp_path)


@pytest.mark.parametrize("options", ["flat", "full"])
@pytest.mark.parametrize("name", ["lamb", "merge"])
def test_with_the_helpers_options(name, options, tmp_path):
    assert_resumes(STRATEGIES[name], [4], tmp_path, OPTIONS[options])


def test_the_optimizer_itself_may_be_saved_and_be_loaded_before_the_model(tmp_path):
    switches = {"lamb": {}, "amp": {"use_pure_bf16": True}}
    run, resumed = Run(switches).train(0, 3), Run(switches, seed=1)
    dcp.save({"optimizer": run.optimizer}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"optimizer": resumed.optimizer}, checkpoint_id=tmp_path, no_dist=True)
    resumed.model.load_state_dict(run.model.state_dict())
    assert_same(resumed.train(3, STEPS).outcome(), run.train(3, STEPS).outcome())


def test_with_no_switch_the_state_is_a_plain_optimizers():
    run, plain = Run({}).train(0, 2), net()
    expected = torch.optim.Adam(plain.parameters())
    for step in range(2):
        error_of(plain, batch(step)).backward()
        expected.step(), expected.zero_grad()
    assert_same(run.state()["optim_state_dict"], get_optimizer_state_dict(plain, expected))


@on_ranks(2)
def test_on_two_ranks_only_a_state_that_they_share_is_taken(world, tmp_path):
    switches = STRATEGIES["lamb"] | STRATEGIES["merge"]
    assert_resumes(switches, [4], tmp_path, world=world)
    for own in (switches, {"localsgd": {"k_steps": 2}}):
        with pytest.raises(ValueError, match=r"each rank has its own.*save\(\)"):
            Run(own, world).train(0, 3).state()

    alone = Run(switches, fleet.Group())
    state = alone.state()
    dcp.load(state, checkpoint_id=tmp_path / "4", no_dist=True)
    set_state_dict(alone.model, alone.optimizer, **state)
    assert alone.optimizer.stats().updates == 2
