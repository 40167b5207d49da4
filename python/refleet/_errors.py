"""The package's exceptions. The extension module raises these too."""

import torch

# accelerate's and Lightning's batch size finders look for these words in an error's only argument.
_FOR_BATCH_SIZE_FINDERS = '\nTo a batch size finder this means the same as "CUDA out of memory."'


class BudgetError(torch.OutOfMemoryError):
    """The step does not fit the memory budget.

    A compiled step has changed nothing. A step under `memory_budget` has run to its end.
    It is a `torch.OutOfMemoryError`, and so a `RuntimeError`. Batch size finders take it for one.

    Attributes:
        smallest_bytes: From a compiled step, a budget that a plan does fit. Under `memory_budget`,
            a budget to try next.
    """

    __module__ = "refleet"

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message + _FOR_BATCH_SIZE_FINDERS)
        self.smallest_bytes = smallest_bytes

    def __str__(self) -> str:
        return str(self.args[0]).removesuffix(_FOR_BATCH_SIZE_FINDERS)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.smallest_bytes), self.__dict__


class CaptureError(RuntimeError):
    """The step cannot be compiled. The message says why and what to do.

    A capture that fails has changed nothing. If a program fails while it runs, which is rare, it
    may already have added to gradients that existed.
    """

    __module__ = "refleet"


class ReplayComplete(BaseException):
    """Stops a region's replay once it has made every tensor that backward needs."""


def refusal(cause: str, remedy: str) -> CaptureError:
    return CaptureError(
        f"cannot capture the step: {cause}. {remedy}, or run this step without compile."
    )
