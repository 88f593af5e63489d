"""Arrays of expressions, on which NumPy's functions work.

NumPy does the indexing and broadcasting, on arrays of objects. An element becomes SymPy only when
it is needed: a sparse network masks out most of x(t - D), and SymPy is slow.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import sympy
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike
from torch import Tensor

from .elementwise import RULES, Rule, where

MAX_OPERATIONS = 300_000  # SymPy takes about a minute over so many
SPARSEST = 10  # an array may have this many times more elements, as a mask may yet drop them


class NotAnArray(TypeError):
    """One number was treated as an array."""


class Later:
    """An element that has yet to be built: a rule, and what to apply it to."""

    __slots__ = ("arguments", "rule", "value")

    def __init__(self, rule: Rule, *arguments: object) -> None:
        self.rule = rule
        self.arguments = arguments
        self.value: sympy.Basic | None = None

    def _sympy_(self) -> sympy.Basic:
        if self.value is None:
            self.value = self.rule(*map(_built, self.arguments))
            self.arguments = ()
        return self.value

    def __bool__(self) -> NoReturn:
        raise TypeError("cannot determine truth value of an element of an array")

    def __add__(self, other: object) -> "Later":
        """One long sum, since SymPy would sort the terms again for each that is added."""
        if _is_constant(other, 0):
            return self
        return Later(RULES["add"], *_terms(self), *_terms(other))

    def __mul__(self, other: object) -> "Later | int":
        if _is_constant(other, 0):
            return 0
        return self if _is_constant(other, 1) else Later(RULES["multiply"], self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: object) -> "Later":
        return Later(RULES["subtract"], self, other)

    def __rsub__(self, other: object) -> "Later":
        return Later(RULES["subtract"], other, self)

    def __truediv__(self, other: object) -> "Later":
        return Later(RULES["divide"], self, other)

    def __rtruediv__(self, other: object) -> "Later":
        return Later(RULES["divide"], other, self)

    def __pow__(self, other: object) -> "Later":
        return Later(RULES["power"], self, other)

    def __neg__(self) -> "Later":
        return Later(RULES["negative"], self)

    def __eq__(self, other: object) -> Any:
        return Later(RULES["equal"], self, other)

    def __lt__(self, other: object) -> "Later":
        return Later(RULES["less"], self, other)

    def __getattr__(self, name: str) -> Callable[..., "Later"]:
        """NumPy applies sqrt, say, to an array of objects by calling each one's method."""
        if name not in RULES:
            raise AttributeError(name)
        return functools.partial(Later, RULES[name], self)


def _is_constant(element: object, value: int) -> bool:
    return isinstance(element, int | float) and element == value


def _terms(element: object) -> tuple[object, ...]:
    if isinstance(element, Later) and element.rule is RULES["add"] and element.arguments:
        return element.arguments
    return (element,)


def _built(element: object) -> object:
    return element._sympy_() if isinstance(element, Later) else element


def _check_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise ValueError(
            f"The equation has over {MAX_OPERATIONS:,} operations on single numbers, which is the "
            "limit. Write it in PyTorch, as an nk.DDE."
        )


def build(elements: Iterable[object]) -> list[object]:
    """The elements as SymPy expressions or numbers, unless there is too much to build."""
    elements = list(elements)
    pending = elements.copy()
    counted: set[int] = set()
    while pending:
        element = pending.pop()
        if isinstance(element, Later) and element.arguments and id(element) not in counted:
            counted.add(id(element))
            pending += element.arguments
            _check_operations(len(counted))
    return [_built(element) for element in elements]


def _later(element: object) -> object:
    return Later(sympy.sympify, element) if isinstance(element, sympy.Basic) else element


def constant(tensor: Tensor) -> np.ndarray:
    """The numbers in a tensor that the body has captured."""
    if tensor.requires_grad:
        raise TypeError("it uses a tensor that requires a gradient, which would be lost")
    return tensor.numpy(force=True)


