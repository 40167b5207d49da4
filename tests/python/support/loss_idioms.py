"""Losses as people write them. Each takes logits `z` of [batch, length, classes], the labels `y`,
and a function that gives a teacher's logits. It returns the loss, or the loss and some metrics."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH = 1000, 8


def make_model(dtype=torch.float32, device="cpu"):
    sizes = {"body": WIDTH, "head": CLASSES, "teacher": CLASSES}
    layers = {name: nn.Linear(WIDTH, size) for name, size in sizes.items()}
    layers["teacher"].requires_grad_(False)
    return nn.ModuleDict(layers).to(device, dtype)


def make_batch(model, shape):
    weight = model.head.weight
    return torch.randn(*shape, WIDTH).to(weight), torch.randint(CLASSES, shape).to(weight.device)


def run(idiom, model, x, y, autocast=False):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        found = idiom(model.head(model.body(x)), y, lambda: model.teacher(x))
    return found if isinstance(found, tuple) else (found,)


def flat(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def ignoring(y):
    return y.masked_fill(y % 7 == 0, -100)


def mask_of(y):
    return y % 5 > 0


def masked_mean(values, y):
    return (values * mask_of(y)).sum() / mask_of(y).sum()


def class_weights(z):
    return (1 + torch.arange(z.shape[-1], device=z.device) % 4).to(z.dtype)


def picked(values, y):
    return values.gather(-1, y[..., None]).squeeze(-1)


def one_hot(z, y):
    return torch.zeros_like(z).scatter_(-1, y[..., None], 1.0)


def tempered_slice(z, y, teacher):
    z = z[:, :-1][:, -(z.shape[1] * 3 // 4) :]
    z.div_(0.7)
    return -picked(z.log_softmax(-1), y[:, -z.shape[1] :]).mean()


def tempered(z, y, teacher):
    z /= 0.7
    return flat(z, y)


def banned_class(z, y, teacher):
    z[..., 0] = -30.0
    return flat(z, y.clamp(min=1))


def smoothed_by_hand(z, y, teacher):
    """As transformers' LabelSmoother does it."""
    losses = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    labels = ignoring(y)[..., 1:, None].contiguous()
    padding = labels.eq(-100)
    nll = losses.gather(dim=-1, index=labels.clamp(min=0)).masked_fill_(padding, 0.0)
    smooth = losses.sum(dim=-1, keepdim=True).masked_fill_(padding, 0.0)
    return (0.9 * nll.sum() + 0.1 * smooth.sum() / z.shape[-1]) / (~padding).sum()


def log_probabilities_by_row(z, y, teacher):
    z, y = z[:, :-1], y[:, 1:]
    return -torch.stack(
        [picked(row.log_softmax(-1), t) for row, t in zip(z, y, strict=True)]
    ).mean()


def log_sums_by_row(z, y, teacher):
    z, y = z[:, :-1], y[:, 1:]
    return (torch.stack([row.logsumexp(-1) for row in z]) - picked(z, y)).mean()


def entropy(z):
    log_p = z.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def entropy_in_chunks(z, y, teacher):
    with torch.no_grad():
        found = torch.cat([entropy(chunk) for chunk in z.flatten(0, 1).split(128)])
    return flat(z, y), found


