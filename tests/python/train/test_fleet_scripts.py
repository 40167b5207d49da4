"""Scripts in the shapes that Fleet's users write, against one process on the joined batch."""

import contextlib
import copy
import itertools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import refleet as fleet
from rank_pool import run_in_new_processes
from refleet.utils import recompute
from refleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from sharded_jobs import whole_weights
from training import batch, error_of, net, optimize, strategy_of


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def own_batch(number):
    return batch(number, fleet.worker_index())


def assert_trained_as_one(model, clips=False):
    """Three updates, each on the mean loss of two batches of every worker's."""
    plain = net()
    optimizer = sgd(plain)
    for number in range(0, 6, 2):
        for part in (number, number + 1):
            joined = torch.cat([batch(part, rank) for rank in range(fleet.worker_num())])
            (error_of(plain, joined) / 2).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(whole_weights(model), whole_weights(plain))


def eager_script(strategy, wraps_optimizer, reduces_by_hand, syncs_each_backward=False):
    fleet.init(is_collective=True, strategy=strategy)
    model = fleet.distributed_model(net(seed=fleet.worker_index()))
    optimizer = fleet.distributed_optimizer(sgd(model)) if wraps_optimizer else sgd(model)
    for number in range(6):
        is_last = number % 2 == 1
        syncs = syncs_each_backward or (is_last and not reduces_by_hand)
        with contextlib.nullcontext() if syncs else model.no_sync():
            x = own_batch(number)
            output = recompute(model, x) if reduces_by_hand else model(x)
            ((output - x.roll(1, -1)).square().mean() / 2).backward()
        if is_last:
            if reduces_by_hand:
                fused_allreduce_gradients(list(model.parameters()), None)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.clear_grad() if wraps_optimizer else optimizer.zero_grad()
    assert_trained_as_one(model, clips=True)
    return model, optimizer


def smallest_degree():
    return 3 if fleet.worker_num() == 3 else 2


def scaler_script(level):
    fleet.init(fleet.PaddleCloudRoleMaker(is_collective=True), strategy=fleet.DistributedStrategy())
    model, scaler = net(), torch.amp.GradScaler("cpu")
    if level:
        fleet.init(strategy=strategy_of(hybrid_configs={"sharding_degree": smallest_degree()}))
        group = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
        model, optimizer, scaler = fleet.group_sharded_parallel(
            model, sgd(model), level, scaler, group
        )
    else:
        optimizer = fleet.distributed_optimizer(sgd(model))
        model, scaler = fleet.distributed_model(model), fleet.distributed_scaler(scaler)
    for number in (0, None, 2, 4):
        x = own_batch(0) / fleet.worker_index() if number is None else own_batch(number)
        loss = (error_of(model, x) + error_of(model, own_batch((number or 0) + 1))) / 2
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    assert scaler.get_scale() == 2**15
    assert_trained_as_one(model)


def static_script(compiles, stage):
    strategy = fleet.DistributedStrategy()
    strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": 2}
    strategy.sharding, strategy.sharding_configs = True, {"sharding_degree": fleet.worker_num()}
    strategy.sharding_configs = {"stage": stage}
    model = fleet.distributed_model(net())
    optimizer = fleet.distributed_optimizer(sgd(model), strategy=strategy)
    step = fleet.compile(lambda x: error_of(model, x), model, optimizer=optimizer, fallback=False)
    for number, x in enumerate(map(own_batch, range(6))):
        if number == 1:
            # Neither of these is a micro-batch until step().
            error_of(model, -x).backward()
            optimizer.clear_grad()
        step(x) if compiles else optimizer.minimize(error_of(model, x))
    assert_trained_as_one(model)


