"""Distributed delays rewritten as sharp ones, each marked with the kernel that it stands for.

Near a constant solution, the average of h(x(t - s)) changes by h' times the average of the
disturbance. So one delayed state will do, if the kernel is remembered. Where a finite range has
weights of its own, the body is sampled at Gauss's points, and those give its Legendre series.
"""

import itertools
from typing import NamedTuple

import sympy
from sympy.core.function import AppliedUndef

from nddekit.models.cases import Cases
from nddekit.models.distributed import Distributed, GammaAverage
from nddekit.models.equation import Equation
from nddekit.models.lowering import Lowered
from nddekit.models.tracing import symbol

from .kernels import NODES, WEIGHTS


class Mark(NamedTuple):
    """A lag, with the formulas of its `Kernels`. A range's samples have the `order` 0, 1, ..."""

    lag: sympy.Expr
    width: sympy.Expr = sympy.S.Zero
    order: int = 0
    mean: sympy.Expr = sympy.S.Zero
    shape: sympy.Expr = sympy.S.One
    sampled: bool = False


class Sharpened:
    """An equation in which each x(t - s) of a distributed delay has a new parameter as its lag.

    Attributes
    ----------
    marks
        The parameter of each.
    origins
        For each mark, the user's term.
    obstacles
        Why there can be no characteristic equation. The long run can still be studied.
    """

    def __init__(self, equation: Equation) -> None:
        self.t = equation.t
        self.marks: dict[Mark, sympy.Symbol] = {}
        self.origins: dict[Mark, Distributed] = {}
        self.obstacles: list[str] = []
        self.lowered = equation.lowered
        if equation.distributed:
            rhs = sympy.Tuple(*equation.rhs)
            rhs = rhs.replace(lambda e: isinstance(e, Distributed), self._sharp)
            names = (*equation.parameters, *(lag.name for lag in self.marks.values()))
            self.lowered = Lowered(self.lowered.traced._replace(rhs=tuple(rhs), parameters=names))

    def _sharp(self, term: Distributed) -> sympy.Expr:
        s = term.lag
        calls = sorted((c for c in term.body.atoms(AppliedUndef) if c.has(s)), key=str)
        values = {call: sympy.Dummy(real=True) for call in calls}
        body = term.body.xreplace(values)
        # A constant solution is the same whenever it is read, also within a lag.
        frozen = {call: call.func(self.t) for call in calls}
        lags = {call: sympy.expand_mul(self.t - call.args[0].xreplace(frozen)) for call in calls}
        if any(lag.diff(s).has(s) for lag in lags.values()):
            self.obstacles.append(
                f"{term} reads the past at times that are not linear in {s}. Write it as a "
                "sympy.Integral over the lag itself."
            )

        def marked(part: sympy.Expr, start: sympy.Expr, mark: Mark) -> sympy.Expr:
            """The part, for a kernel of s that begins at `start` and is described by the mark."""
            readings = {}
            for call, lag in lags.items():
                speed = lag.diff(s).subs(s, start)
                own = mark._replace(
                    lag=lag.subs(s, start), width=speed * mark.width, mean=speed * mark.mean
                )
                self.origins.setdefault(own, term)
                parameter = self.marks.setdefault(own, symbol(f"(lag {len(self.marks)})"))
                readings[values[call]] = call.func(self.t - parameter)
            return part.xreplace(readings)

        zero = sympy.S.Zero
        if isinstance(term, GammaAverage):
            pieces = self._tilted(term, body, set(values.values()))
            return sympy.Add(*(marked(part, zero, mark) for part, mark in pieces))
        low, high = term.args[2:]
        window = Mark(zero, high - low)
        if not body.has(s):
            return term.factor * marked(body, low, window)
        samples = []
        for order, (node, weight) in enumerate(zip(NODES, WEIGHTS, strict=True)):
            sample = weight * body.xreplace({s: low + (high - low) * node})
            samples.append(marked(sample, low, window._replace(order=order, sampled=True)))
        return term.factor * sympy.Add(*samples)

    def _tilted(
        self, term: GammaAverage, body: sympy.Expr, values: set[sympy.Dummy]
    ) -> list[tuple[sympy.Expr, Mark]]:
        """Parts without s, each with its kernel: s^n exp(-μ s) times a gamma density is another."""
        s = term.lag
        own = Mark(sympy.S.Zero, mean=term.mean, shape=term.shape)
        pieces = []
        for rest, weight in _separated(body, s):
            line = sympy.expand(sympy.cancel(s * weight.diff(s) / weight))  # n - μ s
            n = line.subs(s, 0)
            mu = -line.diff(s)
            if mu.has(s) or weight.has(*values, Cases):
                self.obstacles.append(
                    f"{term} weights its lags by more than a power and an exponential of {s}. "
                    "Write it as a sympy.Integral over the lags that matter."
                )
                return [(body.xreplace({s: term.mean}), own)]
            if line == 0:
                pieces.append((rest * weight, own))
                continue
            scale = term.mean / term.shape
            shape = term.shape + n
            ratio = sympy.exp(sympy.loggamma(shape) - sympy.loggamma(term.shape))
            size = (weight * sympy.exp(mu * s)).subs(s, 1) * scale**n * ratio
            mark = own._replace(mean=shape * scale / (1 + mu * scale), shape=shape)
            pieces.append((rest * size * (1 + mu * scale) ** -shape, mark))
        return pieces


def _separated(e: sympy.Expr, s: sympy.Symbol) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """e as a sum of products, each of a factor without s and a weight.

    SymPy's `expand` would not do, since it multiplies exp(-μ s) into a denominator.
    """
    if not e.has(s):
        return [(e, sympy.S.One)]
    if e.is_Add:
        return [pair for part in e.args for pair in _separated(part, s)]
    base, n = e.as_base_exp()
    if e.is_Mul or (n.is_Integer and n > 1):
        factors = e.args if e.is_Mul else [base] * n
        products = itertools.product(*(_separated(factor, s) for factor in factors))
        columns = (zip(*pairs, strict=True) for pairs in products)
        return [(sympy.Mul(*rests), sympy.Mul(*weights)) for rests, weights in columns]
    if not base.has(s):
        constant, varying = sympy.expand_mul(n).as_independent(s, as_Add=True)
        return [(base**constant, base**varying)]
    rest, weight = base.as_independent(s, as_Add=False)
    return [(rest**n, weight**n)]
