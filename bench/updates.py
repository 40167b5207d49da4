"""Times one optimizer update of 25 million parameters. Prints the seconds as JSON."""

import json
import sys
import time

import torch

import refleet

WARM_STEPS = 2


def _resnet50_shapes() -> list[tuple[int, ...]]:
    convolutions = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    norms = [shape[:1] for shape in convolutions] * 2
    return [*convolutions, *norms, (1000, channels), (1000,)]


def _gpt_shapes() -> list[tuple[int, ...]]:
    width = 512
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*linears, *(shape[:1] for shape in linears), *[(width,)] * 4]
    return [(12288, width), (512, width), *block * 6, (width,), (width,)]


SHAPES = {"resnet50": _resnet50_shapes(), "gpt": _gpt_shapes()}


def update_times(model: str, rounds: int) -> dict[str, list[float]]:
    """Times the updates. Each round runs every optimizer once, and starts with a different one."""
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in SHAPES[model]]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizers = [
        ("adam", torch.optim.Adam(weights, fused=True)),
        ("lars", refleet.Lars(weights, lr=0.1)),
        ("lamb", refleet.Lamb(weights)),
    ]
    seconds: dict[str, list[float]] = {name: [] for name, _ in optimizers}
    for number in range(-WARM_STEPS, rounds):
        first = number % len(optimizers)
        for name, optimizer in optimizers[first:] + optimizers[:first]:
            start = time.perf_counter()
            optimizer.step()
            if number >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    print(json.dumps({model: update_times(model, int(sys.argv[1])) for model in SHAPES}))