def unusual_backwards(wraps_optimizer):
    """An output that is changed in place, `inputs=`, and a loss that never calls the model."""
    fleet.init(strategy=fleet.DistributedStrategy())
    model = fleet.distributed_model(net())
    optimizer = fleet.distributed_optimizer(sgd(model)) if wraps_optimizer else sgd(model)
    for number in range(0, 6, 2):
        x = own_batch(number)[None]
        loss = model(x).sub_(x.roll(1, -1)).square().mean() / 2
        loss.backward(inputs=list(model.parameters()))
        with model.no_sync():
            called = model if wraps_optimizer else model.forward
            (error_of(called, own_batch(number + 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_trained_as_one(model)


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
        return x


def reentrant_script():
    """Each checkpoint has a backward of its own, and only the outermost may reduce."""
    fleet.init(strategy=fleet.DistributedStrategy())
    model = fleet.distributed_model(Checkpointed(*net()))
    optimizer = fleet.distributed_optimizer(sgd(model))
    for number in range(6):
        (error_of(model, own_batch(number)) / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_as_one(model)
    assert optimizer.stats().bytes_sent < 6 * 1.2 * sum(each.nbytes for each in model.parameters())


def run_scripts(world):
    workers = world.size
    for degree in {1, workers // 2, workers}:
        strategy = strategy_of(hybrid_configs={"sharding_degree": degree})
        for wraps_optimizer in (False, True):
            eager_script(strategy, wraps_optimizer, reduces_by_hand=True)
            eager_script(strategy, wraps_optimizer, False, syncs_each_backward=True)
            model, optimizer = eager_script(strategy, wraps_optimizer, reduces_by_hand=False)
        assert ("sharding" in optimizer.applied()) == (degree > 1)
        # Three all-reduces, and at most all the weights after each.
        weights = sum(weight.nbytes for weight in model.parameters())
        assert optimizer.stats().bytes_sent < 3 * weights * (1.2 + (degree > 1) / degree)
        groups = fleet.get_hybrid_communicate_group()
        for group in (groups.get_data_parallel_group(), groups.get_sharding_parallel_group()):
            assert group.all_gather(torch.tensor(world.rank)).tolist() == group.ranks
        place = groups.get_data_parallel_rank(), groups.get_sharding_parallel_rank()
        assert (
            groups.topology().get_dim("data") * degree == groups.topology().world_size() == workers
        )
        assert place == divmod(groups.get_global_rank(), degree)
    for level in (None, "os", "os_g", "p_g_os"):
        scaler_script(level)
    for stage in (2, 3):
        sharding = {"sharding_degree": smallest_degree(), "stage": stage}
        for by_hand in (False, True):
            eager_script(strategy_of(sharding=sharding), True, by_hand)
    for compiles, stage in itertools.product((False, True), (1, 2)):
        static_script(compiles, stage)
    for wraps_optimizer in (False, True):
        unusual_backwards(wraps_optimizer)
    reentrant_script()
    fleet.barrier_worker()
    assert fleet.is_first_worker() == (world.rank == 0)

    model = fleet.distributed_model(net())
    if fleet.is_first_worker():
        error_of(pickle.loads(pickle.dumps(model)), batch(0)).backward()
        torch.autograd.grad(error_of(model, batch(0)), model[0].weight)
    with pytest.raises(ValueError, match="give an optimizer of all its weights"):
        fleet.compile(lambda x: error_of(model, x), model)(batch(0))
    with pytest.raises(ValueError, match=f"but the job has {workers}"):
        fleet.init(strategy=strategy_of(hybrid_configs={"dp_degree": 8}))
    with pytest.raises(ValueError, match="models differ"):
        fleet.distributed_model(net(width=4 + world.rank))


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_scripts_give_the_weights_of_one_process(workers):
    run_in_new_processes(run_scripts, workers)


def test_a_lone_worker_runs_the_same_script():
    model = fleet.distributed_model(net())
    assert list(model.state_dict()) == list(net().state_dict())
    with copy.deepcopy(model).no_sync():
        error_of(model, batch(0)).backward()
    fused_allreduce_gradients(model.parameters(), fleet.get_hybrid_communicate_group())
    assert (fleet.worker_index(), fleet.worker_num(), fleet.local_rank()) == (0, 1, 0)


def test_what_is_not_offered_is_refused_by_name():
    with pytest.raises(ValueError, match="parameter servers"):
        fleet.init(fleet.PaddleCloudRoleMaker())
    with pytest.raises(AttributeError, match=r"Fleet's PipelineLayer.*distributed\.pipelining"):
        fleet.PipelineLayer  # noqa: B018
    with pytest.raises(ValueError, match=r"torch\.distributed\.tensor\.parallel"):
        strategy_of(hybrid_configs={"mp_degree": 2})
    assert not hasattr(fleet, "init_server") and not hasattr(fleet, "no_such_name")


def test_amp_settings_as_scripts_write_them():
    settings = {
        "custom_white_list": {"softmax", "gelu", "fused_softmax_mask_upper_triangle"},
        "custom_black_list": ["reduce_sum", "c_softmax_with_cross_entropy", "fused_attention"],
        "use_pure_fp16": 0,
        "init_loss_scaling": 32768,
    }
    strategy = strategy_of(amp=settings)
    strategy.amp_configs = {"custom_black_list": None, "use_dynamic_loss_scaling": 1}
    assert strategy.amp_configs.custom_black_list == settings["custom_black_list"]
    assert strategy.amp_configs.use_pure_fp16 is False
    with pytest.warns(RuntimeWarning, match="ignore Paddle's fused_attention"):
        optimizer = optimize(net(), amp=strategy.amp_configs.copy())
    with optimizer.autocast():
        assert torch.ones(2).softmax(0).dtype == torch.float16
        assert torch.ones(2).half().sum().dtype == torch.float32
    with pytest.raises(ValueError, match="which is no op"):
        optimize(net(), amp={"custom_white_list": {"fused_atention"}})
