"""Every rank of a job in one process, in plain PyTorch, straight from the published equations."""

import copy
import math

import torch


class Replica:
    def __init__(self, model, make_optimizer, strategy):
        self.model = copy.deepcopy(model)
        self.weights = list(self.model.parameters())
        self.optimizer = make_optimizer(self.weights)
        self.strategy = strategy
        self.state = [[torch.zeros_like(p), torch.zeros_like(p)] for p in self.weights]

    def accumulate(self, loss_fn, batches):
        """The mean loss, and the mean of its scaled gradients."""
        amp = self.strategy.amp
        total, scale = 0, self.strategy.amp_configs["init_loss_scaling"] if amp else 1
        for seed, x in batches:
            torch.manual_seed(seed)
            with torch.autocast("cpu", torch.float16, enabled=amp):
                loss = loss_fn(self.model, x)
            (loss * scale).backward()
            total += loss.item()
        gradients = [p.grad / len(batches) for p in self.weights]
        self.model.zero_grad()
        return total / len(batches), gradients, scale

    @torch.no_grad()
    def update(self, gradients, step):
        group = self.optimizer.param_groups[0]
        for p, g, (m, v) in zip(self.weights, gradients, self.state, strict=True):
            if self.strategy.lars:
                decay = self.strategy.lars_configs["lars_weight_decay"]
                coeff = self.strategy.lars_configs["lars_coeff"]
                rate = coeff * p.norm() / (g.norm() + decay * p.norm()) if p.any() else 1
                p -= m.mul_(group["momentum"]).add_(group["lr"] * rate * (g + decay * p))
            elif self.strategy.lamb:
                beta1, beta2 = group["betas"]
                m.lerp_(g, 1 - beta1), v.lerp_(g * g, 1 - beta2)
                r = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + group["eps"])
                r += self.strategy.lamb_configs["lamb_weight_decay"] * p
                p -= group["lr"] * (p.norm() / r.norm() if p.any() else 1) * r
            else:
                p.grad = None if g is None else g.clone()
        self.optimizer.step()
        self.model.zero_grad()

    def compress(self, index, g, sparsity):
        p, group = self.weights[index], self.optimizer.param_groups[0]
        u, v = self.state[index]
        velocity = self.optimizer.state.pop(p, {}).get("momentum_buffer", 0)
        u += velocity * (group["momentum"] if group["nesterov"] else 1)
        g = g + group["weight_decay"] * p.detach()
        if group["nesterov"]:
            v += u.add_(g).mul_(group["momentum"]) + g
        else:
            v += u.mul_(group["momentum"]).add_(g)
        count = int(p.numel() * (1 - torch.tensor(sparsity)))
        sent = v.abs() >= v.abs().flatten().topk(count).values[-1]
        message = v * sent
        u[sent] = v[sent] = 0
        return message


class Reference:
    def __init__(self, model, make_optimizer, strategy, ranks, max_grad_norm=None):
        self.replicas = [Replica(model, make_optimizer, strategy) for _ in range(ranks)]
        self.strategy, self.max_grad_norm = strategy, max_grad_norm
        self.steps = self.averaged_at = 0
        self.snapshot = [p.detach().clone() for p in model.parameters()]
        self.period = strategy.localsgd_configs["k_steps"]
        if strategy.adaptive_localsgd:
            self.period = strategy.adaptive_localsgd_configs["init_k_steps"]
        self.first_period, self.first_loss = self.period, None

    def train(self, loss_fn, batches_by_rank):
        """One update."""
        self.steps += 1
        pairs = zip(self.replicas, batches_by_rank, strict=True)
        losses, gradients, (scale, *_) = zip(
            *(r.accumulate(loss_fn, b) for r, b in pairs), strict=True
        )
        is_local = self.strategy.localsgd or self.strategy.adaptive_localsgd
        is_sparse = (
            self.strategy.dgc and self.steps > self.strategy.dgc_configs["rampup_begin_step"]
        )
        ranks = len(self.replicas)
        if not (is_local or is_sparse):
            mean = [self.sum([g / ranks for g in each]) for each in zip(*gradients, strict=True)]
            gradients = [mean] * ranks
        slack = math.sqrt(ranks) if is_sparse else 1
        gradients = [self.clipped([g / scale for g in own], slack) for own in gradients]
        if is_sparse:
            gradients = [self.reduce_sparsely(gradients)] * ranks
        for replica, own in zip(self.replicas, gradients, strict=True):
            replica.update(own, self.steps)
        if is_local:
            self.average_if_due(sum(losses) / ranks)

    def sum(self, tensors):
        return (
            sum(t.half() for t in tensors).float() if self.strategy.fp16_allreduce else sum(tensors)
        )

    def clipped(self, gradients, slack):
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        limit = (self.max_grad_norm or math.inf) * slack
        return [g * min(1, limit / norm) for g in gradients]

    @torch.no_grad()
    def reduce_sparsely(self, gradients):
        """Updates the large weights, and returns the small ones' gradients."""
        configs, ranks = self.strategy.dgc_configs, len(self.replicas)
        stairs = configs["sparsity"] or [0.999]
        since = self.steps - 1 - configs["rampup_begin_step"]
        sparsity = stairs[min(since * len(stairs) // configs["rampup_step"], len(stairs) - 1)]
        dense = []
        for index, each in enumerate(zip(*gradients, strict=True)):
            if each[0].numel() < 16384:
                dense.append(sum(each) / ranks)
                continue
            dense.append(None)
            pairs = zip(self.replicas, each, strict=True)
            mean = sum(replica.compress(index, g, sparsity) for replica, g in pairs) / ranks
            for replica in self.replicas:
                replica.weights[index] -= replica.optimizer.param_groups[0]["lr"] * mean
        return dense

    @torch.no_grad()
    def average_if_due(self, loss):
        self.first_loss = self.first_loss or loss
        name = "adaptive_localsgd" if self.strategy.adaptive_localsgd else "localsgd"
        begin = getattr(self.strategy, f"{name}_configs")["begin_step"]
        if self.steps > begin and self.steps - self.averaged_at < self.period:
            return
        self.averaged_at = self.steps
        for index, snapshot in enumerate(self.snapshot):
            weights = [replica.weights[index] for replica in self.replicas]
            snapshot -= self.sum([snapshot - p for p in weights]) / len(weights)
            for p in weights:
                p.copy_(snapshot)
        if self.strategy.adaptive_localsgd and self.steps > begin:
            period = math.ceil(self.first_period * math.sqrt(loss / self.first_loss))
            self.period = min(max(period, 1), 16)
