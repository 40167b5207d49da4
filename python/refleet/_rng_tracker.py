"""Named streams of random numbers."""

import contextlib
from collections.abc import Iterator

from refleet import _native


class RngStateTracker:
    """Under model parallelism, dropout on a sliced activation must differ between ranks while
    dropout on a replicated one must agree. A replay restores every stream."""

    def add(self, name: str, seed: int) -> None:
        """Leaves the default generators alone. A name or a seed that is in use is an error."""
        _native.add_random_stream(name, seed)

    def reset(self) -> None:
        """Forgets every stream."""
        _native.reset_random_streams()

    def rng_state(
        self, name: str = "model_parallel_rng"
    ) -> contextlib.AbstractContextManager[object]:
        """Within it, the default generators draw from the named stream."""
        return _drawing_from(name)


@contextlib.contextmanager
def _drawing_from(name: str) -> Iterator[None]:
    with contextlib.closing(_native.RandomStreamScope(name)):
        yield


_TRACKER = RngStateTracker()


def get_rng_state_tracker() -> RngStateTracker:
    """The process's one tracker."""
    return _TRACKER
