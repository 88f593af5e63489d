"""Rewriting an equation as the engine sees it: a smooth function of x and of lookups.

A switch such as Heaviside(g) becomes a lookup at the time g in a built-in unit step. The engine
then finds its crossings, keeps to one side within a step, and differentiates its jump, exactly as
it does for a delayed jump. Likewise floor(g) is a lookup at the time g in a built-in staircase.
A distributed delay is a lookup too, whose value is an integral; see `integrands`.
"""

import functools
from typing import NamedTuple

import sympy
from sympy.core.function import AppliedUndef

from nddekit.engine.primitives import TINY

from .distributed import Distributed, FiniteIntegral, GammaAverage
from .impulses import Event
from .integrands import Convolution, Integrand, convolved
from .neutral import Slope
from .notation import as_written
from .rewriting import CORNER, JUMP, Floor, Larger, Rewriter, Select, UnitStep
from .tracing import Traced, check_lookups, symbol, symbols_in

MAX_KERNELS = 200
STATE = "the state"
STAIRCASE = "a staircase"
EVENT = "an event"
INTEGRAL = "an integral"
BUILT_IN = (JUMP, CORNER, STAIRCASE, EVENT, INTEGRAL)  # the sources besides the state and inputs
EDGE = 1e-12  # of its terms: a sum that is smaller has cancelled
PARAMETER_ROW = -1
T = sympy.Symbol("t", real=True)


class Lookup(NamedTuple):
    """The source is read at `time`, which depends only on earlier lookups."""

    source: str
    time: sympy.Expr
    varying: bool
    origin: sympy.Basic  # the first of the user's terms that needs it
    blur: int = 0  # above 0 for a landmark of a distributed delay, whose value is not used

    @property
    def switch(self) -> bool:
        """Whether it reads a built-in source, for which no time is in the future."""
        return self.source in BUILT_IN

    @property
    def causal(self) -> bool:
        """Whether its time must not be later than t. A phase, as in u((t - lag) % 24), may be."""
        return self.source == STATE or not (self.switch or self.origin.has(sympy.Mod))

    @property
    def neutral(self) -> bool:
        """Whether it reads the slope of its source."""
        return isinstance(self.origin, Slope)

    @property
    def call(self) -> sympy.Basic:
        """For a lookup of a state or an input: the user's x(s), whose value or slope it reads."""
        return self.origin.args[0] if self.neutral else self.origin

    @property
    def text(self) -> str:
        """What a message calls it."""
        return as_written(self.origin)


