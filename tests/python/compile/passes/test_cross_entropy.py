"""The CPU's cross-entropy, which tiles compute straight from their logits, against torch's."""

import pytest
import torch
import torch.nn.functional as F

import refleet as fleet

IGNORED = -100


def check(logits, target, weight=None):
    wide = logits.double().requires_grad_()
    rows = F.cross_entropy(
        wide, target, weight if weight is None else weight.double(), reduction="none"
    )
    scales = torch.randn(len(target))
    rows.backward(scales.double())
    ops, unused = torch.ops.refleet, torch.zeros(())
    found = ops.cross_entropy(logits, target, weight, IGNORED, torch.float32)
    torch.testing.assert_close(found, rows.float(), equal_nan=True)
    ops.cross_entropy_backward.out(scales, logits, target, weight, 0, IGNORED, unused, out=logits)
    torch.testing.assert_close(logits, wide.grad.to(logits.dtype), equal_nan=True)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [2, 511, 512, 513, 20_000])
@pytest.mark.parametrize("spread", [1, 60])
def test_random_rows(dtype, classes, spread):
    target = torch.randint(classes, (9,))
    target[::4] = IGNORED
    check((spread * torch.randn(9, classes)).to(dtype), target, torch.rand(classes))


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan, -3e38, 3e38])
def test_values_that_are_not_usual(value):
    logits = torch.randn(4, 700)
    logits[0, 600] = logits[1, 5] = logits[2] = logits[3, 9] = value
    check(logits, torch.tensor([5, 5, 5, IGNORED]))


def test_a_wrong_class_raises():
    with pytest.raises(IndexError, match="Target 4 is out of bounds"):
        torch.ops.refleet.cross_entropy(
            torch.ones(1, 4), torch.tensor([4]), None, -1, torch.float32
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [3, 1])
def test_a_tiled_step_uses_it(dtype, reduction, ignored):
    head, weight = torch.nn.Linear(16, 2000, dtype=dtype), torch.rand(2000)
    x, y = torch.randn(2, 128, 16, dtype=dtype), torch.randint(2000, (256,))
    y[::ignored] = IGNORED

    def loss_of(x, y):
        return F.cross_entropy(head(x).float().flatten(0, 1), y, weight, reduction=reduction).sum()

    expected = loss_of(x, y)
    gradients = torch.autograd.grad(expected, list(head.parameters()))
    step = fleet.compile(loss_of, head, "800KiB", exact=False, fallback=False)
    torch.testing.assert_close(step(x, y), expected, equal_nan=True, rtol=1e-3, atol=0)
    assert "cross_entropy_backward" in step.program
    assert "log_softmax" not in step.program
    for weight_of_head, gradient in zip(head.parameters(), gradients, strict=True):
        error = (weight_of_head.grad - gradient).norm()
        assert error <= 2 * torch.finfo(dtype).resolution * gradient.norm()
