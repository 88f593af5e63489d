"""Taking a history function apart into its structure and its numbers, and rebuilding it.

Only the plainest functions have a fingerprint: those made of their own code, a few numbers, tables,
and the mathematics of `math`, NumPy and PyTorch.
"""

import builtins
import functools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nddekit.backends.tensor.torch_internals import has_hooks, registries
from nddekit.bytecode import names_in

from .tables import Held, from_scipy

MOST_NUMBERS = 1000  # in one array or list
MOST_IN_ALL = 10_000
MOST_DEPTH = 8  # of functions and lists within each other
LARGEST_WHOLE = 2**53  # that a float holds exactly
BUILTINS = {"abs", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "round"}
BUILTINS |= {"list", "sum", "tuple", "zip"}
# A name that holds one of these may read a file, draw random numbers or start a gradient.
SUSPECT = ("load", "from", "memmap", "rand", "grad", "Parameter")
_BUILTINS = {name: getattr(builtins, name) for name in BUILTINS}
_ARRAYS = {np.ndarray, Tensor, nn.Parameter}
_FIXED = {bool, str, type(None), np.ufunc, torch.dtype}

Structure = tuple[Any, ...]  # a type, and then what that type needs


class _NotPlain(Exception):
    pass


class Fingerprint:
    """All that a function's values depend on.

    Attributes
    ----------
    numbers
        Those of its globals, closure and defaults.
    held
        Its tables and its long arrays, which are not copied.
    structure
        What is left of it without them, and PyTorch's default dtype.
    learned
        The tensors that need a gradient, by the place of their first entry among the numbers.
    coarse
        Whether any of the numbers has less than double precision.
    """

    def __init__(self, function: object) -> None:
        self.numbers: list[float] = []
        self.held: list[Any] = []
        self.learned: dict[int, Tensor] = {}
        self.coarse = False
        self.structure = self._part(function, MOST_DEPTH, ()), torch.get_default_dtype()

    def _part(self, value: Any, depth: int, attributes: tuple[str, ...]) -> Structure:
        """The structure of one value, which is used by code that names these attributes."""
        kind: Any = type(value)
        if kind is float or (kind is int and abs(value) < LARGEST_WHOLE):
            self.numbers.append(value)
            return (kind,)
        if value is math or value is np or value is torch or value is np.interp or kind in _FIXED:
            return None, value
        if kind is np.ndarray and value.size > MOST_NUMBERS:
            return self._hold(value, ())
        if kind in _ARRAYS or isinstance(value, np.number):
            return self._array(value)
        if kind is BuiltinFunctionType or (kind is type and value.__module__ == "builtins"):
            if value.__module__ in ("math", "torch") or value is _BUILTINS.get(value.__name__):
                return None, value
            raise _NotPlain
        if not depth or len(self.numbers) > MOST_IN_ALL:
            raise _NotPlain
        if kind is FunctionType:
            return self._function(value, depth - 1)
        if kind in (list, tuple) and len(value) <= MOST_NUMBERS:
            return kind, *[self._part(member, depth - 1, attributes) for member in value]
        if kind is dict and {str}.issuperset(map(type, value)):
            return kind, tuple(value), self._part([*value.values()], depth, attributes)
        if kind is MethodType:
            function = self._part(value.__func__, depth, ())
            used = _names(value.__func__.__code__).attributes
            return kind, function, self._attributes(value.__self__, depth, used)
        if kind is functools.partial:
            used = _names(value.func.__code__).attributes if hasattr(value.func, "__code__") else ()
            return kind, self._part([value.func, value.args, value.keywords], depth, used)
        if kind.__module__.startswith("scipy.interpolate.") and (table := from_scipy(value)):
            return self._hold(table, (table.degree, table.shape, table.axis))
        return self._object(value, depth, attributes)

    def _hold(self, value: Any, form: tuple[Any, ...]) -> Structure:
        self.held.append(value)
        return None, Held(len(self.held) - 1, form)

    def _array(self, value: Any) -> Structure:
        array = value
        learned = False
        if isinstance(value, Tensor):
            array = (value.detach() if value.requires_grad else value).numpy()
            if learned := value.requires_grad and torch.is_grad_enabled():
                self.learned[len(self.numbers)] = value
        kind = array.dtype.kind
        small = array.size <= MOST_NUMBERS
        if not (small and (kind == "f" or (kind == "i" and abs(array).max() < LARGEST_WHOLE))):
            raise _NotPlain
        self.coarse |= kind == "f" and array.itemsize < 8
        self.numbers += array.ravel().tolist()
        return np.ndarray, type(value), array.dtype, learned, array.shape

    def _function(self, function: FunctionType, depth: int) -> Structure:
        code = function.__code__
        names = _names(code)
        if names.effects or function.__dict__ or function.__kwdefaults__:
            raise _NotPlain
        scope = function.__globals__
        parts = [scope[name] if name in scope else _BUILTINS[name] for name in names.globals]
        for cell in function.__closure__ or ():
            parts.append(cell.cell_contents)
        parts += function.__defaults__ or ()
        return FunctionType, code, *[self._part(part, depth, names.attributes) for part in parts]

    def _object(self, value: Any, depth: int, attributes: tuple[str, ...]) -> Structure:
        """Anything else: the attributes that are named, or its call if there are none.

        A twin fails if it needs another attribute, so a tape is still right.
        """
        if not callable(value) or any(_has(value, name) for name in attributes):
            return self._attributes(value, depth, attributes)
        plain = type(value).__call__ is nn.Module.__call__ and not has_hooks(value)
        return self._part(value.forward if plain else value.__call__, depth - 1, ())

    def _attributes(self, value: Any, depth: int, attributes: tuple[str, ...]) -> Structure:
        named = tuple(name for name in attributes if _has(value, name))
        if any(isinstance(getattr(type(value), name, None), property) for name in named):
            raise _NotPlain
        members = [getattr(value, name) for name in named]
        return _Attributes, named, self._part(members, depth, attributes)