def preferences(z, y, teacher):
    margin = (picked(z[:, :-1].log_softmax(-1), y[:, 1:]) * mask_of(y[:, 1:])).mean(1)
    reference = picked(teacher()[:, :-1].log_softmax(-1), y[:, 1:]).mean(1)
    half = -(-len(z) // 2)
    loss = -F.logsigmoid((margin - reference)[:half] - (margin - reference)[-half:].flip(0) / 2)
    return loss.mean(), z[:half].detach().mean(), z[-half:].detach().mean()


def clipped_ratios(z, y, teacher):
    """As in PPO and GRPO."""
    ratio = (picked(z[:, :-1].log_softmax(-1), y[:, 1:]) + 7).exp()
    advantage = y[:, :1] % 2 - 0.5
    gains = torch.min(ratio * advantage, ratio.clamp(0.1, 50) * advantage)
    return -masked_mean(gains, y[:, 1:])


def jensen_shannon(z, y, teacher):
    log_p, log_q = z.log_softmax(-1), teacher().log_softmax(-1)
    mixture = torch.logaddexp(log_p, log_q) - 0.6931471805599453
    divergences = [F.kl_div(mixture, q, reduction="none", log_target=True) for q in (log_p, log_q)]
    return masked_mean(sum(divergences).sum(-1), y)


def top_classes(z, y, teacher):
    values, classes = teacher().topk(8)
    return -(values.softmax(-1) * z.log_softmax(-1).gather(-1, classes)).sum(-1).mean()


def focal(z, y, teacher):
    t, p = one_hot(z, y), z.sigmoid()
    losses = F.binary_cross_entropy_with_logits(z, t, reduction="none")
    return (losses * (1 - (p * t + (1 - p) * (1 - t))) ** 2).mean()


def siglip(z, y, teacher):
    z = z.flatten(0, 1)
    signs = 2 * torch.eye(*z.shape, dtype=z.dtype, device=z.device) - torch.ones_like(z)
    return -F.logsigmoid(signs * z).sum(-1).mean()


def indexed(z, y, teacher):
    log_p = z.flatten(0, 1).log_softmax(-1)
    return -log_p[torch.arange(len(log_p), device=z.device), y.flatten()].mean()


def categorical(z, y, teacher):
    policy = torch.distributions.Categorical(logits=z)
    return -(policy.log_prob(y) + 0.1 * policy.entropy()).mean()


def metrics(z, y, teacher):
    kept = z[:, :-1].detach()
    hits = (kept.topk(5).indices == y[:, 1:, None]).any(-1)
    return flat(z, y), (kept.argmax(-1) == y[:, 1:]).sum(), hits.sum(), kept.max(-1).values


IDIOMS = {
    "flat": lambda z, y, teacher: flat(z, ignoring(y)),
    "upcast": lambda z, y, teacher: flat(z.to(torch.promote_types(z.dtype, torch.float32)), y),
    "shifted": lambda z, y, teacher: flat(z[:, :-1], ignoring(y)[:, 1:]),
    "shifted twice": lambda z, y, teacher: flat(z[:, :-1], y[:, 1:]) + flat(z[:, :-2], y[:, 2:]),
    "completion": lambda z, y, teacher: flat(z[:, 20:-1].contiguous(), y[:, 21:], reduction="sum"),
    "padded classes": lambda z, y, teacher: flat(z[..., :-3], y % (z.shape[-1] - 3)),
    "classes second": lambda z, y, teacher: F.cross_entropy(z.transpose(1, 2), ignoring(y)),
    "classes second, shifted": lambda z, y, teacher: masked_mean(
        F.cross_entropy(z[:, :-1].permute(0, 2, 1), y[:, 1:], reduction="none"), y[:, 1:]
    ),
    "classes second, smoothed": lambda z, y, teacher: F.cross_entropy(
        z.transpose(1, 2), ignoring(y), class_weights(z), label_smoothing=0.1
    ),
    "classes second, by hand": lambda z, y, teacher: F.nll_loss(z.log_softmax(-1).mT, y),
    "gathered": lambda z, y, teacher: -masked_mean(picked(z.log_softmax(-1), y), y),
    "indexed": indexed,
    "preferences": preferences,
    "clipped ratios": clipped_ratios,
    "token weights": lambda z, y, teacher: masked_mean(flat(z, y, reduction="none").view_as(y), y),
    "class weights": lambda z, y, teacher: flat(z, ignoring(y), weight=class_weights(z)),
    "smoothed": lambda z, y, teacher: flat(z, ignoring(y), label_smoothing=0.1),
    "smoothed by hand": smoothed_by_hand,
    "capped, z-loss": lambda z, y, teacher: (
        flat(30 * torch.tanh(z / 30), y) + 1e-2 * z.logsumexp(-1).square().mean()
    ),
    "clamped": lambda z, y, teacher: flat(z.clamp(-100, 100), y),
    "tempered in place": tempered,
    "tempered slice": tempered_slice,
    "banned class": banned_class,
    "masked classes": lambda z, y, teacher: flat(z.masked_fill(class_weights(z) > 3, -1e4), y & ~1),
    "entropy": lambda z, y, teacher: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "entropy from log sums": lambda z, y, teacher: (
        z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
    ).mean(),
    "entropy in chunks": entropy_in_chunks,
    "categorical": categorical,
    "binary": lambda z, y, teacher: F.binary_cross_entropy_with_logits(z, one_hot(z, y)),
    "binary, weighted": lambda z, y, teacher: F.binary_cross_entropy_with_logits(
        z, teacher().sigmoid(), mask_of(y)[..., None].to(z), pos_weight=class_weights(z)
    ),
    "binary, after sigmoid": lambda z, y, teacher: F.binary_cross_entropy(
        z.sigmoid(), one_hot(z, y)
    ),
    "one-hot": lambda z, y, teacher: (
        -(F.one_hot(y, z.shape[-1]) * z.log_softmax(-1)).sum(-1).mean()
    ),
    "focal": focal,
    "siglip": siglip,
    "distillation": lambda z, y, teacher: F.kl_div(
        (z / 2).log_softmax(-1), (teacher() / 2).softmax(-1), reduction="batchmean"
    ),
    "jensen-shannon": jensen_shannon,
    "soft targets": lambda z, y, teacher: F.cross_entropy(
        z.flatten(0, 1), teacher().flatten(0, 1).softmax(-1)
    ),
    "top classes": top_classes,
    "squared error": lambda z, y, teacher: F.mse_loss(z, teacher()),
    "robust errors": lambda z, y, teacher: (
        F.smooth_l1_loss(z, t := teacher()) + F.huber_loss(z, t, reduction="sum") / z.numel()
    ),
    "cosine": lambda z, y, teacher: 1 - F.cosine_similarity(z, teacher(), dim=-1).mean(),
    "standardized": lambda z, y, teacher: flat(z / z.std(-1, keepdim=True), y),
    "maximum": lambda z, y, teacher: flat(z, y) + 0.1 * z.max(-1).values.mean(),
    "metrics": metrics,
    "log-probabilities by row": log_probabilities_by_row,
    "log sums by row": log_sums_by_row,
    "loss by row": lambda z, y, teacher: sum(F.cross_entropy(z[i], y[i]) for i in range(len(z))),
    "loss in chunks": lambda z, y, teacher: sum(
        flat(*pair, reduction="sum") for pair in zip(z.chunk(3, 1), y.chunk(3, 1), strict=True)
    ),
}
