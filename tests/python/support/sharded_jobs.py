"""What the tests of sharding share."""

import functools

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import refleet as fleet
from limited_jobs import OPTIMIZERS, Job
from rank_pool import process_group
from training import optimize

SMALL = Job(width=16, depth=3, rows=16)
KINDS = OPTIMIZERS | {
    "adam": functools.partial(torch.optim.Adam, eps=1e-4),
    "plain sgd": functools.partial(torch.optim.SGD, lr=1, momentum=0.9),
    "adagrad": functools.partial(torch.optim.Adagrad, eps=1e-4),
}
MIXES = {
    "adamw": ("foreach", {}),
    "fused, clipped and merged": (
        "fused",
        {"max_grad_norm": 0.1, "gradient_merge": {"k_steps": 2}},
    ),
    "sgd in float16": ("sgd", {"amp": {"init_loss_scaling": 2.0**30, "decr_ratio": 2.0**-10}}),
    "masters": ("adamw", {"amp": {"use_pure_bf16": True}}),
    "adafactor": ("adafactor", {}),
    "adagrad": ("adagrad", {}),
    "lars": ("plain sgd", {"lars": True}),
    "lamb": ("adam", {"lamb": True}),
    "checkpoints": ("nesterov", {"recompute": {"checkpoints": ["layers.0", "layers.1"]}}),
}


def shards(degree, stage=1, **more):
    """No stage stands for plain data parallelism."""
    return {"sharding": {"sharding_degree": degree, "stage": stage, **more}} if stage else {}


def start(world, kind, job=SMALL, **settings):
    model = job.make_model().to(job.device)
    return model, optimize(model, world, KINDS[kind](model.parameters()), **settings)


def sharded_by_hand(model, world, blocks, device="cpu", **options):
    mesh = DeviceMesh.from_group(process_group(world), device)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def whole_weights(model):
    return {name: whole(weight) for name, weight in model.named_parameters()}


def train(world, model, optimizer, numbers, compiles=False, job=SMALL):
    step = compiles and fleet.compile(model, model, optimizer=optimizer, fallback=False)
    for number in numbers:
        tokens = job.batch(10 * number + world.rank)
        if step:
            step(tokens)
            continue
        with optimizer.autocast():
            loss = model(tokens)
        optimizer.minimize(loss)
    return whole_weights(model), optimizer.stats().grad_norm


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=tolerance)
