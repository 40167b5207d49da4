"""The main job, for an installed package: train under a budget, save, and resume."""

import copy
import tempfile

import torch

import refleet as fleet

layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(12)]
model, x = torch.nn.Sequential(*layers), torch.randn(1024, 64)
plain, eager = copy.deepcopy(model), copy.deepcopy(model)
torch.autograd.backward(plain(x).sum())

step = fleet.compile(lambda x: model(x).sum(), model, "50%", fallback=False)
step(x)
with fleet.memory_budget("50%") as budget:
    torch.autograd.backward(eager(x).sum())
for ours, report in ((model, step.report()), (eager, budget.report())):
    assert report.measured_peak_bytes <= report.plain_peak_bytes / 2 + 1
    for weight, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, expected.grad, rtol=0, atol=0)

optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model=model)
optimizer.step()
with tempfile.TemporaryDirectory() as folder:
    fleet.save(folder, model, optimizer, {"step": 1})
    assert fleet.load(folder, model, optimizer) == {"step": 1}
print(f"{fleet.__file__} works with torch {torch.__version__}")
