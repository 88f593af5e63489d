"""Rewriting SymPy's many functions in the few that the kit evaluates and differentiates.

Every corner and jump comes down to one question: is some expression g above zero? A derivative
follows the side that the answer picks, and never holds a Dirac delta.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import sympy
from sympy.codegen.cfunctions import expm1, log1p
from sympy.core.relational import Relational
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.logic.boolalg import ITE, BooleanAtom

from nddekit.arrays import REAL_FORM

from .cases import Cases

JUMP = "a jump"
CORNER = "a corner"
STEEP = 8  # a power of this or more can overflow in ordinary units
EXTREME = 1e30  # a coefficient beyond this has come out of such a power
SPLIT = 1e4  # and one beyond this may have come out of an exponential
ORDERINGS = sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge
SINC_REACH, SINC_TERMS = 0.25, 7  # of a series that is then exact to rounding

# The functions that are evaluated as they stand. SymPy supplies their derivatives.
SMOOTH: dict[str, type[sympy.Function]] = {
    function.__name__: function
    for function in (
        *(sympy.exp, sympy.log, expm1, log1p),
        *(sympy.sin, sympy.cos, sympy.tan, sympy.asin, sympy.acos, sympy.atan, sympy.atan2),
        *(sympy.sinh, sympy.cosh, sympy.tanh, sympy.asinh, sympy.acosh, sympy.atanh),
        *(sympy.erf, sympy.erfc, sympy.gamma, sympy.loggamma),
    )
}

# The functions that are written in terms of others.
DERIVED: dict[str, Callable[..., sympy.Expr]] = {
    "cot": lambda x: sympy.cos(x) / sympy.sin(x),
    "sec": lambda x: 1 / sympy.cos(x),
    "csc": lambda x: 1 / sympy.sin(x),
    "coth": lambda x: 1 / sympy.tanh(x),
    "sech": lambda x: 1 / sympy.cosh(x),
    "csch": lambda x: 1 / sympy.sinh(x),
    "acot": lambda x: sympy.atan(1 / x),
    "asec": lambda x: sympy.acos(1 / x),
    "acsc": lambda x: sympy.asin(1 / x),
    "acoth": lambda x: sympy.atanh(1 / x),
    "asech": lambda x: sympy.acosh(1 / x),
    "acsch": lambda x: sympy.asinh(1 / x),
    "factorial": lambda x: sympy.gamma(x + 1),
}


class UnitStep(sympy.Function):
    """1 where an expression is positive, and else 0."""

    def _eval_derivative(self, _: sympy.Symbol) -> sympy.Expr:
        return sympy.S.Zero


class Floor(sympy.Function):
    """The whole number at or below an expression."""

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


class exp(sympy.Function):
    """SymPy's function of this name, except that a number stays in its argument."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return self


OWN = UnitStep, Floor, Select, Power, exp


class Sinc(sympy.Function):
    """sin(x) / x, with derivatives that are accurate at and near x = 0."""

    @classmethod
    def eval(cls, x: sympy.Expr) -> sympy.Expr | None:
        return sympy.sinc(x) if x.is_number else None

    def formula(self) -> sympy.Expr:
        """Taylor's series near 0, and else the quotient."""
        (x,) = self.args
        near = UnitStep(SINC_REACH**2 - x**2)
        series = sum((-(x**2)) ** k / math.factorial(2 * k + 1) for k in range(SINC_TERMS))
        far = Select(near, 1, x)
        return Select(near, series, sympy.sin(far) / far)

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        x = sympy.Dummy(real=True)
        return Sinc(x).formula().diff(x).xreplace({x: self.args[0]})


def _gathered_power(e: sympy.Mul) -> sympy.Expr | None:
    """The product with its steep powers gathered again, if it has several.

    SymPy turns (x / K)**40 into x**40 / K**40, both of which may overflow.
    """
    powers = [f for f in e.args if f.is_Pow and f.exp.is_Number and abs(f.exp) >= STEEP]
    if not powers:
        return None
    n = max(abs(f.exp) for f in powers)
    steepest = [f for f in powers if abs(f.exp) == n]
    number, rest = sympy.Mul(*(f for f in e.args if f not in steepest)).as_coeff_Mul()
    base = sympy.Mul(*(f.base ** int(sympy.sign(f.exp)) for f in steepest))
    if not 1 / EXTREME < abs(number) < EXTREME:
        base *= abs(number).evalf(20) ** (sympy.S.One / n)
        number = sympy.sign(number)
    elif len(steepest) == 1:
        return None
    return number * rest * Power(base, n)


