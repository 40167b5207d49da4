"""Writing a result over a dying operand changes no bit, for each op where it is done."""

import pytest
import torch
from torch import nn

import refleet as fleet
from harness import assert_same

pytestmark = pytest.mark.usefixtures("two_threads")
VALUES = {
    "Scalar": 0.75,
    "number": 0.75,
    "Optional[number]": 0.75,
    "float": 0.75,
    "int": 1,
    "bool": False,
}


def elementwise_ops():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, base), overload or "default", None)
            if op is not None and torch.Tag.pointwise in op.tags and not op._schema.is_mutable:
                yield op


def call(op, tensors):
    remaining = iter(tensors)
    arguments = [
        next(remaining) if "Tensor" in str(argument.type) else VALUES[str(argument.type)]
        for argument in op._schema.arguments
        if not argument.has_default_value() or "Optional" in str(argument.type)
    ]
    return op(*arguments)


def check(function, dtype, shape):
    """Lets each operand in turn be the only one that dies. Returns how often it was reused."""
    weight, reused = nn.Linear(1, 1), 0
    for dying in range(3):

        def loss(*tensors, dying=dying):
            operands = [t.clone() if index == dying else t for index, t in enumerate(tensors)]
            return weight.bias.sum(), function(operands)

        tensors = [(torch.rand(shape) * 2 - 0.5).to(dtype) for _ in range(3)]
        step = fleet.compile(loss, weight)
        assert_same(step(*tensors), loss(*tensors), f"{function} on operand {dying}")
        assert step.report().measured_peak_bytes <= step.report().peak_bytes
        if "reuses" not in step.program.split("aten::ones_like")[0] and dying == 0:
            break
        reused += 1
    return reused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_elementwise(dtype):
    reusing = set()
    for op in elementwise_ops():
        try:
            with torch.no_grad():
                result = call(op, [torch.rand(3, dtype=dtype) for _ in range(3)])
        except (KeyError, RuntimeError, StopIteration, TypeError):
            continue
        if isinstance(result, torch.Tensor) and check(
            lambda t, op=op: call(op, t), dtype, (37, 41)
        ):
            reusing.add(op.overloadpacket.__name__)
    assert {"add", "mul", "tanh", "gelu", "silu_backward", "threshold_backward"} <= reusing


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 3), (300, 257), (2, 40000)])
@pytest.mark.parametrize("name", ["_softmax", "_log_softmax"])
def test_softmax(name, shape, dtype):
    forward = getattr(torch.ops.aten, name)
    backward = getattr(torch.ops.aten, name + "_backward_data")
    assert check(lambda t: forward(t[0], 1, False), dtype, shape)
    assert check(lambda t: backward(t[0], t[1], -1, dtype), dtype, shape)
    assert not check(lambda t: forward(t[0], 0, False), dtype, shape)
