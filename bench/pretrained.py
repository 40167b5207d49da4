"""Measures pretrained GPT-2 on rows of 1,024 tokens, beside transformers' checkpointing."""

import statistics

from tables import DEFAULT_MALLOC, KEEPING_MALLOC, MIB, header, measure, paired_ratio, row

NAME = "pretrained-gpt2"
LIMIT = 4 << 30
# The search for the largest batch stops here, where a step already takes minutes on a CPU.
MOST_ROWS = 32
# Each way, with the number of rows at which the search for its largest batch starts.
SEARCHES = {
    "Plain": ("eager", 1),
    "Checkpointing": ("transformers", 6),
    "exact=True": (str(LIMIT), 6),
    "exact=False": (f"inexact={LIMIT}", MOST_ROWS),
}


def _peak(way: str, rows: int = 1) -> int | None:
    # With KEEPING_MALLOC, fragmentation would grow the heap past the machine's memory.
    found: int | None = measure(DEFAULT_MALLOC, "first_peak", f"{NAME}*{rows}", way)["peak"]
    return found


def show_steps(rounds: int) -> None:
    """Prints peaks and times for one row, with checkpointing's peak as refleet's budget."""
    peaks = {way: _peak(way) or 0 for way in ("eager", "transformers")}
    ways = [*peaks, str(peaks["transformers"]), f"inexact={peaks['transformers']}"]
    found = measure(KEEPING_MALLOC, "times", NAME, rounds, *ways)
    peaks |= {way: report["peak"] for way, report in found["reports"].items()}
    plain, *others = (found["seconds"][way] for way in ways)
    header("GPT-2, 1,024 tokens", *SEARCHES)
    row("Peak", *(f"{peaks[way] / MIB:.0f} MiB" for way in ways))
    row(
        "Time", f"{statistics.median(plain):.1f} s", *(paired_ratio(each, plain) for each in others)
    )


def _largest_batch(way: str, rows: int) -> str:
    fitting: dict[int, int] = {}
    too_many = MOST_ROWS + 1
    while 0 < rows < too_many and rows not in fitting:
        if (peak := _peak(way, rows)) is not None and peak <= LIMIT:
            fitting[rows] = peak
            rows += 1
        else:
            too_many = rows
            rows -= 1
    if not fitting:
        return "none"
    best = max(fitting)
    return f"{best}{' or more' if best == MOST_ROWS else ''}, in {fitting[best] / MIB:.0f} MiB"


def show_largest_batches() -> None:
    header("Way", "Largest batch in 4 GiB")
    for name, (way, start) in SEARCHES.items():
        row(name, _largest_batch(way, start))
