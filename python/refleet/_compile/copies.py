"""Makes sure that a copy of a step trains the copy of the model, and never the original."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refleet._compile.state_guards import StateGuards


class Origin(NamedTuple):
    """What a copy knows of its original. Pickles of steps hold this class's name and fields."""

    outside_parameters: int
    has_optimizer: bool
    has_function: bool = True

    def require_faithful_copy(
        self, loss_fn: Callable[..., Any], models: list[torch.nn.Module]
    ) -> None:
        """Copying never fails for these reasons, since most copies of a model never train."""
        if self.has_optimizer:
            cause = "an optimizer cannot be copied"
        elif not self.has_function:
            cause = "a lambda or a local function cannot be pickled, as a method of the model can"
        elif count_outside_parameters(loss_fn, models) > self.outside_parameters:
            cause = (
                "its loss function still refers to the original model, such as through a global. "
                "A method of the model would follow it into a copy"
            )
        else:
            return
        raise RuntimeError(
            f"this step is a copy, and cannot run: {cause}. Call compile() for the copied model."
        )


def rebound(value: Any, copies: dict[int, Any], within: tuple[Any, ...] = ()) -> Any:
    """The value's copy in `copies`, which is deepcopy's memo, or else the value itself.

    deepcopy shares functions, so those whose closure or defaults have been copied are made anew.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, types.FunctionType) or value in within:
        return value
    has_changed = False

    def part(old: Any) -> Any:
        nonlocal has_changed
        new = rebound(old, copies, (*within, value))
        has_changed |= new is not old
        return new

    def cell(old: types.CellType) -> types.CellType:
        try:
            contents = part(old.cell_contents)
        except ValueError:  # The variable has no value yet.
            return old
        return old if contents is old.cell_contents else types.CellType(contents)

    function = types.FunctionType(
        value.__code__,
        value.__globals__,
        argdefs=tuple(map(part, value.__defaults__ or ())),
        closure=tuple(map(cell, value.__closure__ or ())),
    )
    functools.update_wrapper(function, value, updated=())
    function.__kwdefaults__ = {key: part(old) for key, old in (value.__kwdefaults__ or {}).items()}
    function.__dict__ = {key: part(old) for key, old in vars(value).items()}
    return function if has_changed else value


def count_outside_parameters(loss_fn: Callable[..., Any], models: list[torch.nn.Module]) -> int:
    """How many parameters the function can reach that are not the models'.

    A copy's count is above its original's if it still refers to the original's models.
    """
    reached = StateGuards.collect([], loss_fn, [], []).tensors
    own = {id(parameter) for model in models for parameter in model.parameters()}
    return len({id(each) for each in reached if isinstance(each, torch.nn.Parameter)} - own)
