"""Tells the core where the user's code is, and passes its warnings on."""

import sys
import traceback
import warnings
import weakref
from collections.abc import Sequence

import torch

from refleet import _cuda_graphs, _user_code

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class FrontEnd:
    """The Python half of the core's FrontEnd."""

    def __init__(self, models: Sequence[torch.nn.Module] = ()) -> None:
        _cuda_graphs.announce()
        self._unnamed = list(models)
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()

    def warn(self, message: str) -> None:
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def location(self) -> str:
        return _user_code.innermost_line(traceback.walk_stack(sys._getframe(1)))

    def module(self) -> str:
        """Its name in the models, or else in the outermost module that is running."""
        while self._unnamed:
            self._learn_names(self._unnamed.pop())
        running = []
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code is _MODULE_CALL:
                if name := self._names.get(module := frame.f_locals["self"]):
                    return name
                running.append(module)
        if not running:
            return ""
        self._learn_names(running[-1])
        return next(self._names[module] for module in running if module in self._names)

    def _learn_names(self, model: torch.nn.Module) -> None:
        for name, module in model.named_modules():
            self._names.setdefault(module, name or type(module).__name__)
