"""The examples on a tiny GPT-2, and the Python in the docs."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import refleet as fleet
from example_scripts import example_runner
from paths import ROOT
from rank_pool import run_in_new_processes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return example_runner(tmp_path_factory.mktemp("gpt2"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("flags", [[], ["--lora"]])
def test_finetuning_learns_as_a_program_and_resumes(run, flags, tmp_path, capsys):
    flags = [*flags, "--device", "cpu", "--memory-budget", "3MiB", "--state", tmp_path / "state"]
    run("finetune_gpt2.py", *flags, "--steps", 4)
    names = run("finetune_gpt2.py", *flags, "--steps", 8)
    steps = re.findall(r"step (\d+): loss (\S+), (\d+) tokens", capsys.readouterr().out)
    assert [int(number) for number, _, _ in steps] == list(range(1, 9))
    assert float(steps[-1][1]) < float(steps[0][1])
    assert len({length for _, _, length in steps}) == 2
    assert 0 < names["report"].measured_peak_bytes <= 3 << 20 < names["report"].plain_peak_bytes


def test_finetuning_refuses_a_device_that_is_not_there(run, capsys):
    with pytest.raises(SystemExit):
        run("finetune_gpt2.py", "--device", "cuda:99")
    assert "there is no device 'cuda:99'" in capsys.readouterr().err


class Net(nn.Module):
    """It has the names that the docs use."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(each for _ in range(8) for each in (nn.Linear(16, 16), nn.GELU()))
        )
        self.transformer = nn.ModuleDict({"h": nn.Sequential(nn.Tanh(), nn.Tanh())})

    def forward(self, x):
        return self.transformer["h"](self.layers(x))


def names_in_the_docs():
    model, x = Net(), torch.randn(256, 16, requires_grad=True)
    inner = torch.optim.Adam(model.parameters())
    return {
        "torch": torch,
        "F": nn.functional,
        "fleet": fleet,
        "model": model,
        "layers": model.layers,
        "block": lambda x, mask=None: model(x),
        "dropout": nn.Dropout(),
        "loss_fn": lambda *batch: model(x).square().mean(),
        "batches": [(x, x.detach())] * 3,
        "inner": inner,
        "optimizer": fleet.distributed_optimizer(inner, model=model),
        "scheduler": torch.optim.lr_scheduler.StepLR(inner, 2),
        "world": fleet.init(),
        "x": x,
        "hidden": x,
        "mask": None,
        "seed": 1,
    }


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_python_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.prototxt").write_text("amp: true\n")
    names = names_in_the_docs()
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(block, dict(names))
    finally:
        fleet.get_rng_state_tracker().reset()
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
        assert (page.parent / target).exists()


def run_the_ported_fleet_script(world):
    page = (ROOT / "docs/coming-from.md").read_text()
    lines = re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1].splitlines()
    names = {}
    exec("\n".join(line[1:] for line in lines if not line.startswith("-")), names)
    assert names["optimizer"].applied() == ["sharding"]
    assert world.rank > 0 or f"`loss {names['loss'].item():.5f}`" in page


def test_the_ported_fleet_script_prints_what_paddle_does():
    run_in_new_processes(run_the_ported_fleet_script, 2)
