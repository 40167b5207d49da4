"""compile(), and the step that it returns."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, SupportsFloat, TypeVar, cast

import torch

from refleet import _changes, _checkpoints, _interrupts, _native, _trees
from refleet._capture import Capture, EagerCall, Layout
from refleet._distributed_optimizer import DistributedOptimizer, note_step
from refleet._errors import CaptureError, refusal
from refleet._models import as_list
from refleet._strategy import DistributedStrategy, budget_text, to_native
from refleet._survey import CALLED_BY_TORCH, Survey
from refleet._user_code import is_user_module

P = ParamSpec("P")
R = TypeVar("R")

# Above the number of programs that the core keeps.
_MOST_KEYS = 64
_MOST_SELF_INFLICTED_CAPTURES = 4


class Step(Generic[P, R]):
    """A training step, made by `compile`."""

    def __init__(
        self,
        loss_fn: Callable[P, R],
        models: list[torch.nn.Module],
        checkpoints: list[str],
        core: _native.CompiledStep,
        optimizer: DistributedOptimizer | None,
    ) -> None:
        self._loss_fn = loss_fn
        self._models = models
        self._marking = functools.partial(_checkpoints.reported, models, checkpoints)
        self._core = core
        self._optimizer = optimizer
        self._lock = threading.RLock()
        # The core wants text, so each distinct Python state gets a number.
        self._keys: dict[tuple[object, ...], int] = {}
        self._key_numbers = itertools.count()
        # Every name that the step's code mentions.
        self._names = CALLED_BY_TORCH
        self._warned_of: set[str] = set()
        # What the latest step changed in the model, and how often in a row that made a new key.
        self._changed_attribute: str | None = None
        self._self_inflicted_captures = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `loss_fn(*args, **kwargs).backward()`: gradients accumulate in `.grad`.

        With an optimizer, as its `minimize` of that loss, computed under its `autocast`.

        Returns:
            What the loss function returns, detached.

        Raises:
            BudgetError: No plan fits.
            CaptureError: The step cannot run as a program, and may not fall back.
        """
        return cast(R, self._enter((args, kwargs), weight=1))

    def weighted(self, weight: SupportsFloat, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """For a step with an optimizer: a call, with a weight as in its `backward`."""
        return cast(R, self._enter((args, kwargs), float(weight)))

    def prepare(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Captures and plans for these arguments, and changes nothing."""
        self._enter((args, kwargs), weight=None)

    def reset(self) -> None:
        """Forgets every program, and that it has fallen back."""
        with self._lock:
            self._core.reset()
            self._keys.clear()
            self._changed_attribute = None

    def report(self) -> _native.Report:
        """The latest call's plan. Print it to see what is recomputed and what holds the peak."""
        return self._core.report()

    @property
    def program(self) -> str:
        """The latest call's ops in running order, as text for people."""
        return self._core.program()

    @_interrupts.whole_or_not_at_all()
    def _enter(self, arguments: Any, weight: float | None) -> Any:
        """With no weight, only prepares."""
        eager = EagerCall(self._loss_fn, self._models, arguments)
        if not self._core.has_fallen_back():
            try:
                return self._run_program(arguments, weight)
            except CaptureError as error:
                if not self._core.fall_back(str(error), eager):
                    raise
        if weight is None:
            return None
        outputs, template = self._core.run_eagerly(eager, weight)
        if self._optimizer is not None:
            note_step(self._optimizer)
        return _trees.fill(template, outputs)

    def _run_program(self, arguments: Any, weight: float | None) -> Any:
        tensors: list[torch.Tensor] = []
        shape: list[object] = []
        others: list[Any] = []

        def note_container(container: object) -> None:
            # The user's own has methods, which may read anything.
            if is_user_module(type(container).__module__):
                others.extend((type(container), _trees.attributes_beside_items(container)))

        template = _trees.split(arguments, tensors, shape, others.append, note_container)
        _require_plain_tensors(tensors)
        result = None
        with self._lock:
            survey = self._survey(others)
            key = self._number((*shape, *survey.tokens))
            call = _native.StepCall(str(key), tensors, survey.tensors, survey.generators)
            capture = Capture(self._loss_fn, self._models, template, survey, self._marking)
            if weight is not None:
                result = self._finish(survey, arguments, *self._core.run(call, capture, weight))
                if self._optimizer is not None:
                    note_step(self._optimizer)
            else:
                self._core.prepare(call, capture)
            # The step's own counters and logs must not make a new key, or it would never repeat.
            if self._warn_of_unrepeated(capture) and not self._changed_attribute:
                self._keys.setdefault((*shape, *self._survey(others).tokens), key)
        for message in capture.warnings:
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return result

    def _survey(self, arguments: list[Any]) -> Survey:
        while True:
            survey = Survey(self._models, self._loss_fn, arguments, self._names)
            if survey.mentioned <= self._names:
                return survey
            self._names |= survey.mentioned

    def _number(self, tokens: tuple[object, ...]) -> int:
        number = self._keys.pop(tokens, None)
        if number is None and self._changed_attribute:
            if self._self_inflicted_captures == _MOST_SELF_INFLICTED_CAPTURES:
                raise refusal(
                    f"its guards do not settle: every step changes `{self._changed_attribute}`, "
                    "and each value needs a program of its own",
                    "Keep it in a buffer that is updated in place, change it outside the step",
                )
            self._self_inflicted_captures += 1
        else:
            self._self_inflicted_captures = 0
        self._keys[tokens] = next(self._key_numbers) if number is None else number
        while len(self._keys) > _MOST_KEYS:
            del self._keys[next(iter(self._keys))]
        return self._keys[tokens]

    def _finish(
        self, survey: Survey, arguments: Any, outputs: list[torch.Tensor], layout: Layout
    ) -> Any:
        self._changed_attribute = None
        if layout.assignments:
            places = _changes.places_of(survey, arguments)
            tensors = [*outputs, *reversed(survey.tensors)]
            for assignment in layout.assignments:
                assignment.apply(places, tensors)
                if not assignment.only_swaps_tensors and assignment.place_index < len(
                    survey.places
                ):
                    self._changed_attribute = assignment.label
        return _trees.fill(layout.result, outputs)

    def _warn_of_unrepeated(self, capture: Capture) -> bool:
        """Returns whether there were any. More tensors make a new key, and so another capture."""
        labels = {change.label for change in capture.unrepeated if not change.stores_tensors}
        for label in sorted(labels - self._warned_of):
            capture.warn(
                f"the step changes `{label}`, which will happen only when refleet captures it, "
                "since no Python runs otherwise. Return values from the loss function to get them "
                "at every step."
            )
        self._warned_of |= labels
        return bool(labels)


def _require_plain_tensors(tensors: list[torch.Tensor]) -> None:
    for position, tensor in enumerate(tensors):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise refusal(
                f"tensor {position} of its arguments is of the subclass {type(tensor).__name__}",
                "Pass a plain torch.Tensor",
            )


def compile(
    loss_fn: Callable[P, R],
    model: torch.nn.Module | Iterable[torch.nn.Module],
    memory_budget: float | str | None = None,
    *,
    exact: bool = True,
    strategy: DistributedStrategy | None = None,
    optimizer: DistributedOptimizer | None = None,
    verify_every: int | None = None,
    fallback: bool = True,
) -> Step[P, R]:
    """Makes the fastest training step found that fits the budget, with the plain step's results.

    Nothing runs until the step's first call. The model is not wrapped or changed.

    Args:
        loss_fn: Takes any nesting of tensors and plain values, and returns the loss or a tuple that
            starts with it.
        model: The module, or modules, that `loss_fn` uses.
        memory_budget: Limits the tensor bytes that a step holds above what exists between steps.
            Bytes, a size ("1.5GiB"), "auto" (what the device has free) or None; or, for each input
            shape, "40%" of the plain step's peak, or "min" (the smallest found that at most doubles
            the step's time).
        exact: False allows tiling, which reaches far smaller budgets. Rounding then differs from
            the plain step's; random draws do not.
        strategy: Its `recompute_configs` mark and refine what is recomputed. It is read now.
            An optimizer brings its own.
        optimizer: From `distributed_optimizer`. Each call of the step then ends in its `step`.
        verify_every: A program's second step captures again and must find the same ops and
            constants. This repeats that check every so many steps.
        fallback: A step that cannot be captured runs under `memory_budget` instead, with one
            warning. False asks for a CaptureError.
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    models = as_list(model)
    if verify_every is not None and type(verify_every) is not int:
        raise TypeError(f"verify_every must be a number of steps or None, not {verify_every!r}")
    strategy = DistributedStrategy() if strategy is None else strategy
    if not isinstance(strategy, DistributedStrategy):
        raise TypeError(f"strategy must be a DistributedStrategy, not {type(strategy).__name__}")
    if optimizer is not None and not isinstance(optimizer, DistributedOptimizer):
        raise TypeError(
            f"optimizer must come from distributed_optimizer(), but is a {type(optimizer).__name__}"
        )
    core = _native.CompiledStep(
        budget_text(memory_budget),
        exact,
        to_native(strategy),
        None if optimizer is None else optimizer._core,
        verify_every,
        fallback,
    )
    strategy = strategy if optimizer is None else optimizer._strategy
    checkpoints = list(strategy.recompute_configs["checkpoints"]) if strategy.recompute else []
    _checkpoints.find(models, checkpoints)
    return Step(loss_fn, models, checkpoints, core, optimizer)
