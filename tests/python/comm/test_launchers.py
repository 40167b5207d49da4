"""Launchers' variables, timeouts, and what becomes of a job when a rank fails."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refleet as fleet
from refleet._native import Rendezvous, read_rendezvous

TORCHRUN = "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500"
PADDLE = "PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ENDPOINTS=a:6070,a:6071,b:6070"
SLURM = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=0 SLURM_JOB_NODELIST=n[1-2]"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{SLURM} {PADDLE} {TORCHRUN} PMI_SIZE=8", Rendezvous(1, 4, "head:29500", 1)),
        (f"{TORCHRUN} MASTER_ADDR=::1", Rendezvous(1, 4, "[::1]:29500", 1)),
        (f"{SLURM} {PADDLE}", Rendezvous(2, 3, "a:6070", None)),
        (f"{PADDLE} PADDLE_MASTER=m:80 PADDLE_RANK_IN_NODE=0", Rendezvous(2, 3, "m:80", 0)),
        (f"{SLURM} PMI_SIZE=8 WORLD_SIZE=8", Rendezvous(5, 8, "n1:20000", 1)),
        (f"{SLURM} MASTER_ADDR=head MASTER_PORT=1234", Rendezvous(5, 8, "head:1234", 1)),
        (
            f"{SLURM} ENVIRONMENT=BATCH SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=6 "
            "SLURM_STEP_NODELIST=n2",
            Rendezvous(5, 6, "n2:20003", 1),
        ),
        ("MASTER_ADDR=head", None),
        ("WORLD_SIZE=1", None),
        ("PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=1", None),
        ("SLURM_NTASKS=8 SLURM_JOB_ID=7", None),
        (f"{SLURM} SLURM_PROCID=0 ENVIRONMENT=BATCH", None),
        (f"{SLURM} SLURM_PROCID=0 SLURM_STEP_ID=4294967290", None),
        (f"{SLURM} SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", None),
    ],
)
def test_variables_give_the_place_in_the_job(text, expected):
    assert read_rendezvous(variables(text)) == expected


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[07,09-12],cpu3", "gpu07"),
        ("login,gpu[1-4]", "login"),
        ("rack[2-3]-n[008-011].site", "rack2-n008.site"),
    ],
)
def test_slurm_has_its_rendezvous_on_the_first_host(hosts, first):
    launch = read_rendezvous(variables(f"{SLURM} SLURM_JOB_NODELIST={hosts} MASTER_PORT=1"))
    assert launch.address == f"{first}:1"


def test_neighbouring_slurm_jobs_and_steps_get_their_own_ports():
    texts = [
        f"{SLURM} SLURM_JOB_ID={job} SLURM_STEP_ID={step}"
        for job in range(987_000, 987_100)
        for step in range(4)
    ]
    assert len({read_rendezvous(variables(text)).address for text in texts}) == len(texts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("WORLD_SIZE=2", "incomplete: set RANK"),
        ("RANK=1", "incomplete: set WORLD_SIZE"),
        ("RANK=1 WORLD_SIZE=2", "incomplete: set MASTER_ADDR"),
        (f"{TORCHRUN} RANK=4", 'RANK must be a whole number from 0 to 3, not "4"'),
        (f"{TORCHRUN} WORLD_SIZE=", "WORLD_SIZE must be"),
        (f"{TORCHRUN} MASTER_ADDR=head:80", "a host, with no port"),
        (f"{TORCHRUN} MASTER_PORT=65536", "MASTER_PORT must be"),
        ("PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=2", "PADDLE_MASTER or PADDLE_TRAINER_ENDPOINTS"),
        (f"{PADDLE} PADDLE_MASTER=a", "PADDLE_MASTER must be host:port"),
        (f"{PADDLE} PADDLE_MASTER=a:0", "ports from 1"),
        ("SLURM_PROCID=0", "SLURM_NTASKS"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 MASTER_ADDR=a", "incomplete: set MASTER_PORT"),
        (f"{SLURM} SLURM_PROCID=-1", "SLURM_PROCID must be"),
        (f"{SLURM} SLURM_JOB_NODELIST=n[1-", "a list of hosts"),
        (f"{SLURM} WORLD_SIZE=16", "incomplete: set RANK"),
    ],
)
def test_bad_variables_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        read_rendezvous(variables(text))


@pytest.mark.parametrize("text", ["PMI_SIZE=2", f"{SLURM} OMPI_COMM_WORLD_SIZE=32"])
def test_mpiexec_is_refused(text):
    with pytest.raises(RuntimeError, match="Use torchrun or srun"):
        read_rendezvous(variables(text))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), 1e7])
def test_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a number of seconds from"):
        fleet.init(timeout=timeout)


@pytest.mark.parametrize("text", ["", "0", "10s", "nan", "1e999"])
def test_bad_timeout_variable_is_refused_unless_overridden(text, monkeypatch):
    monkeypatch.setenv("REFLEET_TIMEOUT", text)
    with pytest.raises(ValueError, match="REFLEET_TIMEOUT must be"):
        fleet.init()
    with pytest.raises(TypeError, match="number of seconds"):
        fleet.init(timeout=text)
    assert fleet.init(timeout=0.5).local_rank == 0


def test_a_root_outside_the_group_is_refused():
    with pytest.raises(ValueError, match="from 0 to 0, not 1"):
        fleet.init().broadcast(torch.ones(1), root=1)


@contextlib.contextmanager
def two_ranks(scenario, text):
    """Starts launched_rank.py twice, as a launcher that sets the variables in `text` would."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, Path(__file__).with_name("launched_rank.py"), scenario]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            own = variables(text.format(rank=rank, port=port))
            environment = {**os.environ, **own, "GLOO_SOCKET_IFNAME": "lo"}
            process = subprocess.Popen(command, env=environment, text=True, **pipes)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        # They start together, so that a slow import does not use up a short timeout.
        for process in ranks:
            process.stdout.readline()
        for process in ranks:
            print(file=process.stdin, flush=True)
        yield ranks


def assert_gives_up(process, message):
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1, errors
    assert message in errors
    assert "a rank has died or is stuck" in errors


def test_slurm_job_communicates_and_then_loses_a_rank():
    text = (
        "SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_NTASKS=2 SLURM_STEP_ID=0 "
        "SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT={port}"
    )
    with two_ranks("killed", text) as (first, second):
        assert_gives_up(first, "failed on rank 0 of 2")
        assert second.stdout.read() == "agrees\n", second.stderr.read()


def test_paddle_job_gives_up_on_a_stopped_rank_also_in_a_smaller_group():
    text = (
        "PADDLE_TRAINER_ID={rank} PADDLE_TRAINERS_NUM=2 PADDLE_MASTER=127.0.0.1:{port} "
        "REFLEET_TIMEOUT=3"
    )
    with two_ranks("stopped", text) as (first, _):
        assert_gives_up(first, "broadcast failed on rank 0 of 2")


def test_start_up_gives_up_on_a_first_rank_that_listens_but_never_answers():
    text = "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    with two_ranks("deaf", text) as (_, second):
        assert_gives_up(second, "the job at 127.0.0.1")


def test_local_rank_does_not_mind_mpiexec(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert fleet.Group().local_rank is None
