"""Name a memory budget, and get the fastest training step that fits, with the same gradients."""

from refleet import _loading as _loading
from refleet._compile import Step, compile
from refleet._distributed_optimizer import (
    DistributedOptimizer,
    OptimizerStats,
    distributed_optimizer,
)
from refleet._errors import BudgetError, CaptureError
from refleet._group import Group, init
from refleet._memory_budget import MemoryBudget, memory_budget
from refleet._native import Report, is_recomputing
from refleet._optimizers import Lamb, Lars
from refleet._recompute import (
    exclude_ops_in_recompute,
    recompute,
    recompute_hybrid,
    recompute_sequential,
)
from refleet._rng_tracker import RngStateTracker, get_rng_state_tracker
from refleet._save import load, save
from refleet._strategy import DistributedStrategy

__all__ = [
    "BudgetError",
    "CaptureError",
    "DistributedOptimizer",
    "DistributedStrategy",
    "Group",
    "Lamb",
    "Lars",
    "MemoryBudget",
    "OptimizerStats",
    "Report",
    "RngStateTracker",
    "Step",
    "compile",
    "distributed_optimizer",
    "exclude_ops_in_recompute",
    "get_rng_state_tracker",
    "init",
    "is_recomputing",
    "load",
    "memory_budget",
    "recompute",
    "recompute_hybrid",
    "recompute_sequential",
    "save",
]
