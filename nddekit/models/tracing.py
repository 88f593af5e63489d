"""Reading a Python function as mathematics, by calling it on SymPy symbols."""

import copyreg
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import sympy
from sympy.core.function import UndefinedFunction
from sympy.logic.boolalg import Boolean

from nddekit.arrays import REAL_FORM

from .distributed import with_integrals
from .elementwise import as_number
from .guards import guarded
from .neutral import FIRST_ORDER, with_slopes
from .shapes import Shape, count, entries, names_in, read_shapes
from .symbolic import NotAnArray, SymbolicArray, build, each, elements_of

MAX_STATES = 1000
MAX_PARAMETERS = 50_000
MAX_LOOKUPS = 1000
Part = TypeVar("Part")

_BRANCH = (
    "A Python `if`, `and`, `or`, `in`, `min` or `max` cannot look at a state, an input, a "
    "parameter or t. Use sympy.Max, sympy.Min, np.where(condition, value, other) or "
    "sympy.Piecewise((value, condition), (other, True)), and join conditions with & and |. An "
    "array of expressions can be compared if np.stack made it, but not if np.array did."
)
_UNCALLED = "A state or input is a function of time: write x(t) or x(t - tau), and not x."
_WHOLE = "For int(u) use np.floor(u), for round(u) np.floor(u + 0.5), and to choose use np.where."
_SHAPES = (
    "Each argument is one number, and the members of a batch are solved apart. To couple several, "
    "make them an array, as in @nk.equation(shapes={'x': 4, 'drive': 4})."
)
_FUNCTION = (
    "Use NumPy's or SymPy's functions, such as np.exp or sympy.exp, and not those of math or "
    "torch. Collect expressions in a list or in np.zeros_like(x(t)), and not in an array of "
    "floats. To integrate over lags, use nk.average or sympy.Integral, and not SciPy."
)
# The advice for an error whose text holds these words. The first that fits is given.
_HINTS = {
    **dict.fromkeys(["truth value", "np.piecewise"], _BRANCH),
    **dict.fromkeys(["to int", "int()", "round", "indices"], _WHOLE),
    "cannot hold the function": "Write it with arithmetic and the functions that the manual lists.",
    "as an integer": "A count or an index must be a plain number, and not an argument.",
    "must hold real numbers": "A Series goes in as an input: @nk.equation(inputs=['u']).",
    "requires a gradient": "To learn a value, make it a parameter: an argument with a default.",
    "'an array'": "SymPy's functions take one number. On an array use NumPy's, such as np.exp.",
    "no supported conversion": "Make a sparse matrix dense with toarray(). Its zeros cost nothing.",
    "Signal": _UNCALLED,
    **{f"attribute '{name}'": REAL_FORM for name in ("real", "imag")},
    **dict.fromkeys(["NotAnArray", "subscriptable", "iterable", "len()", "for @"], _SHAPES),
    **{f"attribute '{name}'": _SHAPES for name in ("sum", "mean", "shape", "T", "dot", "max")},
    "": _FUNCTION,
}


class Traced(NamedTuple):
    """An equation as data. `rhs` holds applied functions, such as x(t - tau).

    `states`, `inputs` and `parameters` name single numbers, such as "W[0, 1]". `defaults` and
    `shapes` go by the function's arguments.
    """

    name: str
    t: sympy.Symbol
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    shapes: dict[str, Shape]
    rhs: tuple[sympy.Expr, ...]


@functools.lru_cache(maxsize=2 * MAX_PARAMETERS)  # SymPy itself remembers only a thousand
def symbol(name: str) -> sympy.Symbol:
    """The symbol of a parameter, or of time."""
    return sympy.Symbol(name, real=True)


@functools.cache
def function_of_time(name: str) -> UndefinedFunction:
    """The function of a state or an input."""
    return sympy.Function(name, real=True)


def parts_of(expressions: Iterable[sympy.Basic], kind: type[Part]) -> set[Part]:
    """As SymPy's `atoms`, which would go through a network's shared sums once for every node."""
    pending = list(expressions)
    found = set(pending)
    while pending:
        new = set(pending.pop().args) - found
        found |= new
        pending += new
    return {part for part in found if isinstance(part, kind)}


@functools.lru_cache(maxsize=4096)
def symbols_in(e: sympy.Basic) -> frozenset[sympy.Symbol]:
    """As SymPy's `free_symbols` for a lowered expression, but remembered for the shared sums."""
    return frozenset([e]) if e.is_Symbol else frozenset().union(*map(symbols_in, e.args))


def _reduce_function(function: UndefinedFunction) -> tuple[Callable[..., Any], tuple[str]]:
    return functools.partial(sympy.Function, **function._kwargs), (function.name,)


copyreg.dispatch_table.setdefault(UndefinedFunction, _reduce_function)  # SymPy 1.13.1 has none


class Signal:
    """What the body gets for a state or an input: it is called with a time, or an array of them."""

    def __init__(self, names: str | np.ndarray, times: set[sympy.Expr] | None = None) -> None:
        self.names = names
        self.times = set() if times is None else times  # at which it has been read

    def __call__(self, time: object) -> Any:
        return each(self._value_at, self.names, time)

    def _value_at(self, name: str, time: sympy.Expr) -> sympy.Expr:
        self.times.add(time)
        check_lookups(len(self.times) - 1)  # before the rest is built; the present needs none
        return function_of_time(name)(time, evaluate=False)

    def __getitem__(self, index: Any) -> "Signal":
        if isinstance(self.names, str):
            raise NotAnArray(f"{self.names} was indexed")
        return Signal(self.names[index], self.times)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a Signal has no value without a time")

    __bool__ = __eq__ = __ne__ = _sympy_ = __array__ = __iter__ = _refuse