def fingerprint(function: object) -> Fingerprint | None:
    """The function's fingerprint, or None if it may depend on something else."""
    try:
        return Fingerprint(function)
    except (_NotPlain, KeyError, ValueError, TypeError, AttributeError, RuntimeError):
        return None  # an unknown name, or an odd array


def _has(value: object, name: str) -> bool:
    """`hasattr`, without running any code of the user's."""
    if isinstance(value, nn.Module) and any(name in scope for scope in registries(value)):
        return True
    return name in getattr(value, "__dict__", ()) or hasattr(type(value), name)


class _Attributes(SimpleNamespace):
    """Stands in for an object, but only for as long as nothing but its attributes is used."""

    __bool__: Any = None
    __eq__: Any = None
    __ne__: Any = None


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    effects: bool


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> _Names:
    names = names_in(code)
    suspect = any(part in name for name in names.attributes for part in SUSPECT)
    effects = bool(names.written or names.imports or suspect)
    return _Names(tuple(sorted(names.globals)), tuple(sorted(names.attributes)), effects)


def rebuilt(structure: Any, numbers: Iterator[Any], stand_in: Callable[[Any], Any]) -> Any:
    """A twin, with these numbers. What holds none of them is passed through `stand_in`."""
    kind, *rest = structure
    if kind in (float, int):
        return next(numbers)
    if kind is None:
        return stand_in(rest[0])
    if kind is np.ndarray:
        shape = rest[-1]
        return stand_in(np.reshape)([next(numbers) for _ in range(math.prod(shape))], shape)
    if kind in (dict, _Attributes):
        return kind(**dict(zip(rest[0], rebuilt(rest[1], numbers, stand_in), strict=True)))
    if kind is functools.partial:
        function, args, keywords = rebuilt(rest[0], numbers, stand_in)
        return functools.partial(function, *args, **keywords)
    if kind is MethodType:
        return MethodType(*(rebuilt(part, numbers, stand_in) for part in rest))
    if kind is not FunctionType:
        return kind(rebuilt(member, numbers, stand_in) for member in rest)
    code = stand_in(rest[0])
    parts = (rebuilt(part, numbers, stand_in) for part in rest[1:])
    scope = {name: next(parts) for name in _names(code).globals}
    closure = tuple(CellType(next(parts)) for _ in code.co_freevars)
    return FunctionType(code, scope, argdefs=tuple(parts), closure=closure)