class Lowered(Rewriter):
    """`rhs` and `lookups` in the symbols T, p0, p1, ... and z<row>_<column>.

    Row 0 of z is x(t), and row 1 + j is the value of lookup j. None of the user's names is left.
    """

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.lookups: list[Lookup] = []
        self.places: dict[sympy.Symbol, tuple[int, int]] = {}  # each symbol's row and column
        self._rows: dict[tuple[object, ...], int] = {}
        self._columns = {name: column for column, name in enumerate(traced.states)}
        variables = {traced.t: T}
        for column, name in enumerate(traced.parameters):
            variables[symbol(name)] = self._place(PARAMETER_ROW, column)
        super().__init__(traced.name, variables)
        self.integrands: dict[int, Integrand | Convolution] = {}  # by their rows
        self.forcings: list[sympy.Expr] = []  # their functions of time, at each landmark
        self.rhs = [self.rewrite(part) for part in traced.rhs]
        self._add_landmarks()
        self.inner = {
            row: _Inner(part.traced(traced))
            for row, part in self.integrands.items()
            if isinstance(part, Integrand)
        }
        self._linear: set[str] = set()
        self.require_linear(EVENT)
        read = {lookup.source for part in [self, *self.inner.values()] for lookup in part.lookups}
        self.sources = [*traced.inputs, *(source for source in BUILT_IN if source in read), STATE]

    @functools.cached_property
    def lags(self) -> dict[int, sympy.Expr]:
        """For each row that holds a delayed state, its delay in the user's symbols."""
        return {
            row: _expanded(self.traced.t - lookup.call.args[0])
            for row, lookup in enumerate(self.lookups, start=1)
            if lookup.source == STATE
        }

    @property
    def switching(self) -> bool:
        """Whether f jumps at times that only the solve can find."""
        return any(j.varying and j.source in (JUMP, STAIRCASE) for j in self.lookups)

    def is_lagged(self, lookup: Lookup) -> bool:
        """Whether it reads an input at t less some lag. Each of its doses is then given once."""
        if lookup.source not in self.traced.inputs:
            return False
        terms = sympy.Add.make_args(_expanded(lookup.time))
        return any(term.has(T) and self._fixed(term / T) for term in terms)

    def place_of(self, call: sympy.Expr) -> tuple[int, int]:
        """The row and column of z that hold an applied function, such as x(t - tau)."""
        return self.places[self._known[call]]

    def _place(self, row: int, column: int) -> sympy.Symbol:
        place = symbol(f"p{column}" if row == PARAMETER_ROW else f"z{row}_{column}")
        self.places[place] = row, column
        return place

    def _fixed(self, expression: sympy.Expr) -> bool:
        """Whether the expression depends on the parameters alone."""
        return all(s != T and self.places[s][0] == PARAMETER_ROW for s in expression.free_symbols)

    def _row(self, source: str, time: sympy.Expr, origin: sympy.Basic) -> int:
        """The row of z that holds the source at that time."""
        expanded = _expanded(time)
        terms = sympy.Add.make_args(expanded)
        constant_lag = T in terms and all(self._fixed(term) for term in terms if term != T)
        varying = source == STAIRCASE or not constant_lag
        key = source, time if varying else expanded, isinstance(origin, Slope)
        if key not in self._rows:
            self._rows[key] = self._append(Lookup(*key[:2], varying, origin))
        return self._rows[key]

    def _append(self, lookup: Lookup) -> int:
        self.lookups.append(lookup)
        check_lookups(len(self.lookups))
        return len(self.lookups)

    def _above(self, g: sympy.Expr, kind: str, origin: sympy.Basic) -> sympy.Expr:
        if self._fixed(g):
            return UnitStep(g)
        if self._fixed(g + T):  # g is c - t, and a constant lag is cheaper to follow
            return 1 - self._above(-g, kind, origin)
        return self._place(self._row(kind, g, origin), 0)

    def _floor(self, g: sympy.Expr, origin: sympy.Basic) -> sympy.Expr:
        if self._fixed(g):
            return Floor(g)
        return self._place(self._row(STAIRCASE, g, origin), 0)

    def _rewrite(self, e: sympy.Basic) -> sympy.Expr:
        if isinstance(e, AppliedUndef) and len(e.args) == 1:
            if e.name in self._columns:
                return self._state(e)
            if e.name in self.traced.inputs:
                return self._place(self._row(e.name, self.rewrite(e.args[0]), e), 0)
        if isinstance(e, Event):
            return self._place(self._row(EVENT, self.rewrite(e.args[0]), e), 0)
        if isinstance(e, Slope):
            return self._slope(e)
        if isinstance(e, GammaAverage) and (parts := convolved(e.body, e, self.traced)) is not None:
            return self._convolution(e) if parts == e else self.rewrite(parts)
        if isinstance(e, FiniteIntegral):
            length = self.rewrite(e.factor)
            return length * _zero_if_empty(self._integral(e), length)
        if isinstance(e, Distributed):
            return self.rewrite(e.factor) * self._integral(e)
        if forms := _over_common_denominator(e):
            denominator, cleared = map(self.rewrite, forms)
            return Select(UnitStep(1 - denominator**2), cleared, super()._rewrite(e))
        plain = super()._rewrite(e)
        return _without_edge(plain) if reaches_edge(plain) else plain

    def _slope(self, e: Slope) -> sympy.Symbol:
        (call,) = e.args
        source = STATE if call.name in self._columns else call.name
        row = self._row(source, self.rewrite(call.args[0]), e)
        return self._place(row, self._columns.get(call.name, 0))

    def _integral(self, term: Distributed) -> sympy.Symbol:
        """The term's integral. It may share a row that comes after all that it needs."""
        alone = Integrand(term)
        alone.add(term)
        needed = [self.places.get(s, (0,))[0] for s in symbols_in(self.arguments_of(alone))]
        for row, shared in self.integrands.items():
            if not isinstance(shared, Integrand):
                continue
            alike = shared.endless == alone.endless and shared.first.args[2:] == term.args[2:]
            if alike and row > max(needed, default=0) and len(shared.terms) < len(self._columns):
                shared.add(term)
                return self._place(row, len(shared.terms) - 1)
        return self._place(self._add_kernel(alone), 0)

    def _convolution(self, term: GammaAverage) -> sympy.Symbol:
        """The term's average. Those with one source, dead time and kernel share a row."""
        call = term.readings(sympy.S.Zero)[0]
        source = STATE if call.name in self._columns else call.name
        key = source, _expanded(call.args[0]), *term.args[2:]
        row = self._rows.get(key)
        if row is None or len(self.integrands[row].terms) == len(self._columns):
            alone = Convolution(term, source)
            self.arguments_of(alone)  # whose lookups must come first
            row = self._rows[key] = self._add_kernel(alone)
        self.integrands[row].terms.append(term)
        return self._place(row, len(self.integrands[row].terms) - 1)

    def _add_kernel(self, part: Integrand | Convolution) -> int:
        if len(self.integrands) == MAX_KERNELS:
            raise ValueError(
                f"{self.name} has over {MAX_KERNELS} different kernels, each compiled apart. "
                "Let several terms share one, or give those with a whole shape a chain of states."
            )
        row = self._append(Lookup(INTEGRAL, T, False, part.first))
        self.integrands[row] = part
        return row

    def arguments_of(self, integrand: Integrand | Convolution) -> sympy.Tuple:
        """The values of an integrand's parameters."""
        return sympy.Tuple(*map(self.rewrite, integrand.arguments))

    def _add_landmarks(self) -> None:
        """Look up the ends of each kernel, so that steps stop where a breakpoint passes one."""
        terms = [term for integrand in self.integrands.values() for term in integrand.terms]
        marks = [(blur, term, lag) for term in terms for lag, blur in term.landmarks]
        for blur, term, lag in sorted(marks, key=lambda mark: mark[0]):
            known = len(self.lookups)
            for reading in term.readings(lag):
                self.rewrite(reading)
            self.forcings += [self.rewrite(e) for e in term.forcings(lag) if e.has(self.traced.t)]
            self.lookups[known:] = [new._replace(blur=blur) for new in self.lookups[known:]]

    def require_linear(self, source: str) -> None:
        """Refuse an equation whose rates are not linear in the impulses of this source."""
        if source in self._linear:
            return
        for row, part in self.integrands.items():
            readers = [part] if isinstance(part, Convolution) else self.inner[row].lookups
            if any(reader.source == source for reader in readers):
                raise ValueError(
                    f"{part.first} averages the impulses of {source}. Let them "
                    "feed a state of their own, and average that state."
                )
        inside = [lookup.time for lookup in self.lookups]
        inside += map(self.arguments_of, self.integrands.values())
        for row, lookup in enumerate(self.lookups, start=1):
            if lookup.source == source:
                impulse = symbol(f"z{row}_0")
                in_times = any(part.has(impulse) for part in inside)
                bent = any(
                    rate.diff(impulse).has(impulse) for rate in self.rhs if rate.has(impulse)
                )
                if in_times or bent or lookup.neutral:
                    raise ValueError(
                        f"{as_written(lookup.call)} is an impulse, so {self.name} can only add it "
                        "to a rate, times a coefficient. To use it inside a function, let it feed "
                        "a state of its own, and use that state."
                    )
                if self.is_lagged(lookup):
                    self._require_steady_clock(lookup)
        self._linear.add(source)

    def _require_steady_clock(self, lookup: Lookup) -> None:
        """Refuse doses that repeat by a clock which a jump could set back to the day before."""

        def reads(one: Lookup) -> list[Lookup | None]:
            rows = {self.places[s][0] for s in symbols_in(one.time) - {T}} - {PARAMETER_ROW}
            return [self.lookups[row - 1] if row else None for row in rows]

        def follows_state(one: Lookup | None) -> bool:
            return (
                one is None
                or one.source in (STATE, INTEGRAL)
                or any(map(follows_state, reads(one)))
            )

        for clock in reads(lookup):
            if clock and clock.source == STAIRCASE and follows_state(clock):
                raise ValueError(
                    f"{lookup.text} repeats its doses by {clock.text}, which depends on the state, "
                    "so a dose could come round twice. List every dose, as in "
                    "nk.Impulses(np.arange(0, 240, 24)), and read them at t - lag."
                )

    def _state(self, call: AppliedUndef) -> sympy.Symbol:
        time = self.rewrite(call.args[0])
        row = 0 if time == T else self._row(STATE, time, call)
        return self._place(row, self._columns[call.name])


