"""Taking a history function apart into its structure and its numbers, and rebuilding it.

Only the plainest functions have a fingerprint: those made of their own code, a few numbers, and the
mathematics of `math`, NumPy and PyTorch. Two with the same fingerprint give the same values.
"""

import builtins
import functools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from nddekit.backends.replay.purity import names_in

MOST_NUMBERS = 1000  # in one array or list
MOST_DEPTH = 6  # of functions and lists within each other
LARGEST_WHOLE = 2**53  # that a float holds exactly
BUILTINS = {"abs", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "round"}
BUILTINS |= {"list", "sum", "tuple", "zip"}
# A name that holds one of these may read a file, draw random numbers or start a gradient.
SUSPECT = ("load", "from", "memmap", "rand", "grad", "Parameter")
_BUILTINS = {name: getattr(builtins, name) for name in BUILTINS}
_FIXED = {bool, str, type(None), np.ufunc, torch.dtype}

Structure = tuple[Any, ...]  # a type, and then what that type needs


class Fingerprint(NamedTuple):
    """All that a function's values depend on."""

    structure: tuple[Structure, torch.dtype]  # with PyTorch's default dtype
    numbers: list[float]  # those of its globals, closure and defaults


class _NotPlain(Exception):
    pass


def fingerprint(function: object) -> Fingerprint | None:
    """The function's fingerprint, or None if it may depend on something else."""
    numbers: list[float] = []
    try:
        return Fingerprint(
            (_structure(function, numbers, MOST_DEPTH), torch.get_default_dtype()), numbers
        )
    except (_NotPlain, KeyError, ValueError, TypeError):  # an unknown name, or an odd tensor
        return None


def _structure(value: Any, numbers: list[float], depth: int) -> Structure:
    """What is left of a value once its numbers have been moved to the list."""
    kind: Any = type(value)
    if kind is float or (kind is int and abs(value) < LARGEST_WHOLE):
        numbers.append(value)
        return (kind,)
    if value is math or value is np or value is torch or kind in _FIXED:
        return None, value
    if depth and kind is FunctionType and not (value.__dict__ or value.__kwdefaults__):
        code = value.__code__
        scope = value.__globals__
        parts = [scope[name] if name in scope else _BUILTINS[name] for name in _globals(code)]
        for cell in value.__closure__ or ():
            parts.append(cell.cell_contents)
        parts += value.__defaults__ or ()
        return kind, code, *[_structure(part, numbers, depth - 1) for part in parts]
    if kind is torch.Tensor and not value.requires_grad:
        value = value.numpy()
    if isinstance(value, np.ndarray | np.number) and _plain_array(value):
        numbers += value.ravel().tolist()
        return np.ndarray, kind, value.dtype, value.shape
    if depth and kind in (list, tuple) and len(value) <= MOST_NUMBERS:
        return kind, *[_structure(member, numbers, depth - 1) for member in value]
    if depth and kind in (dict, SimpleNamespace):
        named = value if kind is dict else vars(value)
        if {str}.issuperset(map(type, named)):
            return kind, tuple(named), _structure([*named.values()], numbers, depth)
    if depth and kind is functools.partial:
        return kind, _structure([value.func, value.args, value.keywords], numbers, depth)
    if kind is BuiltinFunctionType and value.__module__ in ("math", "torch"):
        return None, value
    if kind in (BuiltinFunctionType, type) and value is _BUILTINS.get(value.__name__):
        return None, value
    raise _NotPlain


def _plain_array(array: Any) -> bool:
    if array.size > MOST_NUMBERS or (array.ndim and type(array) is not np.ndarray):
        return False
    kind = array.dtype.kind
    return kind == "f" or (kind == "i" and abs(array).max() < LARGEST_WHOLE)


@functools.lru_cache(maxsize=256)
def _globals(code: CodeType) -> tuple[str, ...]:
    """The global names in code that has no effects."""
    names = names_in(code, code.co_freevars)
    suspect = any(part in name for name in names.attributes for part in SUSPECT)
    if names.written or names.imports or suspect:
        raise _NotPlain
    return tuple(sorted(names.globals))


def rebuilt(structure: Any, numbers: Iterator[Any], stand_in: Callable[[Any], Any]) -> Any:
    """The inverse of `_structure`. What holds no numbers is passed through `stand_in`."""
    kind, *rest = structure
    if kind in (float, int):
        return next(numbers)
    if kind is None:
        return stand_in(rest[0])
    if kind is np.ndarray:
        shape = rest[-1]
        return stand_in(np.array)([next(numbers) for _ in range(math.prod(shape))]).reshape(shape)
    if kind in (dict, SimpleNamespace):
        return kind(**dict(zip(rest[0], rebuilt(rest[1], numbers, stand_in), strict=True)))
    if kind is functools.partial:
        function, args, keywords = rebuilt(rest[0], numbers, stand_in)
        return functools.partial(function, *args, **keywords)
    if kind is not FunctionType:
        return kind(rebuilt(member, numbers, stand_in) for member in rest)
    code = stand_in(rest[0])
    parts = (rebuilt(part, numbers, stand_in) for part in rest[1:])
    scope = {name: next(parts) for name in _globals(code)}
    closure = tuple(CellType(next(parts)) for _ in code.co_freevars)
    return FunctionType(code, scope, argdefs=tuple(parts), closure=closure)
