"""What the GPU benchmark runs on each workload, and the targets that it is held to."""

import dataclasses

EXACT, INEXACT, ATTACH = "exact", "inexact", "attach"
# The way that checkpoints every block. As a budget, this name means that way's measured peak.
CHECKPOINT = "checkpoint"
EAGER = "eager"
PEERS = (EAGER, CHECKPOINT, "selective", "liger", "liger-checkpoint", "compile")
MOST_FIRST_STEP_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Target:
    """A goal: `way` should take at most `share` of the time of the fastest of `peers`."""

    way: str
    share: float
    peers: tuple[str, ...]
    # Whether to compare the time that each way adds to eager's, instead of its whole time.
    of_overhead: bool = False


@dataclasses.dataclass(frozen=True)
class Part:
    peers: tuple[str, ...]
    targets: tuple[Target, ...]
    rounds: int = 7


_AT_CHECKPOINT = f"{EXACT}={CHECKPOINT}"
_WITHOUT_LIGER = tuple(peer for peer in PEERS if not peer.startswith("liger"))
_HALF_THE_OVERHEAD = Part(_WITHOUT_LIGER, (Target(_AT_CHECKPOINT, 0.5, (CHECKPOINT,), True),))

# The part for each workload, the most important first.
PARTS = {
    "llama-1b": Part(
        PEERS,
        (
            Target(f"{INEXACT}=9GiB", 0.75, (EAGER,)),
            Target(f"{INEXACT}=9GiB", 1, PEERS),
            Target(f"{INEXACT}=4.5GiB", 0.9, (EAGER,)),
            Target(f"{INEXACT}=4.5GiB", 0.9, ("liger-checkpoint",)),
            Target(_AT_CHECKPOINT, 0.95, (EAGER,)),
            Target(f"{ATTACH}=9GiB", 1, (CHECKPOINT,)),
        ),
    ),
    "gpt2-124m": _HALF_THE_OVERHEAD,
    "gpt2-124m-short": Part(_WITHOUT_LIGER, (Target(f"{EXACT}=none", 0.8, (EAGER,)),), rounds=21),
    "llama-1b-32k": Part(PEERS, (Target(f"{INEXACT}=12GiB", 1, ("liger-checkpoint",)),), rounds=3),
    "vit": _HALF_THE_OVERHEAD,
    "resnet50-224": _HALF_THE_OVERHEAD,
}


def kind_of(way: str) -> str:
    return way.partition("=")[0]


def is_ours(way: str) -> bool:
    return kind_of(way) in (EXACT, INEXACT, ATTACH)


def select_ways(part: Part, wanted: list[str] | None, unwanted: list[str]) -> list[str]:
    """Returns the ways in running order: eager, checkpoint, refleet's, then the other peers."""
    ours = [target.way for target in part.targets]
    ours += [way for way in wanted or () if "=" in way]

    def is_among(way: str, names: list[str]) -> bool:
        return way in names or kind_of(way) in names

    ways = [
        way
        for way in (CHECKPOINT, *ours, *part.peers)
        if (wanted is None or is_among(way, wanted)) and not is_among(way, unwanted)
    ]
    needs_checkpoint = any(way.endswith(f"={CHECKPOINT}") for way in ways)
    return list(dict.fromkeys([EAGER, *[CHECKPOINT] * needs_checkpoint, *ways]))