class _Inner(Lowered):
    """An integrand. Its time is not the solve's, so it has no present state and no constant lag."""

    def _fixed(self, expression: sympy.Expr) -> bool:
        return False

    def _row(self, source: str, time: sympy.Expr, origin: sympy.Basic) -> int:
        row = super()._row(source, time, origin)
        self.lookups[row - 1] = self.lookups[row - 1]._replace(varying=True)
        return row

    def _state(self, call: AppliedUndef) -> sympy.Symbol:
        row = self._row(STATE, self.rewrite(call.args[0]), call)
        return self._place(row, self._columns[call.name])


def _zero_if_empty(mean: sympy.Expr, length: sympy.Expr) -> sympy.Expr:
    """An integrand's mean, but 0 if the range has no length and lies on a pole, as in 1 / √s."""
    return Select(UnitStep(length**2), mean, Select(UnitStep(1 / TINY - mean**2), mean, 0))


def _expanded(e: sympy.Expr) -> sympy.Expr:
    """With its products multiplied out. Most times are as plain as t - 1, and SymPy is slow."""
    plain = all(term.is_Atom for term in sympy.Add.make_args(e))
    return e if plain else sympy.expand_mul(e)


def reaches_edge(e: sympy.Expr) -> bool:
    """Whether e is a root such as sqrt(Max(g, 0)) or sqrt(c - t), whose slope may be infinite."""
    return bool(e.is_Pow and 0 < e.exp < 1 and e.base.has(Larger, T))


