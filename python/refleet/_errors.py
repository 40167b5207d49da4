"""The package's exceptions. The extension module raises these too."""


class BudgetError(RuntimeError):
    """The step does not fit the budget.

    A program has changed nothing; eager code has run to its end.

    Attributes:
        smallest_bytes: A budget that does fit.
    """

    __module__ = "refleet"

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message, smallest_bytes)
        self.smallest_bytes = smallest_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class CaptureError(RuntimeError):
    """The step cannot run as a program. Nothing has been changed."""

    __module__ = "refleet"


class ReplayComplete(BaseException):
    """Unwinds a recomputed region whose replay has all it needs."""


def refusal(cause: str, way_out: str) -> CaptureError:
    return CaptureError(
        f"cannot capture the step: {cause}. {way_out}, or run this step without compile."
    )
