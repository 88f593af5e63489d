"""Rewriting an equation as the engine sees it: a smooth function of x and of lookups.

A switch such as Heaviside(g) becomes a lookup at the time g in a built-in unit step. The engine
then finds its crossings, keeps to one side within a step, and differentiates its jump, exactly as
it does for a delayed jump.
"""

import functools
from typing import Any, NamedTuple

import sympy
from sympy.core.function import AppliedUndef
from sympy.logic.boolalg import ITE, BooleanAtom

from .tracing import Traced, symbol

MAX_LOOKUPS = 1000
FUNCTIONS = "exp log sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc"
JUMP, CORNER, STATE = "a jump", "a corner", "the state"  # the sources besides the inputs
T = sympy.Symbol("t", real=True)


class Step(sympy.Function):
    """1 where an expression in the parameters alone is positive, and else 0."""

    def _eval_derivative(self, _: sympy.Symbol) -> sympy.Expr:
        return sympy.S.Zero


class Select(sympy.Function):
    """Select(switch, a, b) is a where the switch is 1, and b where it is 0."""

    @classmethod
    def eval(cls, switch: sympy.Expr, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return a if a == b else None

    def _eval_derivative(self, s: sympy.Symbol) -> sympy.Expr:
        return Select(self.args[0], self.args[1].diff(s), self.args[2].diff(s))


class Larger(Select):
    """max(a, b), whose derivative follows the switch a > b."""


class SafeLog(sympy.Function):
    """log|x|, but finite at 0."""


class Power(sympy.Function):
    """x^n with derivatives that are finite at x = 0, where a Hill function often starts."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        x, n = self.args
        return n * Power(x, n - 1) if argindex == 1 else self * SafeLog(x)


class Lookup(NamedTuple):
    """The source is read at `time`, which depends only on earlier lookups."""

    source: str
    time: sympy.Expr
    varying: bool
    text: str

    @property
    def switch(self) -> bool:
        """Whether it reads the built-in unit step, for which no time is in the future."""
        return self.source in (JUMP, CORNER)


class Lowered:
    """`rhs` and `lookups` in the symbols T, p0, p1, ... and z<row>_<column>.

    Row 0 of z is x(t), and row 1 + j is the value of lookup j. None of the user's names is left.
    """

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.lookups: list[Lookup] = []
        self.places: dict[sympy.Symbol, tuple[int, int]] = {}  # (row, column); row -1 is p
        self.lags: dict[int, sympy.Expr] = {}  # by row: the delay, in the user's symbols
        self._rows: dict[tuple[str, sympy.Expr], int] = {}
        self._known: dict[sympy.Basic, sympy.Expr] = {traced.t: T}
        self._known |= {symbol(key): self._place(-1, i) for i, key in enumerate(traced.defaults)}
        self.rhs = [self._lower(part) for part in traced.rhs]
        # Whether t enters in a way that could make a brief pulse, unlike t², 1 / t or sin(t).
        self.pulsed = any(
            part.has(T)
            and not isinstance(part, (Select, sympy.sin, sympy.cos))
            and part.args[0] != T
            for part in sympy.Tuple(*self.rhs).atoms(sympy.Function, sympy.Pow)
        )
        switches = [kind for kind in (JUMP, CORNER) if any(j.source == kind for j in self.lookups)]
        self.sources = [*traced.inputs, *switches, STATE]

    def place_of(self, call: sympy.Expr) -> tuple[int, int]:
        """The row and column of z that hold an applied function, such as x(t - tau)."""
        return self.places[self._known[call]]

    def _place(self, row: int, column: int) -> sympy.Symbol:
        place = sympy.Symbol(f"p{column}" if row < 0 else f"z{row}_{column}", real=True)
        self.places[place] = row, column
        return place

    def _fixed(self, expression: sympy.Expr) -> bool:
        """Whether the expression depends on the parameters alone."""
        return all(s != T and self.places[s][0] < 0 for s in expression.free_symbols)

    def _row(self, source: str, time: sympy.Expr, origin: sympy.Basic) -> int:
        lag = T - sympy.expand_mul(time)
        varying = not self._fixed(lag)
        key = source, time if varying else T - lag
        if key not in self._rows:
            if len(self.lookups) == MAX_LOOKUPS:
                raise ValueError(f"An equation may have at most {MAX_LOOKUPS} delays and switches.")
            self.lookups.append(Lookup(*key, varying, str(origin)))
            self._rows[key] = len(self.lookups)
        return self._rows[key]

    def _above(self, g: sympy.Expr, source: str, origin: sympy.Basic) -> sympy.Expr:
        """1 where g > 0, and else 0."""
        if self._fixed(g):
            return Step(g)
        if self._fixed(g + T):
            return 1 - self._above(-g, source, origin)
        return self._place(self._row(source, g, origin), 0)

    def _lower(self, e: Any) -> sympy.Expr:
        if e not in self._known:
            self._known[e] = self._rewrite(e)
        return self._known[e]

    def _rewrite(self, e: Any) -> sympy.Expr:
        if isinstance(e, BooleanAtom):
            return sympy.Integer(bool(e))
        if isinstance(e, sympy.Expr) and e.is_number:
            if not (e.is_real and e.is_finite):
                raise ValueError(f"{self.traced.name} holds {e}, which is not a real number.")
            return e if e.is_Rational or e.is_Float else e.evalf(20)
        if isinstance(e, sympy.Piecewise):
            if e.args[-1].cond != sympy.true:
                raise ValueError(f"{e} needs a last case (value, True).")
            value = self._lower(e.args[-1].expr)
            for case in e.args[-2::-1]:
                value = Select(self._lower(case.cond), self._lower(case.expr), value)
            return value
        args = [self._lower(arg) for arg in e.args]
        kind = type(e).__name__
        if isinstance(e, AppliedUndef):
            if len(args) == 1 and kind in self.traced.inputs:
                return self._place(self._row(kind, args[0], e), 0)
            if len(args) == 1 and kind in self.traced.states:
                row = 0 if args[0] == T else self._row(STATE, args[0], e)
                if row:
                    self.lags.setdefault(row, sympy.expand_mul(self.traced.t - e.args[0]))
                return self._place(row, self.traced.states.index(kind))
        elif e.is_Pow and not args[1].is_number:
            return Power(*args)
        elif e.is_Add or e.is_Mul or e.is_Pow or kind in FUNCTIONS.split():
            return e.func(*args)
        elif (switch := self._switch(e, args)) is not None:
            return switch
        raise ValueError(
            f"{self.traced.name} uses {e}, which an equation cannot hold. It can hold its own "
            f"arguments, arithmetic, and SymPy's {FUNCTIONS.replace(' ', ', ')}, sqrt, Abs, Max, "
            "Min, sign, Heaviside and Piecewise. For anything else, write an nk.DDE."
        )

    def _switch(self, e: Any, args: list[sympy.Expr]) -> sympy.Expr | None:
        def above(g: sympy.Expr) -> sympy.Expr:
            return self._above(g, JUMP, e)

        def larger(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
            return Larger(self._above(a - b, CORNER, e), a, b)

        match e:
            case sympy.Max():
                return functools.reduce(larger, args)
            case sympy.Min():
                return -functools.reduce(larger, [-arg for arg in args])
            case sympy.Abs():
                return larger(args[0], -args[0])
            case sympy.sign():
                return above(args[0]) - above(-args[0])
            case sympy.Heaviside():
                return (1 - args[1]) * above(args[0]) + args[1] * (1 - above(-args[0]))
            case sympy.StrictGreaterThan() | sympy.StrictLessThan():
                return above(self._lower(e.gts) - self._lower(e.lts))
            case sympy.GreaterThan() | sympy.LessThan():
                return 1 - above(self._lower(e.lts) - self._lower(e.gts))
            case sympy.And():
                return sympy.Mul(*args)
            case sympy.Or():
                return 1 - sympy.Mul(*[1 - arg for arg in args])
            case sympy.Not():
                return 1 - args[0]
            case ITE():
                return Select(*args)
        return None
