"""exact=False tiles losses as people write them, so that the logits never exist whole."""

import copy

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet
from allocations import allocator_peak
from devices import DEVICE, device_peak
from loss_idioms import CLASSES, IDIOMS, flat, make_batch, make_model, picked, run


def take_gradient(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    gradient = torch.cat([p.grad.cpu().double().flatten() for p in trained])
    model.zero_grad()
    return gradient


def check(idiom, shape, dtype=torch.float32, *, autocast=False, device="cpu", share=0.4):
    """Trains within a share of the logits' size, and compares with plain autograd and float64."""
    model = make_model(dtype, device)
    budget = int(share * shape[0] * shape[1] * CLASSES * dtype.itemsize)
    step = fleet.compile(
        lambda x, y: run(idiom, model, x, y, autocast), model, budget, exact=False, fallback=False
    )
    step(*make_batch(model, shape))
    model.zero_grad()
    x, y = make_batch(model, shape)
    found = []
    peak = (allocator_peak if device == "cpu" else device_peak)(lambda: found.extend(step(x, y)))
    assert peak <= budget
    gradient = take_gradient(model)

    plain = run(idiom, model, x, y, autocast)
    plain[0].backward()
    precise = copy.deepcopy(model).to("cpu", torch.float64)
    precise.zero_grad()
    truth = run(idiom, precise, x.cpu().double(), y.cpu())
    truth[0].backward()
    true_gradient, true_loss = take_gradient(precise), truth[0].item()
    assert (gradient - true_gradient).norm() <= 2 * (take_gradient(model) - true_gradient).norm()
    # By itself, the loss's error is luck.
    slack = 4 * torch.finfo(torch.bfloat16 if autocast else dtype).eps * abs(true_loss)
    assert abs(found[0].item() - true_loss) <= 2 * abs(plain[0].item() - true_loss) + slack
    torch.testing.assert_close([t.cpu() for t in found[1:]], [t.cpu() for t in plain[1:]])
    return step


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(name):
    check(IDIOMS[name], (3, 131))


COMMON = ["shifted", "classes second", "gathered", "tempered slice", "log-probabilities by row"]


@pytest.mark.parametrize("name", [*COMMON, "class weights", "binary", "siglip", "distillation"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_in_bfloat16(name, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    check(IDIOMS[name], (2, 257), dtype, autocast=autocast, share=0.45)


@pytest.mark.parametrize("name", [*COMMON, "classes second, shifted"])
@pytest.mark.parametrize("shape", [(1, 437), (17, 23)], ids=str)
def test_odd_sizes(name, shape):
    check(IDIOMS[name], shape)


@pytest.mark.device
@pytest.mark.parametrize("name", [*COMMON, "indexed", "siglip", "squared error"])
def test_on_a_device(name):
    check(IDIOMS[name], (2, 509), device=DEVICE)


@pytest.mark.parametrize("name", ["shifted", "token weights", "capped, z-loss", "clipped ratios"])
def test_a_loss_of_each_token_by_itself_computes_the_logits_once(name):
    program = check(IDIOMS[name], (3, 131)).program
    gradients = program.count("softmax_backward_data(") + program.count("cross_entropy_backward(")
    assert program.count("aten::addmm(") == 1 + gradients


@pytest.mark.parametrize(
    "idiom",
    [
        lambda z, y, teacher: flat(z[:, -1:], y[:, -1:]),
        lambda z, y, teacher: flat(z[:, 1::2], y[:, 1::2]),
        lambda z, y, teacher: flat(z[1:], y[1:]) + flat(z[0, None, :50], y[:1, :50]),
        lambda z, y, teacher: flat(z, y) + z.max() - z.mean((1, 2)).square().sum(),
        lambda z, y, teacher: -z.log_softmax(-1)[y[0] % 3, -1 - y[1] % 7, y[2]].mean(),
        lambda z, y, teacher: flat(z[..., torch.arange(0, CLASSES, 2)], y // 2),
    ],
    ids=["last token", "every second", "some samples", "all elements", "any index", "some classes"],
)
def test_slices_indices_and_reductions(idiom):
    check(idiom, (3, 130))


def test_rows_that_depend_on_their_neighbours_are_cut_between_samples():
    check(lambda z, y, teacher: (z[:, 1:] - z[:, :-1]).square().mean(), (32, 13))


@pytest.mark.parametrize(
    ("idiom", "error"),
    [
        (lambda z, y, teacher: picked(z.log_softmax(-1), y).sum(), RuntimeError),
        (lambda z, y, teacher: F.cross_entropy(z.mT, y), IndexError),
        (IDIOMS["indexed"], IndexError),
    ],
    ids=["gather", "classes second", "indexed"],
)
def test_a_label_out_of_range_raises_what_torch_does(idiom, error):
    model = make_model()
    step = fleet.compile(lambda x, y: run(idiom, model, x, y), model, "600KB", exact=False)
    x, y = make_batch(model, (3, 131))
    for _ in range(2):
        step(x, y)
    y[2, 100] = CLASSES
    with pytest.raises(error, match="out of bounds"):
        step(x, y)


@pytest.mark.parametrize(
    ("idiom", "reason"),
    [
        (
            lambda z, y, teacher: z.median(-1).values.sum(),
            r"aten::median.dim \(.*\) cannot be tiled",
        ),
        (lambda z, y, teacher: z.cumsum(1).sin().sum(), r"aten::cumsum \(.*\) cannot be cut"),
        (lambda z, y, teacher: z.diff(dim=1).sin().sum(), r"aten::sub.Tensor \(.*\) cannot be cut"),
    ],
    ids=["median", "cumsum", "diff"],
)
def test_the_error_names_the_op_that_stops_tiling(idiom, reason):
    model = make_model()
    step = fleet.compile(lambda x, y: run(idiom, model, x, y), model, "600KB", exact=False)
    with pytest.raises(fleet.BudgetError, match=f"stays whole, because {reason}"):
        step(*make_batch(model, (1, 437)))
