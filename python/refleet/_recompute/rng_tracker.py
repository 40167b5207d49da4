"""Named streams of random numbers."""

import contextlib
from collections.abc import Iterator

from refleet import _native


class RngStateTracker:
    """Keeps named streams of random numbers, which recomputation restores for its replays.

    Under model parallelism, dropout on a sliced activation must differ between ranks, while dropout
    on a replicated one must agree. So each kind needs its own stream.
    """

    def add(self, name: str, seed: int) -> None:
        """Starts the stream `name` from `seed`. Neither may be in use by another stream."""
        _native.add_random_stream(name, seed)

    def reset(self) -> None:
        """Forgets every stream."""
        _native.reset_random_streams()

    @contextlib.contextmanager
    def rng_state(self, name: str = "model_parallel_rng") -> Iterator[None]:
        """A context in which torch's default generators draw from the stream `name`."""
        with contextlib.closing(_native.use_random_stream(name)):
            yield


_TRACKER = RngStateTracker()


def get_rng_state_tracker() -> RngStateTracker:
    """Returns the process's one tracker of named random streams."""
    return _TRACKER
