"""A function of time as a list of operations, and the symbols that write one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nddekit.arrays import as_array

# The operations. The first two have no operands, and a NUMBER names its place among the numbers.
TIME, NUMBER, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, CHOOSE = range(8)
SIN, COS, EXP, LOG, TANH, FALL = range(8, 14)  # the last is 1 / (1 + exp(a))
# These two are the switches: a > b, and a // b, whose third operand is a / b.
ABOVE, QUOTIENT = range(14, 16)
TABLE = 16  # at the time a, the column c of the reading b; see `tables`

MOST_OPERATIONS = 4000
MOST_PATHS = 32  # through Python's `if`


class Untaped(Exception):
    """The function does something that no tape can stand for."""


class Recorder:
    """The operations so far. Each is (operation, a, b, c), and its operands are earlier ones."""

    def __init__(self, given: int) -> None:
        self.given = given  # numbers, which the constants follow
        self.constants: dict[str, int] = {}
        self.operations: dict[tuple[int, ...], int] = {}
        self.path: dict[int, bool] = {}  # how each condition is answered in the present call
        self.paths = 0
        self.readings: list[tuple[Any, int, int]] = []  # a table's getter, the time, its degree
        self.detached: set[int] = set()  # the results that were used as plain numbers

    def note(self, operation: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        """The position of an operation, which is added if it is new."""
        if len(self.operations) > MOST_OPERATIONS:
            raise Untaped
        if operation == DIVIDE and (exponent := self._exponent_in(b)) is not None:
            return self.note(MULTIPLY, a, self.note(FALL, exponent, exponent, exponent), a)
        return self.operations.setdefault((operation, a, b, c), len(self.operations))

    def _exponent_in(self, divisor: int) -> int | None:
        """The g of a divisor 1 + exp(g). A steep sigmoid can be bounded only as a whole."""
        one = self._constant(1)
        listed = [*self.operations]
        operation, a, b, _ = listed[divisor]
        if operation != ADD or one not in (a, b):
            return None
        inner, exponent, *_ = listed[b if a == one else a]
        return exponent if inner == EXP else None

    def symbols(self, value: Any) -> "Symbols":
        """Numbers, arrays, tensors and lists of them, as symbols."""
        if isinstance(value, Symbols):
            return value
        if isinstance(value, list | tuple):
            parts = [self.symbols(part) for part in value]
            return Symbols(self, np.stack([part.at for part in parts]), all(p.truth for p in parts))
        truth = np.asarray(value).dtype == bool
        return Symbols(self, _each(self._constant, as_array(value)), truth)

    def _constant(self, number: float) -> int:
        place = self.constants.setdefault(float(number).hex(), len(self.constants))
        return self.note(NUMBER, self.given + place)

    def detach(self, value: Any) -> "Symbols":
        """The same, for a use that autograd would not follow."""
        symbols = self.symbols(value)
        self.detached.update(symbols.at.flat)
        return symbols

    def apply(self, operation: int, *operands: Any) -> "Symbols":
        """An operation on each entry, with NumPy's broadcasting."""
        positions = [self.symbols(operand).at for operand in operands]
        positions += positions[:1] * (3 - len(positions))  # so that none is the time by default
        return Symbols(self, _each(functools.partial(self.note, operation), *positions))

    def every_path(self, call: Callable[[], Any], path: dict[int, bool]) -> "Symbols":
        """The call's result on all paths that begin in this way, as choices between them."""
        self.paths += 1
        if self.paths > MOST_PATHS:
            raise Untaped
        self.path = dict(path)
        result = self.symbols(call())
        answers = [*self.path.items()]
        for fork in reversed(range(len(path), len(answers))):
            condition = answers[fork][0]
            other = self.every_path(call, dict(answers[:fork]) | {condition: False})
            if other.shape != result.shape:
                raise Untaped
            result = self.apply(CHOOSE, Symbols(self, condition), result, other)
        return result


def _each(function: Callable[..., int], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), int)