def elements_of(value: object) -> np.ndarray:
    """An expression, an array or nested lists, as an array of numbers and `Later` elements."""
    if isinstance(value, SymbolicArray):
        return value.elements
    if isinstance(value, Tensor):
        value = constant(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.astype(object)
    return np.asarray(np.frompyfunc(_later, 1, 1)(np.array(value, dtype=object)), dtype=object)


def wrapped(result: object) -> Any:
    """What NumPy made of some elements, as the user sees it. A single element is plain SymPy."""
    if isinstance(result, np.ndarray) and result.dtype == object:
        return SymbolicArray(result) if result.ndim else wrapped(result.item())
    if isinstance(result, list | tuple):
        return type(result)(map(wrapped, result))
    return build([result])[0]


def each(rule: Rule, *arguments: object) -> Any:
    """Apply a rule of SymPy to each element of the arguments, which broadcast."""
    arrays = [elements_of(argument) for argument in arguments]
    _check_operations(np.broadcast(*arrays).size // SPARSEST)
    return wrapped(_deferred(rule, len(arrays))(*arrays))


def _deferred(rule: Rule, count: int) -> np.ufunc:
    return np.frompyfunc(functools.partial(Later, rule), count, 1)


def apply_ufunc(_: object, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
    """NumPy's `__array_ufunc__`, for expressions and for arrays of them."""
    name = ufunc.__name__
    if name not in RULES and ufunc is not np.matmul:
        raise TypeError(f"an equation cannot hold the function {name}")
    arrays = [elements_of(value) for value in inputs]
    if any(array.ndim == 0 for array in arrays) and (method == "reduce" or ufunc is np.matmul):
        raise NotAnArray(f"{name} needs an array")
    if ufunc is np.matmul:
        for factor in inputs:
            if isinstance(factor, np.ndarray) and factor.dtype != object:
                _check_operations(int(np.count_nonzero(factor)))
    elif method == "__call__":
        _check_operations(np.broadcast(*arrays).size // SPARSEST)
    (target,) = options.pop("out", [None])
    if not (target is None or isinstance(target, SymbolicArray) or target.dtype == object):
        raise TypeError("an array of numbers cannot be changed in place into expressions")
    if ufunc not in (np.add, np.multiply, np.matmul):  # those three are left to `Later`
        ufunc = _deferred(RULES[name], ufunc.nin)
    if method == "at":
        arrays[1] = np.asarray(inputs[1])
        if not isinstance(inputs[0], SymbolicArray):
            raise TypeError("an array of numbers cannot be changed in place into expressions")
    result = wrapped(getattr(ufunc, method)(*arrays, **options))
    if target is None:
        return result
    target[...] = result
    return target


def _where(condition: object, a: object, b: object) -> Any:
    """A constant condition picks its side at once, so that the other is never built."""

    def pick(holds: object, yes: object, no: object) -> object:
        if isinstance(holds, Later):
            return Later(where, holds, yes, no)
        return yes if holds else no

    return wrapped(np.frompyfunc(pick, 3, 1)(*map(elements_of, (condition, a, b))))


def _select(condlist: Sequence[object], choicelist: Sequence[object], default: object = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        if bound is not None and not (isinstance(bound, float) and np.isinf(bound)):
            a = each(RULES[name], a, bound)
    return a


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(a: object, axis: int | None = None, keepdims: bool = False) -> Any:
        ufunc = np.frompyfunc(functools.partial(Later, RULES[name]), 2, 1, identity=None)
        return wrapped(ufunc.reduce(elements_of(a), axis, keepdims=keepdims))

    return reduce


def _interp(
    x: Any, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    """Straight lines through the points (xp, fp), as a sum of ramps."""
    knots = np.asarray(xp, dtype=float)
    heights = np.asarray(fp, dtype=object)
    if period is not None:
        order = np.argsort(knots % period)
        knots = (knots % period)[order]
        knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        return _interp(x % period, knots, heights[[order[-1], *order, order[0]]])
    if left is not None:
        return _where(x < knots[0], left, _interp(x, xp, fp, right=right))
    if right is not None:
        return _where(x > knots[-1], right, _interp(x, xp, fp))
    ramps = np.diff([0, *(np.diff(heights) / np.diff(knots)), 0])
    corners = zip(ramps, knots, strict=True)
    return heights[0] + sum(ramp * each(RULES["maximum"], x - knot, 0) for ramp, knot in corners)


def _norm(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    return each(RULES["sqrt"], np.sum(x**2, axis, keepdims=keepdims))


# The functions that NumPy cannot do on objects, mostly since it would have to compare them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "select": _select,
    "clip": _clip,
    "interp": _interp,
    "norm": _norm,
    "sinc": lambda x: each(lambda e: sympy.sinc(sympy.pi * e), x),
    **dict.fromkeys(["max", "amax"], _reduction("maximum")),
    **dict.fromkeys(["min", "amin"], _reduction("minimum")),
    "any": _reduction("logical_or"),
    "all": _reduction("logical_and"),
}
# Any other function of one expression is refused. The expression may stand for a batch, over which
# the user would expect np.mean or np.roll to act.
_OF_ONE_EXPRESSION = {
    "where",
    "clip",
    "interp",
    "sinc",
    "append",
    "zeros_like",
    "ones_like",
    "full_like",
}


# These act on each number alone, so they are refused whether or not they are given an array.
_NOT_SYMBOLIC = {"isclose", "allclose", "nan_to_num"}


def apply_function(
    _: object, function: Callable[..., Any], __: object, args: Sequence[Any], options: dict
) -> Any:
    """NumPy's `__array_function__`, for expressions and for arrays of them."""
    name = function.__name__
    if name in _NOT_SYMBOLIC:
        raise TypeError(f"an equation cannot hold the function np.{name}")
    if args and isinstance(args[0], sympy.Basic) and name not in _OF_ONE_EXPRESSION:
        raise NotAnArray(f"np.{name} was given the single number {args[0]}")
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*args, **options)

    def bare(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(bare, value))
        if isinstance(value, SymbolicArray):
            return value.elements
        return _later(value)

    try:
        return wrapped(function(*bare(args), **{k: bare(value) for k, value in options.items()}))
    except TypeError as error:
        raise TypeError(f"an equation cannot hold the function np.{name}") from error


def _constant_index(index: Any) -> Any:
    for part in index if isinstance(index, tuple) else [index]:
        if isinstance(part, SymbolicArray) or getattr(part, "free_symbols", None):
            raise TypeError("indices must be constant")
    return index


class SymbolicArray(NDArrayOperatorsMixin):
    """What an equation's body gets for an argument that is named in `shapes`."""

    __array_ufunc__ = apply_ufunc
    __array_function__ = apply_function

    def __init__(self, elements: np.ndarray) -> None:
        self.elements = elements

    def __len__(self) -> int:
        return len(self.elements)

    def __iter__(self) -> Iterator[Any]:
        return map(wrapped, self.elements)

    def __getitem__(self, index: Any) -> Any:
        return wrapped(self.elements[_constant_index(index)])

    def __setitem__(self, index: Any, value: object) -> None:
        self.elements[_constant_index(index)] = elements_of(value)[()]

    def __bool__(self) -> NoReturn:
        raise TypeError("cannot determine truth value of an array")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(build(self.elements.flat), dtype or object).reshape(self.elements.shape)

    def _sympy_(self) -> NoReturn:
        raise sympy.SympifyError("an array")

    def __repr__(self) -> str:
        return f"an array of the shape {self.elements.shape}"

    def diff(self, *variables: object) -> Any:
        """The derivative of each element, as by SymPy's `diff`."""
        return each(operator.methodcaller("diff", *variables), self)

    def astype(self, _: object) -> Any:
        """The same array, since a condition already counts as 1 or 0."""
        return self

    def __getattr__(self, name: str) -> Any:
        """An array's attributes and methods, such as `shape`, `T` and `sum`."""
        if name.startswith("_") or name == "flat":
            raise AttributeError(name)
        if name in _FUNCTIONS:
            return functools.partial(_FUNCTIONS[name], self)
        found = getattr(self.elements, name)
        if callable(found):
            return lambda *args, **options: apply_function(self, found, (), args, options)
        return wrapped(found)