def _gathered_exponential(e: sympy.Mul) -> sympy.Expr | None:
    """The product with its coefficient inside its exponential again, if that is large or small.

    SymPy turns exp((100 - t) / 0.1) into 2e434 exp(-10 t), which overflows and hides its middle.
    """
    number, rest = e.as_coeff_Mul()
    if not number.is_Float or 1 / SPLIT < abs(number) < SPLIT:
        return None
    factors = list(sympy.Mul.make_args(rest))
    for k, factor in enumerate(factors):
        if isinstance(factor, sympy.exp) and not factor.exp.has(sympy.Pow):
            factors[k] = exp(factor.exp + sympy.log(abs(number)))
            return sympy.sign(number) * sympy.Mul(*factors)
    return None


def _on_bases(e: sympy.Basic) -> sympy.Basic:
    """A test of the sign of a product, with each power that keeps its base's sign made that base.

    A base crosses zero at a finite speed, from which the derivative of the crossing's time follows.
    """
    comparing = isinstance(e, Relational) and sympy.S.Zero in e.args
    if not (comparing or isinstance(e, sympy.sign | sympy.Heaviside)):
        return e

    def base(factor: sympy.Expr) -> sympy.Expr:
        rising = factor.is_Pow and factor.exp.is_Number and factor.exp > 0
        keeps_sign = rising and (factor.exp % 2 > 0 or factor.base.is_nonnegative)
        return factor.base if keeps_sign else factor

    products = [sympy.Mul(*map(base, sympy.Mul.make_args(side))) for side in e.args]
    return e if tuple(products) == e.args else e.func(*products)


