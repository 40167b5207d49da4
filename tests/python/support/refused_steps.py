"""Ends of a loss function that a capture refuses, each with a pattern for its error message."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

BYPASS = r"memory without an op.*refused_steps\.py:\d+"


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad


class BackwardThroughPointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        result = torch.empty_like(grad)
        result.numpy()[:] = grad.numpy()
        return result


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))


def lengths_of(x):
    return (x[:4, 0].abs() * 3).long().clamp(1, 6)


def ctc(h, x):
    scores = h.view(64, 4, 32).log_softmax(2)
    targets = torch.ones(4, 6, dtype=torch.long)
    return F.ctc_loss(scores, targets, torch.full((4,), 64), lengths_of(x))


def packed(h, x):
    lengths = lengths_of(x)
    return nn.utils.rnn.pack_padded_sequence(h.view(64, 4, 32), lengths, False, False).data.sum()


def reseeded(h, x):
    torch.manual_seed(7)
    return F.dropout(h).sum()


def keeps_a_gradient(h, x):
    h.register_hook(KEPT.append)
    return h.exp().sum()


def without_onednn(h, x):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return h.sum()


def adversarial(h, x):
    h.sum().backward(retain_graph=True)
    return h.exp().sum()


KEPT = []

REFUSED_AT_ONCE = {
    "ctc_loss": (ctc, BYPASS),
    "packed sequence": (packed, "memory without an op"),
    "tensor_split": (lambda h, x: h.tensor_split(lengths_of(x).cumsum(0))[1].sum(), BYPASS),
    "tensor of tensors": (lambda h, x: (h[0, :2] * torch.tensor([x.max(), x.min()])).sum(), BYPASS),
    "tolist": (lambda h, x: h.sum() * x[0].tolist()[0], BYPASS),
    "data_ptr": (lambda h, x: h.sum() * bool(h.data_ptr()), BYPASS),
    "numpy in forward": (lambda h, x: ThroughNumpy.apply(h).sum(), BYPASS),
    "numpy in backward": (lambda h, x: BackwardThroughPointer.apply(h).exp().sum(), BYPASS),
    "manual_seed": (reseeded, r"seeded or set.*refused_steps\.py:\d+"),
    "sparse": (lambda h, x: torch.sparse.mm(x.T.to_sparse(), h).sum(), "sparse tensor"),
    "subclass": (lambda h, x: (h.sum(), Wrapper(x)), "subclassed tensor"),
    "own backward": (adversarial, r"calls backward\(\) itself"),
    "backend flags": (without_onednn, "process-wide setting"),
    "write to numpy": (lambda h, x: h.sum() * torch.from_numpy(np.ones(1)).add_(1), "borrows"),
}

# These need the step's code to run at every step, and are refused only with `verify_every`.
REFUSED_IF_UNCHECKED = {
    "python's generator": (lambda h, x: h.sum() * random.random(), "Python's random"),
    "numpy's generator": (lambda h, x: h.sum() * np.random.rand(), "NumPy's random"),
    "kept gradient": (keeps_a_gradient, "keeps a tensor .* from backward"),
    "returned object": (lambda h, x: (h.sum(), object()), "returns an object"),
}
