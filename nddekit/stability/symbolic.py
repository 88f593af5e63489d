"""The formulas that stability needs, derived once for each equation."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import sympy
from sympy.simplify.cse_main import tree_cse

from nddekit.models.equation import Equation
from nddekit.models.lowering import STATE, Larger, Select, T

# A function of the states (B, K, d), the switches (B, S) and the parameters (B, P).
Formula = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Formulas:
    """An equation as NumPy functions of B points at once.

    A point holds the present state and the state at each lag, which makes K rows of d numbers.
    Each switch, such as a `Heaviside`, is given too, so that both its sides can be examined.

    Attributes
    ----------
    f, magnitude : (B, d)
        The right-hand side, and the size of its terms, which sets its rounding error.
    A : (B, K, d, d)
        The derivative of f with respect to each row.
    lags : (B, K)
        The first is 0.
    arguments : (B, S)
        A switch is 1 where its argument is positive, and else 0.
    """

    def __init__(self, equation: Equation) -> None:
        lowered = equation.lowered
        lookups = dict(enumerate(lowered.lookups, start=1))
        delayed = {row: lookup for row, lookup in lookups.items() if lookup.source == STATE}
        switches = {row: lookup for row, lookup in lookups.items() if lookup.switch}
        self._places = lowered.places
        self._state_rows = [0, *delayed]
        self._switch_rows = list(switches)
        self.rows = len(self._state_rows)
        self.switch_names = [lookup.text for lookup in switches.values()]

        lags = [sympy.expand_mul(T - lookup.time) for lookup in delayed.values()]
        arguments = [lookup.time for lookup in switches.values()]
        symbols = sympy.Tuple(*lowered.rhs, *arguments).free_symbols
        self.autonomous = T not in symbols and not any(lag.has(T) for lag in lags)
        self.varying = [lookup.text for lookup in delayed.values() if lookup.varying]
        # These parameters move the equilibria and their Jacobians, which a mere delay does not.
        places = {self._places[symbol] for symbol in symbols - {T}}
        self.coefficients = np.array(
            [(-1, i) in places for i in range(len(equation.parameters))], dtype=bool
        )

        self.f = self._formula(lowered.rhs)
        self.magnitude = self._formula([_magnitude(part) for part in lowered.rhs])
        self.A = self._formula(self._jacobians(lowered.rhs))
        self.lags = self._formula([0, *lags])
        self.arguments = self._formula(arguments)

    def _jacobians(self, rhs: Sequence[sympy.Expr]) -> np.ndarray:
        A = np.zeros((self.rows, len(rhs), len(rhs)), dtype=object)
        for i, part in enumerate(rhs):
            for symbol, slope in _gradient(part).items():
                row, column = self._places.get(symbol, (-1, 0))
                if row in self._state_rows:
                    A[self._state_rows.index(row), i, column] = slope
        return A

    def _formula(self, expressions: Sequence[sympy.Expr] | np.ndarray) -> Formula:
        entries = np.array(expressions, dtype=object)
        nonzero = np.flatnonzero(entries != 0)
        outputs = [sympy.sympify(entry) for entry in entries.flat[nonzero]]
        symbols = sorted(sympy.Tuple(*outputs).free_symbols - {T}, key=str)
        function = _numpy_function([T, *symbols], outputs)
        sources = [self._source(symbol) for symbol in symbols]

        @np.errstate(all="ignore")
        def evaluate(*point: np.ndarray) -> np.ndarray:
            count = len(point[0])
            columns = [point[argument][index] for argument, index in sources]
            values = np.zeros((count, entries.size))
            for i, value in zip(nonzero, function(np.float64(0), *columns), strict=True):
                values[:, i] = value
            return values.reshape(count, *entries.shape)

        return evaluate

    def _source(self, symbol: sympy.Symbol) -> tuple[int, tuple]:
        """Which argument of a `Formula` holds the symbol's values, and at which index."""
        row, column = self._places[symbol]
        if row in self._state_rows:
            return 0, np.s_[:, self._state_rows.index(row), column]
        if row in self._switch_rows:
            return 1, np.s_[:, self._switch_rows.index(row)]
        return 2, np.s_[:, column]


formulas_of = functools.lru_cache(maxsize=64)(Formulas)


def _numpy_function(symbols: list, outputs: list) -> Callable:
    names = {
        "Step": lambda g: (g > 0) * 1.0,
        "Select": lambda s, a, b: np.where(s > 0.5, a, b),
        "Larger": lambda s, a, b: np.maximum(a, b),
        "SafeLog": lambda x: np.log(np.maximum(abs(x), 1e-300)),
        "Power": np.power,
    }
    shared = functools.partial(tree_cse, symbols=sympy.numbered_symbols("c"), order="none")
    return sympy.lambdify(symbols, outputs, [names, "scipy", "numpy"], cse=shared)


def _partials(e: sympy.Expr) -> list[sympy.Expr]:
    """The derivative of a function or a power with respect to each of its arguments."""
    dummies = [arg if arg.is_number else sympy.Dummy(real=True) for arg in e.args]
    general = e.func(*dummies)
    back = dict(zip(dummies, e.args, strict=True))
    return [sympy.S.Zero if u.is_number else general.diff(u).xreplace(back) for u in dummies]


@sympy.cacheit
def _gradient(e: sympy.Expr) -> dict[sympy.Symbol, sympy.Expr]:
    """By the chain rule, since `diff` would go through a long sum once for each symbol."""
    if e.is_Add:
        partials = [sympy.S.One] * len(e.args)
    elif e.is_Mul:
        partials = [sympy.Mul(*e.args[:i], *e.args[i + 1 :]) for i in range(len(e.args))]
    elif not e.args or isinstance(e, Select):
        return {symbol: e.diff(symbol) for symbol in e.free_symbols}
    else:
        partials = _partials(e)
    total: dict[sympy.Symbol, sympy.Expr] = {}
    for partial, arg in zip(partials, e.args, strict=True):
        for symbol, slope in _gradient(arg).items():
            total[symbol] = total.get(symbol, 0) + partial * slope
    return total


@sympy.cacheit
def _magnitude(e: sympy.Expr) -> sympy.Expr:
    """What e would come to if none of its terms cancelled. Its rounding error is ε times this."""
    if e.is_Add or e.is_Mul:
        return e.func(*map(_magnitude, e.args))
    if isinstance(e, Select):
        switch, a, b = e.args
        return Select(switch, _magnitude(a), _magnitude(b))
    if not e.args:
        return _absolute(e)
    # A function passes on the error of its first argument, times its slope.
    return _absolute(e) + _absolute(_partials(e)[0]) * _magnitude(e.args[0])


def _absolute(e: sympy.Expr) -> sympy.Expr:
    return abs(e) if e.is_number else Larger(0, e, -e)