@sympy.cacheit
def _split_growth(e: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """u and c such that e = c exp(u). In a sum, u is the largest exponent: c cannot overflow."""
    if isinstance(e, sympy.exp | exp):
        return e.args[0], sympy.S.One
    if isinstance(e, sympy.cosh | sympy.sinh):
        (u,) = e.args
        top = _largest([u, -u])
        rising, falling = (expm1(v - top, evaluate=False) for v in (u, -u))
        return top, (2 + rising + falling if isinstance(e, sympy.cosh) else rising - falling) / 2
    if e.is_Pow or isinstance(e, Power):
        u, c = _split_growth(e.args[0])
        return (u * e.args[1], e.func(c, e.args[1])) if u != 0 else (u, e)
    if not (e.is_Mul or e.is_Add):
        return sympy.S.Zero, e
    exponents, rests = zip(*map(_split_growth, e.args), strict=True)
    if all(u == 0 for u in exponents):
        return sympy.S.Zero, e
    if e.is_Mul:
        return sympy.Add(*exponents), sympy.Mul(*rests)
    top = _largest(list(dict.fromkeys(exponents)))
    return top, sympy.Add(*(_grown(u - top, c) for u, c in zip(exponents, rests, strict=True)))


def _largest(values: list[sympy.Expr]) -> sympy.Expr:
    """Their maximum, for a use in which it cancels, so that it makes no corner."""
    if len(values) == 1:
        return values[0]
    a, b = _largest(values[::2]), _largest(values[1::2])
    return Select(UnitStep(a - b), a, b)


def _grown(u: sympy.Expr, c: sympy.Expr) -> sympy.Expr:
    return c if u == 0 else c * exp(u)


def _without_overflow(e: sympy.Expr) -> sympy.Expr:
    """exp(u) / (1 + exp(u)), log(1 + exp(u)) and their kin, in forms that hold for any u."""
    if isinstance(e, log1p) and isinstance(e.args[0], sympy.exp | exp):
        (u,) = e.args[0].args
        top = _largest([u, sympy.S.Zero])
        return top + log1p(exp(u - 2 * top), evaluate=False)
    if isinstance(e, sympy.log):
        u, c = _split_growth(e.args[0])
        return e if u == 0 else u + sympy.log(c, evaluate=False)
    powers = [f.args for f in e.args if f.is_Pow or isinstance(f, Power)] if e.is_Mul else []
    divisors = [base for base, n in powers if n.could_extract_minus_sign()]
    if not any(_split_growth(base)[0] != 0 for base in divisors):
        return e
    growing = sum(_split_growth(factor)[0] != 0 for factor in e.args)
    return _grown(*_split_growth(e)) if growing > 1 else e


def _with_safe_roots(e: sympy.Piecewise) -> Iterator[ExprCondPair]:
    """The cases, with |g|^p for each g^p whose case makes sure that g is not negative.

    A step keeps to one case, and may overshoot its end. There the root must not be NaN.
    """
    ruled_out: list[sympy.Expr] = []
    for value, condition in e.args:
        ordered = isinstance(condition, ORDERINGS)
        holding = [condition.gts - condition.lts] if ordered else []
        roots = [power for power in value.atoms(sympy.Pow) if not power.exp.is_integer]
        safe = {
            root: sympy.Abs(root.base, evaluate=False) ** root.exp
            for root in roots
            if root.base in holding or -root.base in ruled_out
        }
        yield ExprCondPair(value.xreplace(safe), condition)
        ruled_out += holding


class Rewriter:
    """Rewrites expressions in arithmetic, the `SMOOTH` functions and the classes above.

    Parameters
    ----------
    name
        What an error calls the expressions.
    variables
        The symbol that stands for each variable in the result.
    """

    def __init__(self, name: str, variables: Mapping[sympy.Basic, sympy.Expr]) -> None:
        self.name = name
        self._known = dict(variables)

    def rewrite(self, e: sympy.Basic) -> sympy.Expr:
        """The expression rewritten. A condition becomes 1 where it holds, and else 0."""
        if e not in self._known:
            self._known[e] = self._rewrite(e)
        return self._known[e]

    def _above(self, g: sympy.Expr, kind: str, origin: sympy.Basic) -> sympy.Expr:
        """1 where g > 0, and else 0. It makes a jump or a corner in the user's term `origin`."""
        return UnitStep(g)

    def _floor(self, g: sympy.Expr, origin: sympy.Basic) -> sympy.Expr:
        """The whole number at or below g."""
        return Floor(g)

    def _rewrite(self, e: sympy.Basic) -> sympy.Expr:
        if isinstance(e, BooleanAtom):
            return sympy.Integer(bool(e))
        if isinstance(e, sympy.Expr) and e.is_number:
            return self._number(e)
        if isinstance(e, sympy.Piecewise | Cases):
            return self._cases(e)
        kind = type(e).__name__
        if kind in DERIVED:
            return self.rewrite(DERIVED[kind](*e.args))
        if e.is_Mul and (gathered := _gathered_power(e) or _gathered_exponential(e)):
            return self.rewrite(gathered)
        if (plain := _on_bases(e)) != e:
            return self.rewrite(plain)
        args = [self.rewrite(arg) for arg in e.args]
        if e.is_Pow and not args[1].is_number:
            return Power(*args)
        if e.is_Add or e.is_Mul or e.is_Pow or isinstance(e, OWN):
            return _without_overflow(e.func(*args))
        if isinstance(e, sympy.sinc | Sinc):
            return Sinc(*args)
        if type(e) is SMOOTH.get(kind):
            return _without_overflow(e.func(*args, evaluate=False))
        return self._switch(e, args)

    def _number(self, e: sympy.Expr) -> sympy.Expr:
        value = e if e.is_Rational or e.is_Float else e.evalf(20)
        if not (value.is_Rational or value.is_Float):
            fix = f" {REAL_FORM}" if value.has(sympy.I) else ""
            raise ValueError(f"{self.name} holds {e}, which is not a real number.{fix}")
        return value

    def _cases(self, e: sympy.Piecewise) -> sympy.Expr:
        *cases, last = _with_safe_roots(e)
        if last.cond != sympy.true:
            raise ValueError(f"{e} needs a last case (value, True).")
        value = self.rewrite(last.expr)
        for case in reversed(cases):
            value = Select(self.rewrite(case.cond), self.rewrite(case.expr), value)
        return value

    def _switch(self, e: sympy.Basic, args: list[sympy.Expr]) -> sympy.Expr:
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
                g, at_zero = args
                return (1 - at_zero) * above(g) + at_zero * (1 - above(-g))
            case sympy.floor():
                return self._floor(args[0], e)
            case sympy.ceiling():
                return -self._floor(-args[0], e)
            case sympy.frac():
                return args[0] - self._floor(args[0], e)
            case sympy.Mod():
                g, period = args
                return g - period * self._floor(g / period, e)
            case sympy.StrictGreaterThan() | sympy.StrictLessThan():
                return above(self.rewrite(e.gts) - self.rewrite(e.lts))
            case sympy.GreaterThan() | sympy.LessThan():
                return 1 - above(self.rewrite(e.lts) - self.rewrite(e.gts))
            case sympy.Ne():
                return above(args[0] - args[1]) + above(args[1] - args[0])
            case sympy.Eq():
                return 1 - above(args[0] - args[1]) - above(args[1] - args[0])
            case sympy.And():
                return sympy.Mul(*args)
            case sympy.Or():
                return 1 - sympy.Mul(*[1 - arg for arg in args])
            case sympy.Xor():
                return functools.reduce(lambda a, b: a + b - 2 * a * b, args)
            case sympy.Not():
                return 1 - args[0]
            case ITE():
                return Select(*args)
            case sympy.DiracDelta():
                raise ValueError(
                    f"{self.name} uses {e}. In a rate, write nk.crossing({e.args[0]}) for a unit "
                    "impulse whenever that rises through zero. For doses at given times, take an "
                    "input and give it nk.Impulses(times, amounts)."
                )
        raise ValueError(
            f"{self.name} uses {e}, which an equation cannot hold. It can hold its own arguments, "
            f"arithmetic, comparisons, and {', '.join(SMOOTH)}, sqrt, Abs, Max, Min, sign, "
            "Heaviside, Piecewise, floor, ceiling and Mod. For anything else, write an nk.DDE."
        )
