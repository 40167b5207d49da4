"""Name a memory budget, and get the fastest training step that fits, with the same gradients."""

from refleet._compile import Step, compile
from refleet._errors import BudgetError, CaptureError
from refleet._native import Report

__all__ = ["BudgetError", "CaptureError", "Report", "Step", "compile"]