def _operator(function: Callable[..., "Symbols"]) -> tuple[Any, Any]:
    """An operator and its reflection. A list times a number is no arithmetic."""

    def forward(self: "Symbols", other: Any) -> "Symbols":
        if isinstance(other, list | tuple):
            raise Untaped
        return function(self, self.recorder.symbols(other))

    def reflected(self: "Symbols", other: Any) -> "Symbols":
        return _operator(lambda a, b: function(b, a))[0](self, other)

    return forward, reflected


def _noting(operation: int, *, on_truths: bool = False) -> Callable[..., "Symbols"]:
    """Python and NumPy disagree on the sum of two truths, and NumPy's sine of one is coarse."""

    def function(*operands: "Symbols") -> "Symbols":
        truth = all(operand.truth for operand in operands)
        if truth and not on_truths:
            raise Untaped
        result = operands[0].recorder.apply(operation, *operands)
        result.truth = truth or operation == ABOVE
        return result

    return function


def _quotient(a: "Symbols", b: "Symbols") -> "Symbols":
    return a.recorder.apply(QUOTIENT, a, b, a / b)


def _truth(x: "Symbols") -> "Symbols":
    return x if x.truth else x != 0


def _both(a: "Symbols", b: "Symbols") -> "Symbols":
    if not (a.truth and b.truth):
        raise Untaped
    return a * b


