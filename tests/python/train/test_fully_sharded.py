"""Sharding's stage 3, and the strategies on a model that the user has put under FSDP2."""

import pytest
import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_norm_

import refleet as fleet
from architectures import DECODER
from harness import assert_same
from rank_pool import on_ranks
from sharded_jobs import (
    KINDS,
    MIXES,
    SMALL,
    assert_close,
    sharded_by_hand,
    shards,
    start,
    train,
    whole,
    whole_weights,
)
from training import batch, error_of, net, optimize, weights_of


@pytest.mark.parametrize("mix", sorted(MIXES.keys() - {"adafactor"}))
@on_ranks(3)
def test_it_follows_data_parallelism(world, mix):
    kind, settings = MIXES[mix]
    expected = train(world, *start(world, kind, **settings), range(6))
    model, optimizer = start(world, kind, **settings, **shards(3, 3))
    found = train(world, model, optimizer, range(6))
    if mix == "masters":
        expected = {name: each.float() for name, each in expected[0].items()}, expected[1]
    assert_close(found[0], expected[0], 0.03 if "amp" in settings else 2e-4)
    assert found[1] == pytest.approx(expected[1], rel=0.03 if "amp" in settings else 1e-4)
    assert all(isinstance(block, FSDPModule) for block in (model, *model.layers))
    assert "sharding" in optimizer.applied()


@on_ranks(2)
def test_a_model_that_is_sharded_already_has_the_bits_of_plain_fsdp2(world):
    def make():
        model = SMALL.make_model()
        sharded_by_hand(model, world, model.layers)
        return model, KINDS["adamw"](model.parameters())

    plain, inner = make()
    for number in range(3):
        SMALL.plain_update(plain, inner, [10 * number + world.rank])
    model, inner = make()
    optimizer = optimize(model, world, inner, recompute={"memory_budget": "min"})
    assert_same(train(world, model, optimizer, range(3))[0], whole_weights(plain))
    assert optimizer.report().recomputed_ops > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(2)
def test_half_precision_weights_have_the_bits_of_plain_fsdp2(world, dtype, tmp_path):
    def make():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**DECODER, use_cache=False)
        return transformers.LlamaForCausalLM(config).to(dtype)

    def loss_of(model, number):
        torch.manual_seed(2 * number + world.rank)
        tokens = torch.randint(model.config.vocab_size, (2, 9 + number + world.rank))
        return model(input_ids=tokens, labels=tokens).loss

    plain = make()
    sharded_by_hand(plain, world, plain.model.layers)
    reference = KINDS["adam"](plain.parameters())
    for number in range(3):
        loss_of(plain, number).backward()
        gradients = [whole(weight.grad).float().flatten() for weight in plain.parameters()]
        reference.step()
        reference.zero_grad()

        model = make()
        optimizer = optimize(model, world, KINDS["adam"](model.parameters()), **shards(2, 3))
        if number > 0:
            fleet.load(tmp_path, model, optimizer)
        optimizer.minimize(loss_of(model, number))
        fleet.save(tmp_path, model, optimizer)
        assert_same(whole_weights(model), whole_weights(plain))
        norm = torch.cat(gradients).norm().item()
        assert optimizer.stats().grad_norm == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("mix", ["fused, clipped and merged", "lars", "lamb"])
@on_ranks(2)
def test_the_switches_take_bfloat16_shards(world, mix):
    def run(stage):
        (kind, settings), model = MIXES[mix], SMALL.make_model().bfloat16()
        inner = KINDS[kind](model.parameters())
        optimizer = optimize(model, world, inner, **settings, **shards(2, stage))
        return train(world, model, optimizer, range(4))

    torch.testing.assert_close(run(3), run(0), rtol=0.02, atol=0.004)


@pytest.mark.parametrize("way", ["weights", "plain", "no sync"])
@on_ranks(2)
def test_gradient_merge_weighs_the_micro_batches(world, way):
    def run(stage):
        model = net()
        optimizer = optimize(model, world, gradient_merge={"k_steps": 2}, **shards(2, stage))
        for number in range(5):
            if way == "no sync" and stage:
                model.set_requires_gradient_sync(number % 2 == 1 or number == 4)
            loss = error_of(model, batch(number, world.rank))
            optimizer.backward(loss, number + world.rank) if way == "weights" else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.flush()
        optimizer.synchronize()
        return whole_weights(model)

    assert_close(run(3), run(0))


