"""Whether a field's Python does the same at every call, so that one call can stand for them all.

The search starts at the field and follows its closures, and the globals and attributes that its
code names. It must meet only things that are known to hold no hidden state. PyTorch's own code is
not searched, since `recording` sees what that does.
"""

import collections
import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from nddekit.bytecode import names_in

from ..tensor.torch_internals import has_hooks, registries
from . import Refusal

MOST_OBJECTS = 5000
LIBRARIES = {"torch", "numpy", "math", "operator", "_operator", "builtins", "functools", "typing"}
PLAIN = (
    *(torch.Tensor, int, float, complex, str, bytes, slice, range, enum.Enum),
    *(types.NoneType, types.EllipsisType, torch.dtype, torch.device, np.generic, np.ufunc),
)
CONTAINERS = (list, dict, set, collections.deque)
# Methods that Python calls without naming them
IMPLICIT = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__enter__"}
IMPLICIT |= {f"__{side}{name}__" for name in ("add", "sub", "mul", "matmul") for side in ("", "r")}
EFFECTS = {"print", "input", "open", "eval", "exec", "globals", "vars", "setattr", "delattr"}
UNKNOWN = "uses `{}`, which may be random or keep state of its own"


def _in_library(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in LIBRARIES and "random" not in module


def _entrance(earlier: str | None, value: Any) -> str | None:
    """The name by which the search came into Python's standard library, if it is in there."""
    if isinstance(value, (*CONTAINERS, tuple, types.SimpleNamespace)):
        return earlier
    if isinstance(value, types.ModuleType):
        module = name = value.__name__
    else:
        named = value if isinstance(value, type | types.FunctionType) else type(value)
        module, name = str(named.__module__), named.__name__
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return None
    return earlier or (None if _in_library(module) else name)


def _classes_to_search(kind: type) -> list[type]:
    """The classes of an object whose code must be searched."""
    if issubclass(kind, torch.autograd.Function):
        raise Refusal(f"uses {kind.__name__}, which has a backward pass of its own")
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise Refusal("uses TorchScript")
    return [base for base in kind.__mro__ if not _in_library(base.__module__)]


_own_classes: Callable[[type], list[type]] = functools.lru_cache(maxsize=1024)(_classes_to_search)


class Reach:
    """All that a field's Python can get at. `copies` holds each container beside a copy of it."""

    def __init__(self, field: object) -> None:
        self.seen: dict[int, object] = {}
        self.attributes = set(IMPLICIT)
        self.namespaces: list[Mapping[str, Any]] = []
        self.paths: list[tuple] = []  # the objects that led to each namespace
        self.copies: list[tuple[Any, Any]] = []
        self.visit(field)
        searched = None
        while searched != len(self.attributes):  # code that was just found may name more
            searched = len(self.attributes)
            for namespace, path in zip(self.namespaces, self.paths, strict=True):
                for name in self.attributes.intersection(namespace):
                    self.visit(namespace[name], path)

    def visit(self, value: Any, path: tuple = ()) -> None:
        if id(value) in self.seen or isinstance(value, PLAIN):
            return
        self.seen[id(value)] = value
        if len(self.seen) > MOST_OBJECTS:
            raise Refusal(f"refers to more than {MOST_OBJECTS:,} objects")
        path = (*path, value)
        try:
            parts = self._parts(value)
        except Refusal:
            entrance = functools.reduce(_entrance, path, None)
            if entrance:  # the user wrote that, and none of the names behind it
                raise Refusal(UNKNOWN.format(entrance)) from None
            raise
        self.paths += [path] * (len(self.namespaces) - len(self.paths))
        for part in parts:
            self.visit(part, path)

    def _parts(self, value: Any) -> Any:
        """Take note of an object, and return those that it leads to whatever the code names."""
        if isinstance(value, nn.Module):
            if has_hooks(value):
                raise Refusal(f"has hooks on its {type(value).__name__}")
            self.namespaces.append(vars(value))
            return [*_own_classes(type(value)), *registries(value)[-1].values()]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            if value.__name__ == "numpy" or not _in_library(value.__name__):
                self.namespaces.append(vars(value))
            return ()
        if isinstance(value, type):
            self.namespaces += map(vars, _own_classes(value))
            return ()
        if isinstance(value, (*CONTAINERS, tuple, frozenset)):
            if isinstance(value, CONTAINERS):
                self.copies.append((value, value.copy()))
            members = value.values() if isinstance(value, dict) else value
            return [*_own_classes(type(value)), *members]
        if isinstance(value, np.ndarray) and value.dtype != object:
            self.copies.append((value, value.copy()))
            return ()
        return self._wrapped(value)

    def _function(self, function: types.FunctionType) -> list[Any]:
        if _in_library(function.__globals__.get("__name__")):
            return [getattr(function, "__wrapped__", None)]
        names = names_in(function.__code__)
        if names.written:
            raise Refusal(f"keeps state of its own, in `{min(names.written)}`")
        if effects := names.globals & EFFECTS:
            raise Refusal(f"calls `{min(effects)}`")
        self.attributes |= names.attributes
        self.namespaces.append(vars(function))
        parts = [
            *map(function.__globals__.get, names.globals),
            *map(sys.modules.get, names.imports),
        ]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable is not yet bound
                parts.append(cell.cell_contents)
        return [*parts, function.__defaults__, *(function.__kwdefaults__ or {}).values()]

    def _wrapped(self, value: Any) -> list[Any]:
        """The same for methods and the like, and for instances of plain classes."""
        kind = type(value)
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, *value.keywords.values()]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        owner = getattr(value, "__self__", None)
        if kind is types.BuiltinMethodType and not isinstance(owner, types.ModuleType | None):
            return [owner]
        classes = _own_classes(kind)
        if kind in (types.MethodDescriptorType, types.GetSetDescriptorType):
            return []
        if kind in (types.BuiltinFunctionType, type(np.sum)) and _in_library(value.__module__):
            return []
        written_in_python = kind.__new__ is object.__new__ and not hasattr(value, "__code__")
        if hasattr(value, "__dict__") and (written_in_python or kind is types.SimpleNamespace):
            self.namespaces.append(vars(value))
            return classes
        raise Refusal(UNKNOWN.format(getattr(value, "__name__", kind.__name__)))


def _contents(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    if isinstance(container, dict):
        return [*container, *map(id, container.values())]
    return container if isinstance(container, set) else [*map(id, container)]


def _restore(container: Any, copy: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = copy
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(copy)


@contextlib.contextmanager
def without_effects(field: object) -> Iterator[None]:
    """Refuse a field that may have state. If a call changes a container, undo that and refuse."""
    copies = Reach(field).copies
    try:
        yield
    finally:
        changed = [pair for pair in copies if _contents(pair[0]) != _contents(pair[1])]
        for container, copy in changed:
            _restore(container, copy)
        if changed:
            raise Refusal(f"keeps state of its own, in a {type(changed[0][0]).__name__}")