class Symbols:
    """An array of results on a tape, which stands in for a number, an array or a tensor."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    def __init__(self, recorder: Recorder, at: Any, truth: bool = False) -> None:
        self.recorder = recorder
        self.at = np.asarray(at)  # each entry's position on the tape
        self.truth = truth  # whether they are the results of comparisons
        self.shape = self.at.shape

    __add__, __radd__ = _operator(_noting(ADD))
    __sub__, __rsub__ = _operator(_noting(SUBTRACT))
    __mul__, __rmul__ = _operator(_noting(MULTIPLY, on_truths=True))
    __truediv__, __rtruediv__ = _operator(_noting(DIVIDE))
    __floordiv__, __rfloordiv__ = _operator(_quotient)
    __mod__, __rmod__ = _operator(lambda a, b: a - a // b * b)
    _power, __rpow__ = _operator(_noting(POWER))
    __gt__, __lt__ = _operator(_noting(ABOVE))
    __ge__, __le__ = _operator(lambda a, b: ~(a < b))
    __eq__ = _operator(lambda a, b: (a >= b) & (a <= b))[0]
    __ne__ = _operator(lambda a, b: (a > b) | (a < b))[0]
    __and__, __rand__ = _operator(_both)
    __or__, __ror__ = _operator(lambda a, b: ~(~a & ~b))

    def __pow__(self, other: Any) -> "Symbols":
        return self * self if type(other) is int and other == 2 else self._power(other)

    def __neg__(self) -> "Symbols":
        return -1 * self

    def __abs__(self) -> "Symbols":
        return _where(self < 0, -self, self)

    def __invert__(self) -> "Symbols":
        if not self.truth:
            raise Untaped
        return Symbols(self.recorder, (1 - self).at, truth=True)

    def __bool__(self) -> bool:
        if len(self.recorder.path) > MOST_PATHS:
            raise Untaped
        return self.recorder.path.setdefault(_truth(self).at.item(), True)

    def __len__(self) -> int:
        return len(self.at)

    def __getitem__(self, index: Any) -> "Symbols":
        return self.moved(self.at[index])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise Untaped

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(name)
        return functools.partial(METHODS[name], self)

    @property
    def T(self) -> "Symbols":
        """The transpose."""
        return self.moved(self.at.T)

    def moved(self, at: np.ndarray) -> "Symbols":
        """The same results in another arrangement."""
        return Symbols(self.recorder, at, self.truth)


def _where(condition: Symbols, yes: Any, no: Any) -> Symbols:
    yes, no = map(condition.recorder.symbols, (yes, no))
    chosen = condition.recorder.apply(CHOOSE, _truth(condition), yes, no)
    chosen.truth = yes.truth and no.truth
    return chosen


def _clip(x: Symbols, min: Any = None, max: Any = None) -> Symbols:
    x = x if min is None else _where(x < min, min, x)
    return x if max is None else _where(x > max, max, x)


def _as_floats(x: Symbols, dtype: Any = None) -> Symbols:
    if dtype not in (None, torch.float64) and np.dtype(dtype) != np.float64:
        raise Untaped
    return x if dtype is None else Symbols(x.recorder, x.at)


def _filled(x: Symbols, value: Any) -> Symbols:
    if x.truth:
        raise Untaped
    return x.moved(np.broadcast_to(x.recorder.symbols(value).at, x.shape))


def _stack(parts: Symbols, axis: int = 0, *, dim: int | None = None) -> Symbols:
    return parts.moved(np.moveaxis(parts.at, 0, axis if dim is None else dim))


def _concatenate(parts: Symbols, axis: int = 0, *, dim: int | None = None) -> Symbols:
    return parts.moved(np.concatenate(parts.at, axis if dim is None else dim))


def _sum(x: Symbols, axis: int = 0, *, dim: int | None = None) -> Symbols:
    if len(x.shape) > 1 and axis == 0 and dim is None:  # which may mean every axis
        raise Untaped
    terms = np.moveaxis(x.at, axis if dim is None else dim, 0)
    return sum((Symbols(x.recorder, term) for term in terms), x.recorder.symbols(0))


def _unary(operation: int) -> Callable[[Symbols], Symbols]:
    """It takes no second argument, which would be a logarithm's base or NumPy's `out`."""
    return lambda x: _noting(operation)(x)


_sin, _cos, _exp, _log, _tanh = map(_unary, (SIN, COS, EXP, LOG, TANH))

# What these names mean in whichever of math, NumPy and PyTorch has them.
FUNCTIONS: dict[str, Callable[..., Symbols]] = {
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "cosh": lambda x: (_exp(x) + _exp(-x)) / 2,
    "sinh": lambda x: _tanh(x) * (_exp(x) + _exp(-x)) / 2,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "sqrt": lambda x: x**0.5,
    "square": lambda x: x * x,
    "pow": lambda x, y: x**y,
    "power": lambda x, y: x**y,
    "abs": abs,
    "fabs": abs,
    "sign": lambda x: 1.0 * (x > 0) - (x < 0),
    "heaviside": lambda x, middle: _where(x == 0, middle, 1.0 * (x > 0)),
    "floor": lambda x: x // 1,
    "ceil": lambda x: -(-x // 1),
    "mod": lambda x, y: x % y,
    "where": _where,
    "relu": lambda x: _clip(x, 0),
    "maximum": lambda x, y: _clip(x, min=y),
    "minimum": lambda x, y: _clip(x, max=y),
    "clip": _clip,
    "clamp": _clip,
    "array": _as_floats,
    "asarray": _as_floats,
    "tensor": _as_floats,
    "as_tensor": _as_floats,
    "zeros_like": lambda x: _filled(x, 0),
    "ones_like": lambda x: _filled(x, 1),
    "full_like": _filled,
    "sum": _sum,
    "stack": _stack,
    "cat": _concatenate,
    "concatenate": _concatenate,
    "column_stack": lambda parts: parts.moved(np.column_stack([*parts.at])),
    "unsqueeze": lambda x, dim: x.moved(np.expand_dims(x.at, dim)),
    "reshape": lambda x, *shape: x.moved(x.at.reshape(*shape)),
}
METHODS = FUNCTIONS | {
    "double": lambda x: _as_floats(x, float),
    "astype": _as_floats,
    "item": lambda x: x.recorder.detach(x).reshape(()),
    "view": FUNCTIONS["reshape"],
}
MEANINGS = {
    getattr(library, name): meaning
    for name, meaning in FUNCTIONS.items()
    for library in (math, np, torch)
    if hasattr(library, name)
}
MEANINGS[float] = lambda x: _as_floats(x, float).reshape(())
# NumPy's reshape makes a twin's arrays, and calls a tensor's own method.
DIFFERENTIABLE = {np.reshape, *(getattr(torch, name, None) for name in FUNCTIONS)}
DIFFERENTIABLE -= {torch.tensor, torch.as_tensor}