@on_ranks(2)
def test_refusals_leave_the_model_as_it_was(world):
    model = net(seed=world.rank)
    before, outside = weights_of(model), torch.nn.Parameter(torch.ones(2))
    for settings, message in [
        ({"fp16_allreduce": True}, "fp16_allreduce does not work under FSDP2"),
        ({"recompute": {"memory_limit": "1GiB"}}, "memory_limit does not work"),
        ({"lamb": True}, "lamb takes its settings from Adam"),
        ({"inner": torch.optim.SGD([outside, *model.parameters()])}, "pass them as model="),
    ]:
        with pytest.raises(ValueError, match=message):
            optimize(model, world, **settings, **shards(2, 3))
    assert_same(weights_of(model), before)

    sharded_by_hand(model[0], world, [])
    with pytest.raises(ValueError, match="only some of the optimizer's parameters"):
        optimize(model, world)
    sharded_by_hand(model, world, [])
    for settings, message in [
        (shards(2, 2), "stage 2 does not work"),
        ({"localsgd": True}, "localsgd does not work"),
        ({"amp": {"use_pure_bf16": True}}, "MixedPrecisionPolicy"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimize(model, world, **settings)
    with pytest.raises(ValueError, match="memory limits do not support FSDP"):
        fleet.attach(model, memory_limit="1GiB")


@on_ranks(4)
def test_replicas_are_refused_in_a_group_that_cannot_be_split(world):
    model = net(seed=world.rank)
    with pytest.raises(ValueError, match="replicas only in the group of init"):
        optimize(model, world, **shards(2, 3))
    assert_same(weights_of(model), weights_of(net(seed=world.rank)))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def forward(self, x):
        return (self.second if torch.distributed.get_rank() else self.first)(x)


@pytest.mark.parametrize("amp", [False, {"use_pure_bf16": True}])
@on_ranks(2)
def test_experts_batch_norm_and_in_place_activations(world, amp):
    def run(stage):
        torch.manual_seed(0)
        layers = [Experts(), torch.nn.BatchNorm1d(4), torch.nn.Linear(16, 16)]
        model = torch.nn.Sequential(*layers, torch.nn.ReLU(inplace=True), torch.nn.Linear(16, 16))
        optimizer = optimize(model, world, amp=amp, **shards(2, stage))
        for number in range(2):
            with optimizer.autocast():
                loss = error_of(model, batch(number, world.rank).view(2, 4, 16))
            optimizer.minimize(loss)
        return {name: weight.float() for name, weight in whole_weights(model).items()}

    assert_close(run(3), run(0), 0.01 if amp else 2e-5)


@on_ranks(2)
def test_training_goes_on_after_a_failed_backward_and_a_nan_of_weight_0(world):
    def run(has_faults):
        model = SMALL.make_model()
        optimizer = optimize(model, world, **shards(2, 3))
        if has_faults:
            failing = model.layers[1].register_full_backward_pre_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                optimizer.minimize(model(SMALL.batch(0)))
            failing.remove()
            assert not optimizer.minimize(model(SMALL.batch(0)) / world.rank, weight=world.rank)
            assert not optimizer.minimize(model(SMALL.batch(0)), weight=0)
        for number in range(2):
            torch.manual_seed(number)
            optimizer.backward(model(SMALL.batch(number + world.rank)))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert not optimizer.flush()
        return whole_weights(model)

    assert_same(run(has_faults=True), run(has_faults=False))


@on_ranks(2)
def test_ranks_that_call_different_blocks_are_refused(world):
    class Heads(torch.nn.ModuleList):
        def forward(self, x):
            return self[world.rank](x)

    model = Heads(torch.nn.Linear(16, 16) for _ in range(2))
    with pytest.raises(ValueError, match="trains only some"):
        optimize(model, world, torch.optim.SGD(model[0].parameters()), **shards(2, 3))
    optimizer = optimize(model, world, **shards(2, 3))
    before = whole_weights(model)
    with pytest.raises(RuntimeError, match="called different blocks"):
        optimizer.minimize(error_of(model, batch(0)))
    assert_same(whole_weights(model), before)


@pytest.mark.parametrize("has_gradients", [False, True])
@on_ranks(2)
def test_a_forward_with_no_backward_leaves_no_old_weights(world, has_gradients):
    def run(stage):
        model, seen = SMALL.make_model(), []
        optimizer = optimize(model, world, **shards(2, stage))
        for number in range(3):
            seen.append(model(SMALL.batch(number + world.rank)))
            optimizer.backward(seen[-1])
            with torch.set_grad_enabled(has_gradients):
                model(SMALL.batch(9))
            if not has_gradients:
                clip_grad_norm_(model.parameters(), 0.05)
                model.embedding.requires_grad_(number != 0)
            optimizer.step()
            optimizer.zero_grad()
        return whole_weights(model), seen

    assert_close(run(3), run(0))


@pytest.mark.parametrize("by_hand", [False, True])
@on_ranks(2)
def test_training_goes_on_after_a_failed_plain_backward(world, by_hand):
    def run(fails):
        model = torch.nn.Sequential(*(net(seed) for seed in range(3)))
        if by_hand:
            sharded_by_hand(model, world, model[:2])
        optimizer = optimize(model, world, **shards(2, 0 if by_hand else 3))
        if fails:
            failing = model[1][2].register_full_backward_pre_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                error_of(model, batch(7)).backward()
            failing.remove()
            optimizer.zero_grad()
        for number in range(3):
            error_of(model, batch(number, world.rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole_weights(model)

    assert_same(run(fails=True), run(fails=False))


@on_ranks(2)
def test_gradients_that_fsdp2_still_holds_are_never_left_out(world, tmp_path):
    def run(stage):
        model = net()
        optimizer = optimize(model, world, gradient_merge={"k_steps": 2}, **shards(2, stage))
        for number in range(2):
            if stage:
                model.set_requires_gradient_sync(number == 1)
            optimizer.minimize(error_of(model, batch(number, world.rank)))
            for early in (optimizer.flush, lambda: fleet.save(tmp_path, model, optimizer)):
                if stage and number == 0:
                    with pytest.raises(RuntimeError, match="told not to reduce"):
                        early()
        return whole_weights(model)

    assert_close(run(3), run(0))


class Prompt(torch.nn.Linear):
    def forward(self, x):
        return self.bias, self.weight.unbind(), {"view": super().forward(x[None])[0]}


class Prompted(torch.nn.ModuleList):
    def forward(self, x):
        for block in self:
            bias, rows, named = block(x)
            x = named["view"].add_(x).tanh() * rows[1] + bias
        return x


@on_ranks(2)
def test_a_block_may_return_its_weights_and_views(world):
    def run(stage):
        torch.manual_seed(0)
        model = Prompted(Prompt(16, 16) for _ in range(2))
        optimizer = optimize(model, world, **shards(2, stage))
        for number in range(2):
            optimizer.minimize(error_of(model, batch(number, world.rank)))
        return whole_weights(model)

    assert_close(run(3), run(0))


@on_ranks(2)
def test_what_fsdp2_would_drop_or_fail_on_is_refused_at_set_up(world):
    def with_odd_state(model):
        inner = KINDS["sgd"](model.parameters())
        inner.state[model.embedding.weight]["rows"] = torch.ones(3)
        return inner

    for change, message in [
        (lambda model: model.embedding.weight.register_hook(torch.neg), "the hooks of 'embedding"),
        (lambda model: setattr(model.embedding, "max_norm", 1), "has a max_norm"),
        (lambda model: setattr(model.embedding, "sparse", True), "is sparse"),
        (lambda model: next(model.layers[0].children()).double(), "several dtypes"),
        (lambda model: torch.optim.Rprop(model.parameters()), "Rprop"),
        (lambda model: transformers.Adafactor(model.parameters()), "Adafactor"),
        (with_odd_state, "not shaped like that weight"),
        (lambda model: sharded_by_hand(model.layers[0].requires_grad_(False), world, []), "FSDP"),
    ]:
        model = SMALL.make_model()
        made = change(model)
        inner = (
            made if isinstance(made, torch.optim.Optimizer) else KINDS["sgd"](model.parameters())
        )
        with pytest.raises(ValueError, match=message):
            optimize(model, world, inner, **shards(2, 3))
        assert list(map(id, inner.param_groups[0]["params"])) == list(map(id, model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(2)
def test_only_the_optimizers_weights_get_masters_even_if_they_start_frozen(world, dtype):
    def run(stage):
        model = torch.nn.Sequential(net(), net(1)).to(dtype).requires_grad_(False)
        trained = torch.nn.ModuleList([model[0][3].requires_grad_(), model[1][3]])
        inner = torch.optim.SGD(trained.parameters(), lr=0.1)
        optimizer = optimize(model, world, inner, amp={"use_pure_bf16": True}, **shards(2, stage))
        # As a reference pass does, for which PEFT switches the adapters off.
        trained.requires_grad_(False)
        with torch.no_grad(), optimizer.autocast():
            model(batch(0))
        trained.requires_grad_()
        for number in range(2):
            with optimizer.autocast():
                loss = error_of(model, batch(number, world.rank).bfloat16())
            optimizer.minimize(loss)
        assert model[1][0].weight.dtype == torch.bfloat16
        if stage:
            with pytest.raises(ValueError, match="give it to the optimizer from the start"):
                optimizer.add_param_group({"params": model[1][0].weight.requires_grad_()})
        return {name: weight.float() for name, weight in whole_weights(model).items()}

    assert_close(run(3), run(0), 0.002)


@on_ranks(2)
def test_a_sharded_model_may_be_moved_only_to_where_it_is(world):
    def run(moves):
        model, optimizer = start(world, "adamw", **shards(2, 3))
        if moves:
            assert model.to("cpu").float() is model
            with pytest.raises(RuntimeError, match="before you make the optimizer"):
                model.double()
        return train(world, model, optimizer, range(2))

    assert_same(run(moves=True), run(moves=False))
