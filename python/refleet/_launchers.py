"""What the variables of torchrun, Paddle's launcher and Slurm say about a job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# Below the ports that Linux hands out for outgoing connections.
_SLURM_PORTS = range(20000, 32000)
# Neighbouring jobs keep apart for this many steps.
_SLURM_PORTS_PER_JOB = 17
# Slurm numbers the steps that srun did not start, such as salloc's shell, from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    """This process's place in a job. Rank 0 listens at `address`, which is host:port."""

    rank: int
    size: int
    address: str
    local_rank: int | None


class _Variables:
    """One launcher's variables. Of several names, the first that is set counts."""

    def __init__(self, environment: Mapping[str, str], launcher: str) -> None:
        self._environment = environment
        self._launcher = launcher

    def has(self, *names: str) -> bool:
        return any(name in self._environment for name in names)

    def match(self, *names: str, pattern: str, expected: str) -> re.Match[str]:
        found = re.fullmatch(pattern, self._environment[self._first(names)], re.ASCII)
        if found is None:
            raise self._malformed(names, expected)
        return found

    def number(self, *names: str, least: int = 0, most: int = 2**32 - 1) -> int:
        expected = f"a whole number from {least} to {most}"
        number = int(self.match(*names, pattern=r"\d{1,10}", expected=expected)[0])
        if not least <= number <= most:
            raise self._malformed(names, expected)
        return number

    def size(self, *names: str) -> int:
        return self.number(*names, least=1, most=2**31 - 1)

    def local_rank(self, *names: str) -> int | None:
        return self.number(*names) if self.has(*names) else None

    def master_host(self) -> str:
        pattern = r"([\w.-]+)|\[?([\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]*)\]?"
        found = self.match("MASTER_ADDR", pattern=pattern, expected="a host, with no port")
        return found[1] or f"[{found[2]}]"

    def master_port(self) -> int:
        return self.number("MASTER_PORT", least=1, most=65535)

    def endpoint(self, *names: str) -> str:
        expected = "host:port, or a list of those"
        pattern = r"((?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5}))(?:,.*)?"
        found = self.match(*names, pattern=pattern, expected=expected)
        if not 1 <= int(found[2]) <= 65535:
            raise self._malformed(names, f"{expected}, with ports from 1 to 65535")
        return found[1]

    def _first(self, names: tuple[str, ...]) -> str:
        for name in names:
            if name in self._environment:
                return name
        raise ValueError(
            f"{self._launcher}'s variables are incomplete: set {' or '.join(names)}, or unset the "
            "others to run alone"
        )

    def _malformed(self, names: tuple[str, ...], expected: str) -> ValueError:
        name = self._first(names)
        value = self._environment[name][:80]
        return ValueError(f"{self._launcher}'s variable {name} must be {expected}, not {value!r}")


def read_launch(environment: Mapping[str, str]) -> Launch | None:
    """None if this process runs alone. Raises if the variables are incomplete or malformed."""
    launch = find_launch(environment)
    if "RANK" not in environment or "WORLD_SIZE" not in environment:
        _refuse_mpiexec(environment, 1 if launch is None else launch.size)
    return launch


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    """As `read_launch`, for a job that may have been joined in another way."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return _torchrun(environment)
    launch = _paddle(environment) or _slurm(environment)
    # A Slurm script often exports WORLD_SIZE, and leaves the rank to srun.
    if launch is None or environment.get("WORLD_SIZE", str(launch.size)) != str(launch.size):
        launch = _torchrun(environment)
    return launch


def _torchrun(environment: Mapping[str, str]) -> Launch | None:
    variables = _Variables(environment, "torchrun")
    if not variables.has("RANK", "WORLD_SIZE"):
        return None
    size = variables.size("WORLD_SIZE")
    if size == 1 and not variables.has("MASTER_ADDR"):
        return None
    rank = variables.number("RANK", most=size - 1)
    address = f"{variables.master_host()}:{variables.master_port()}"
    return Launch(rank, size, address, variables.local_rank("LOCAL_RANK"))


def _paddle(environment: Mapping[str, str]) -> Launch | None:
    variables = _Variables(environment, "Paddle")
    ranks = ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK")
    sizes = ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE")
    if not variables.has(*ranks, *sizes):
        return None
    size = variables.size(*sizes)
    rank = variables.number(*ranks, most=size - 1)
    if size == 1:
        return None
    address = variables.endpoint("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
    local_rank = variables.local_rank("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
    return Launch(rank, size, address, local_rank)


def _slurm(environment: Mapping[str, str]) -> Launch | None:
    variables = _Variables(environment, "Slurm")
    has_step = variables.has("SLURM_STEP_ID")
    # A batch script and salloc's shell have Slurm's variables too, but are one process.
    if not has_step and (
        environment.get("ENVIRONMENT") == "BATCH" or not variables.has("SLURM_PROCID")
    ):
        return None
    step = variables.number("SLURM_STEP_ID") if has_step else 0
    if step >= _FIRST_SPECIAL_STEP:
        return None
    size = variables.size("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    rank = variables.number("SLURM_PROCID", most=size - 1)
    if size == 1:
        return None
    address = f"{_slurm_host(variables)}:{_slurm_port(variables, step)}"
    return Launch(rank, size, address, variables.local_rank("SLURM_LOCALID"))


def _slurm_host(variables: _Variables) -> str:
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if variables.has("MASTER_ADDR") or not variables.has(*lists):
        return variables.master_host()
    first = variables.match(
        *lists,
        pattern=r"((?:[\w.-]|\[\d+(?:[,-]\d+)*\])+)(?:,.*)?",
        expected="a list of hosts, such as gpu[01-04,07],cpu3",
    )[1]
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", first)


def _slurm_port(variables: _Variables, step: int) -> int:
    jobs = ("SLURM_JOB_ID", "SLURM_JOBID")
    if variables.has("MASTER_PORT") or not variables.has(*jobs):
        return variables.master_port()
    return _SLURM_PORTS[(variables.number(*jobs) * _SLURM_PORTS_PER_JOB + step) % len(_SLURM_PORTS)]


def _refuse_mpiexec(environment: Mapping[str, str], size: int) -> None:
    """MPI's variables pass if they agree with the launcher's, as those of srun --mpi=pmi2 do."""
    variables = _Variables(environment, "MPI")
    sizes = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
    if variables.has(*sizes) and variables.size(*sizes) not in (1, size):
        raise RuntimeError(
            "an MPI launcher started this process, but Python jobs join through "
            "torch.distributed. Use torchrun or srun, or call init_process_group() first."
        )
