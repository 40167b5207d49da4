"""`refleet train` and the fine-tuning example on a device."""

import re
import shutil

import pytest

from command_line import assert_fails, losses, refleet
from devices import DEVICE, IS_SIMULATED, accelerator
from example_scripts import example_runner

pytestmark = pytest.mark.device


@pytest.fixture
def train(monkeypatch, tmp_path):
    if not shutil.which("refleet"):
        pytest.skip("needs the refleet program")
    if IS_SIMULATED:
        monkeypatch.setenv("LD_PRELOAD", accelerator._library._name)
    (tmp_path / "text").write_text("to be or not to be")

    def train(*flags):
        result = refleet("train", "--text", tmp_path / "text", *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return train


def test_train_picks_the_device_and_bfloat16_and_resumes_on_the_cpu(train, tmp_path):
    output = train("--steps", 12, "--save", tmp_path / "state", "--memory-budget", "90%")
    assert f"Device: {DEVICE}:0.\nStrategy: amp." in output
    assert "bf16[" in output
    assert losses(output)[-1] < losses(output)[0] - 2
    peak, budget = re.search(r"Measured peak (\S+) MiB \(budget (\S+) MiB", output).groups()
    assert float(peak) <= float(budget)
    flags = ["--resume", tmp_path / "state", "--memory-budget", "none"]
    output = train("--steps", 13, "--device", "cpu", *flags)
    assert "Strategy: amp." in output
    assert "Device:" not in output


def test_a_state_from_the_cpu_resumes_in_float32(train, tmp_path):
    train("--steps", 1, "--save", tmp_path / "state", "--device", "cpu", "--memory-budget", "none")
    output = train("--steps", 2, "--resume", tmp_path / "state", "--memory-budget", "none")
    assert f"Device: {DEVICE}:0." in output
    assert "Strategy:" not in output


def test_a_strategy_may_turn_amp_off(train, tmp_path):
    (tmp_path / "strategy").write_text("amp: false\n")
    output = train("--steps", 2, "--strategy", tmp_path / "strategy", "--memory-budget", "none")
    assert "Strategy:" not in output
    missing = f"{DEVICE}:99"
    assert_fails(refleet("train", "--device", missing), f"no device '{missing}': torch finds")


@pytest.mark.cuda
def test_train_runs_on_the_gpu_with_no_flags(train):
    result = refleet("train", "--steps", 20)
    assert result.returncode == 0, result.stderr
    assert "Device: cuda:0.\nStrategy: amp." in result.stdout
    assert losses(result.stdout)[-1] < losses(result.stdout)[0] - 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_finetuning_picks_the_device(tmp_path, capsys):
    run = example_runner(tmp_path)
    flags = ["--memory-budget", "64MiB", "--state", tmp_path / "state"]
    run("finetune_gpt2.py", *flags, "--steps", 2, "--device", "cpu")
    names = run("finetune_gpt2.py", *flags, "--steps", 8)
    assert names["loss"].device.type == DEVICE
    assert "bf16[" in names["step"].program
    found = [float(loss) for loss in re.findall(r"loss (\S+),", capsys.readouterr().out)]
    assert len(found) == 8
    assert found[-1] < found[0]