def _without_edge(root: sympy.Expr) -> sympy.Expr:
    """The root, but 0 where its base is mere rounding, as it is at the end of a step on the edge.

    That instant adds nothing to the gradient's integral. A gauge makes the steps close in on it.
    """
    sides = root.base.args[1:] if isinstance(root.base, Larger) else [root.base]
    size = sum(term**2 for side in sides for term in sympy.Add.make_args(side))
    return Select(UnitStep(EDGE**2 * size + TINY - root.base**2), 0, root)


def _over_common_denominator(e: sympy.Basic) -> tuple[sympy.Expr, sympy.Expr] | None:
    """For 1 / (a + b / u), where u vanishes with a state: u, and the same as u / (a u + b).

    A Hill function is often typed as 1 / (1 + (K / x)**n), and starts from x = 0. Only the second
    form has derivatives there, and only the first is safe where u overflows.
    """
    if not (e.is_Pow and e.base.is_Add and e.exp.is_Integer and e.exp < 0):
        return None
    poles = [
        (term, factor, u)
        for term in e.base.args
        for factor in sympy.Mul.make_args(term)
        if (u := _vanishing_inverse(factor)) is not None
    ]
    if len(poles) != 1:
        return None
    ((term, factor, u),) = poles
    cleared = (e.base - term) * u + term / factor
    return u, (u / cleared) ** -e.exp


def _vanishing_inverse(factor: sympy.Expr) -> sympy.Expr | None:
    """1 / factor, if the factor is x**-n or (K / x)**n for a state or an input x."""
    if not (factor.is_Pow and factor.base.has(AppliedUndef)):
        return None
    if factor.exp.could_extract_minus_sign():
        return None if factor.base.is_Add else 1 / factor
    above, below = sympy.fraction(factor.base)
    return None if above.has(AppliedUndef) else (below / above) ** factor.exp
