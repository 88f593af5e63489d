"""Refusing a body that tells the symbols on which it is read from the numbers that they stand for.

It would take another branch than it does on numbers. It can tell by asking for a type, or by
catching the error with which an `if` or a `float` is refused. Python has no hook for either, so
such a body is read once more under a trace function, as a debugger would run it.
"""

import contextlib
import dis
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch

from .guards import from_user, varies

TYPE_TESTS = {"isinstance", "type", "isscalar", "is_tensor", "hasattr", "getattr"}
_NUMBERS = (np.float64(1), torch.empty(()))
_MATCH_CLASS = dis.opmap["MATCH_CLASS"]  # the instruction for `case float()`
_OURS = ("sympy", "nddekit")

_ASKS = (
    "asks whether {} is a number. The body is run once, on symbols, so the answer would be wrong. "
    "Leave the test out: t and each state are always single numbers, unless shapes= names them."
)
_CATCHES = (
    "catches an error that says it cannot be read as an equation ({}), and so would become another "
    "one. Take out the `try`. Choose with np.where(condition, value, other), and use NumPy's "
    "functions in place of those of math."
)


class _Tracer:
    """Notes each offence. To raise at once would not do, as the body might catch that too."""

    def __init__(self) -> None:
        self.offences: list[str] = []
        self.lent: list[tuple[dict[str, Any], str]] = []  # globals that hide a built-in
        self.matched: list[object] = []  # the expressions that met a `case` with a class

    def _isinstance(self, value: object, kinds: Any) -> bool:
        kinds = type if kinds == self._type else kinds
        numeric = any(isinstance(number, kinds) for number in _NUMBERS)
        if varies(value) and numeric and not isinstance(value, kinds):
            self.offences.append(_ASKS.format(value))
        return isinstance(value, kinds)

    def _type(self, value: Any, *rest: Any) -> Any:
        if varies(value):
            self.offences.append(_ASKS.format(value))
        return type(value, *rest)

    def _hasattr(self, value: object, name: str) -> bool:
        if varies(value) and hasattr(_NUMBERS[0], name) and not hasattr(value, name):
            self.offences.append(_ASKS.format(value))
        return hasattr(value, name)

    def _getattr(self, value: object, name: str, *default: object) -> Any:
        self._hasattr(value, name)
        return getattr(value, name, *default)

    def watch_matching(self, on: bool) -> None:
        """A `case` whose class does not fit asks for the `__class__`, which can be overheard."""

        def overhear(value: object, name: str) -> Any:
            if name == "__class__":
                self.matched.append(value)
            return object.__getattribute__(value, name)

        if on:
            setattr(sympy.Basic, "__getattribute__", overhear)  # noqa: B010
        elif "__getattribute__" in vars(sympy.Basic):
            delattr(sympy.Basic, "__getattribute__")
            self.offences += map(_ASKS.format, filter(varies, self.matched))
            self.matched.clear()

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        """A new frame. Only those of the user are followed."""
        code = frame.f_code
        asks = code is np.isscalar.__code__ or code is torch.is_tensor.__code__
        if asks and frame.f_back and from_user(frame.f_back):
            self._isinstance(frame.f_locals[code.co_varnames[0]], float)
        if not from_user(frame) or "-packages" in code.co_filename:
            return None
        stand_ins: dict[str, Any] = {"isinstance": self._isinstance, "type": self._type}
        stand_ins |= {"hasattr": self._hasattr, "getattr": self._getattr}
        for name, stand_in in stand_ins.items():
            if name in code.co_names and name not in frame.f_globals:
                self.lent.append((frame.f_globals, name))
                frame.f_globals[name] = stand_in
        frame.f_trace_lines = False
        frame.f_trace_opcodes = _MATCH_CLASS in code.co_code[::2]
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, details: Any) -> Any:
        if event == "opcode":
            self.watch_matching(frame.f_code.co_code[frame.f_lasti] == _MATCH_CLASS)
        if event == "exception" and issubclass(details[0], TypeError | ValueError):
            modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(details[2]))
            if any(module.partition(".")[0] in _OURS for module in modules):
                self.offences.append(_CATCHES.format(details[1]))
        return self._on_event


@contextlib.contextmanager
def without_prying(name: str) -> Iterator[None]:
    """Raise afterwards if the body of this name, which is read inside, has pried."""
    tracer = _Tracer()
    debugger = sys.gettrace()
    sys.settrace(tracer.on_call)
    try:
        yield
    finally:
        sys.settrace(debugger)
        tracer.watch_matching(False)
        for scope, builtin in tracer.lent:
            del scope[builtin]
    if tracer.offences:
        raise TypeError(f"{name} {tracer.offences[0]}")
