"""Noticing a change in what a function takes from outside its arguments.

An equation is read once, so a global, a closure's variable or an entry of a dictionary goes into it
as a plain number. A `Watch` lists all that the function can reach, as questions that take under a
microsecond each. It errs on the side of a false alarm, which only costs another reading.
"""

import dis
import functools
import inspect
import operator
import os
import re
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Mapping
from types import (
    CellType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from nddekit.backends.tensor.torch_internals import registries
from nddekit.bytecode import CATCH, Names, names_in

from .prying import TYPE_TESTS

# Their functions, classes and modules are taken not to change.
_LIBRARIES = {"nddekit", "numpy", "pandas", "scipy", "sympy", "torch", *sys.stdlib_module_names}
_CONTAINERS = (dict, list, tuple, set, deque, ChainMap, UserDict, MappingProxyType)
# Code reaches these attributes without naming them.
_IMPLICIT = {"__call__", "__getitem__", "__getattr__", "__iter__", "__wrapped__"}
# Code that holds one of these names may reach any attribute.
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple"}
# Code that holds one of these may draw random numbers.
_RANDOM = {"random", "rand", "randn", "normal", "standard_normal", "uniform", "gauss", "rvs"}
# Code that holds one of these finds variables by names that are mere text.
_BY_TEXT = {"eval", "exec", "globals", "__globals__"}
_ENVIRONMENT = {"environ", "getenv"}
_TYPE_TESTING = {CATCH, "MATCH_CLASS"}  # `except`, and as in `case float()`


class Watch:
    """What the function can reach now. `unchanged` holds a test for each thing, by its name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.unchanged: list[tuple[str, Callable[[], bool]]] = []
        self._attributes: set[str] = set()  # all names in the code that was reached
        self._tests_types = False  # whether any of that code does so by a statement
        self._own_package = _package(getattr(function, "__module__", None))
        self._visited: dict[int, object] = {}
        self._pending: deque[tuple[str, object]] = deque()
        # A method can name attributes of an object that was visited before it.
        known = -1
        while known < len(self._attributes):
            known = len(self._attributes)
            self.unchanged.clear()
            self._visited.clear()
            self._pending.append((getattr(function, "__name__", "self"), function))
            while self._pending:
                self._visit(*self._pending.popleft())
        self._visited.clear()
        if not self._attributes.isdisjoint(_ENVIRONMENT):
            before = dict(os.environ)
            self.unchanged.append(("os.environ", lambda: os.environ == before))

    @property
    def may_pry(self) -> bool:
        """Whether the code may tell a symbol from a number, by its type or by catching an error."""
        return self._tests_types or not self._attributes.isdisjoint(TYPE_TESTS)

    @property
    def may_be_random(self) -> bool:
        """Whether the code names a way to draw random numbers."""
        return not self._attributes.isdisjoint(_RANDOM)

    def changed(self) -> list[str]:
        """The names of what has changed."""
        return [name for name, test in self.unchanged if not test()]

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, str) and not self._attributes.isdisjoint(_BY_TEXT):
            self._attributes.update(_words(value))
        if isinstance(value, int | float | str | np.generic | None) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._pending += [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, functools.partial):
            self._pending += [(name, value.func), (name, value.args), (name, value.keywords)]
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append((name, value.__func__))
        elif isinstance(value, property):
            self._pending.append((name, value.fget))
        elif hasattr(type(value), "__array__"):
            self._array(name, value)
        else:
            if isinstance(value, _CONTAINERS):
                self._container(name, value)
            self._object(name, value)

    def _function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if _in_library(module) or self._installed(module):
            self._pending.append((function.__name__, getattr(function, "__wrapped__", None)))
            return
        names = names_in(function.__code__)
        self._attributes |= names.words
        self._tests_types |= not names.instructions.isdisjoint(_TYPE_TESTING)
        for name in sorted({*names.globals, *self._named_by_text(function, names)}):
            self._binding(name, function.__globals__, name)
        self._pending += [(name, sys.modules.get(name)) for name in names.imports]
        for key in filter(self._matters, vars(function)):
            self._binding(f"{function.__name__}.{key}", vars(function), key)
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self._cell(name, cell)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if len(self._visited) > 1:  # the equation's own defaults are its parameters
                self._pending.append((f"a default of {function.__name__}", default))

    def _named_by_text(self, function: FunctionType, names: Names) -> list[str]:
        """The globals that eval or globals() may find: any number, and what some text names."""
        if names.words.isdisjoint(_BY_TEXT):
            return []
        self._attributes.update(_words(" ".join(names.words)))
        return [
            name
            for name, value in function.__globals__.items()
            if name in self._attributes or (isinstance(value, int | float) and name[0] != "_")
        ]

    def _binding(self, name: str, scope: Mapping[str, Any], key: str) -> None:
        """A variable that was deleted has not changed: there is nothing else to read."""
        value = scope.get(key)
        if key in scope and not (isinstance(value, ModuleType) and _in_library(value.__name__)):
            self.unchanged.append((name, lambda: scope.get(key, value) is value))
            self._pending.append((name, value))

    def _cell(self, name: str, cell: CellType) -> None:
        def contents(otherwise: object) -> object:
            try:
                return cell.cell_contents
            except ValueError:  # it is empty
                return otherwise

        value = contents(None)
        self.unchanged.append((name, lambda: contents(value) is value))
        self._pending.append((name, value))

    def _array(self, name: str, array: Any) -> None:
        def contents() -> tuple[tuple[int, ...], object]:
            numbers = array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)
            plain = numbers.dtype != object
            return numbers.shape, numbers.tobytes() if plain else repr(numbers.tolist())

        numeric = type(array) is np.ndarray and array.dtype != object
        read = array.tobytes if numeric else contents
        before = read()
        self.unchanged.append((f"{name}[...]", lambda: read() == before))

    def _container(self, name: str, container: Any) -> None:
        def members() -> list[object]:
            return [*container, *container.values()] if keyed else [*container]

        def unchanged() -> bool:
            now = members()
            return len(now) == len(before) and all(map(operator.is_, now, before))

        keyed = isinstance(container, Mapping)
        before = members()
        if not isinstance(container, tuple):
            self.unchanged.append((f"{name}[...]", unchanged))
        self._pending += [(f"{name}[...]", member) for member in before]

    def _object(self, name: str, value: Any) -> None:
        """A module, a class or an instance, of which only the attributes in the code matter."""
        if isinstance(value, ModuleType | type):
            if _in_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
                return
            self._pending += [(name, base) for base in getattr(value, "__bases__", ())]
        else:
            self._pending.append((name, type(value)))
        scopes = [getattr(value, "__dict__", {})]
        if isinstance(value, nn.Module):
            scopes += registries(value)
        # An installed package's code is not read, so any attribute of its objects may matter.
        opaque = self._installed(type(value).__module__) or hasattr(type(value), "toarray")
        opaque |= isinstance(value, Mapping)  # such as a ConfigParser
        for scope in scopes:
            for key in list(scope) if opaque else filter(self._matters, list(scope)):
                self._binding(f"{name}.{key}", scope, key)
        for key in filter(self._matters, dir(type(value))):
            if not key.startswith("__") and not _in_library(type(value).__module__):
                self._attribute(f"{name}.{key}", value, key)

    def _attribute(self, name: str, instance: object, key: str) -> None:
        """What an instance has from its class: a slot, or a value that it may come to override."""
        found = inspect.getattr_static(type(instance), key, None)
        if hasattr(found, "__get__") and not inspect.ismemberdescriptor(found):
            return  # a method or a property, whose code is visited with the class
        value = getattr(instance, key, None)
        self.unchanged.append((name, lambda: getattr(instance, key, value) is value))
        self._pending.append((name, value))

    def _installed(self, module: object) -> bool:
        """Whether the module is part of some other installed package than the function's own."""
        if _in_library(module) or _package(module) == self._own_package:
            return False
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        return "site-packages" in file or "dist-packages" in file

    def _matters(self, key: object) -> bool:
        if key in self._attributes or key in _IMPLICIT:
            return True
        return not self._attributes.isdisjoint(_ANY_ATTRIBUTE) and not str(key).startswith("__")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _in_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


def loop_variables(frame: FrameType) -> set[str]:
    """The variables of the `for` loops that the frame is inside."""
    names = set()
    naming = False
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.opname == "FOR_ITER":
            naming = instruction.offset < frame.f_lasti < instruction.argval
        elif naming and instruction.opname.startswith("STORE"):
            names.add(instruction.argval)
        elif not instruction.opname.startswith(("UNPACK", "EXTENDED")):
            naming = False
    return names