def check_lookups(count: int) -> None:
    """Refuse an equation that reads at too many times."""
    if count > MAX_LOOKUPS:
        raise ValueError(
            f"An equation may have at most {MAX_LOOKUPS:,} delays, switches and events. Round the "
            "lags so that terms share them, or use nk.average for a delay that is spread out."
        )


def call_symbolically(name: str, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Call a user's function on symbols. What it does to them is right, or else is refused."""
    try:
        with guarded():
            return function(*args, **named)
    except (TypeError, AttributeError, ValueError) as error:
        text = f"{type(error).__name__} {error} {error.__cause__}"
        if type(error) is ValueError and "setting an array element" not in text:
            raise
        hint = next(hint for words, hint in _HINTS.items() if words in text)
        raise TypeError(f"{name} cannot be read as an equation ({error}). {hint}") from error


def trace(
    function: Callable[..., Any], inputs: Sequence[str], given_shapes: Mapping[str, int | Shape]
) -> Traced:
    """Sort the function's arguments into time, states, inputs and parameters, and call it."""
    name = getattr(function, "__name__", "equation")
    arguments = list(inspect.signature(function).parameters.values())
    rest = [a for a in arguments[1:] if a.name not in inputs]
    states = [a.name for a in rest if a.default is a.empty]
    defaults = {a.name: a.default for a in rest if a.default is not a.empty}
    if not states or any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments):
        raise TypeError(
            f"{name} must name t, then each state, then each parameter with a default value, "
            "as in `def logistic(t, x, r=1.0, tau=1.0)`."
        )
    shapes = read_shapes(given_shapes, [a.name for a in arguments[1:]])
    for missing in set(inputs) - set(shapes):
        raise ValueError(f"The input {missing!r} is not an argument of {name}.")
    _check_size(name, "states", count(states, shapes), MAX_STATES)
    _check_size(name, "inputs", count(inputs, shapes), MAX_STATES)
    _check_size(name, "parameters", count(defaults, shapes), MAX_PARAMETERS)

    t = symbol(arguments[0].name)
    given = {t.name: t}
    for key, shape in shapes.items():
        names = names_in(key, shape)
        given[key] = each(symbol, names) if key in defaults else Signal(names[()])
    result = call_symbolically(
        name,
        function,
        *(given[a.name] for a in arguments if a.kind != a.KEYWORD_ONLY),
        **{a.name: given[a.name] for a in arguments if a.kind == a.KEYWORD_ONLY},
    )
    rates = build(_one_for_each_state(name, result, {key: shapes[key] for key in states}))
    rhs = tuple(_checked_rate(name, rate) for rate in rates)
    if parts_of(rhs, sympy.Derivative):
        rhs = tuple(with_slopes(name, rate, t) for rate in rhs)
    if parts_of(rhs, sympy.Integral):
        rhs = tuple(map(with_integrals, rhs))
    return Traced(
        name,
        t,
        states=tuple(entries(states, shapes)),
        inputs=tuple(entries(inputs, shapes)),
        parameters=tuple(entries(defaults, shapes)),
        defaults=defaults,
        shapes=shapes,
        rhs=rhs,
    )


def _check_size(name: str, kind: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} has over {limit:,} {kind}: {size:,}. Write it as an nk.DDE.")


# What is not taken apart, although it can be iterated: it is one value, or it has no order.
_UNDIVIDED = (SymbolicArray, np.ndarray, Signal, str, set, dict)


def _one_for_each_state(name: str, result: object, states: Mapping[str, Shape]) -> list[object]:
    """The rates in the order of the flat states.

    The body may return a value for each of its state arguments, or else all of them in one vector.
    """
    parts = [result]
    if isinstance(result, Iterable | sympy.MatrixBase) and not isinstance(result, _UNDIVIDED):
        parts = list(result)
    if any(isinstance(part, Signal) for part in parts):
        raise TypeError(f"{name} must return expressions. {_UNCALLED}")
    arrays = [elements_of(part) for part in parts]
    if len(states) == 1 and len(arrays) > 1 and len({array.shape for array in arrays}) == 1:
        arrays = [np.stack(arrays)]  # the rows of one array
    if len(arrays) == len(states):
        try:
            pairs = zip(arrays, states.values(), strict=True)
            return [rate for array, shape in pairs for rate in np.broadcast_to(array, shape).flat]
        except ValueError:
            pass
    rates = [rate for array in arrays for rate in array.flat]
    if len(rates) == count(states, states) and (len(arrays) == 1 or len(arrays) != len(states)):
        vectors = all(array.ndim <= 1 for array in arrays)
        if vectors or max(arrays[0].shape) == len(rates):
            return rates
    listed = ", ".join(f"{key} {shape}" if shape else key for key, shape in states.items())
    raise ValueError(
        f"{name} has {len(states)} state(s), {listed}, but returns {len(rates)} expression(s), in "
        f"the shape(s) {', '.join(str(array.shape) for array in arrays)}. Return one for each "
        "state, give each parameter a default value, and name any array in shapes=."
    )


def _checked_rate(name: str, rate: object) -> sympy.Expr:
    if not isinstance(rate, int | float | complex | np.number | sympy.Expr | Boolean):
        raise TypeError(f"{name} must return expressions, not {rate!r:.60}.")
    if isinstance(rate, sympy.Eq) and rate.has(sympy.Derivative):
        raise TypeError(f"{name} must return the rate alone, and not {rate}. {FIRST_ORDER}")
    return as_number(rate)
