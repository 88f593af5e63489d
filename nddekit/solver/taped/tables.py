"""History functions that read tables: SciPy's interpolants, and `np.interp`.

Sums and products of these are polynomials between the tables' knots. A tape shows whether a
function is one, of degree four at most. Five values then give each piece exactly.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nddekit.engine.mesh import LEVEL, TERMS, WIDTH
from nddekit.models.pieces import SPREAD, Past, quartics, tabulate

from ..sampling import SLIVER
from . import tape as op
from .tape import Recorder, Symbols, Untaped

Getter = Callable[[np.ndarray, list[Any]], Any]  # from a fingerprint's numbers, and what it holds

MOST_KNOTS = 500  # steps stop on each, so a denser table is better scanned as a smooth curve
ARITHMETIC = {
    op.ADD: operator.add,
    op.SUBTRACT: operator.sub,
    op.MULTIPLY: operator.mul,
    op.DIVIDE: operator.truediv,
}
# The lowest derivative that may jump at a knot, for each class that is built like a `PPoly`.
LEVELS = {"PPoly": 0, "BPoly": 0, "CubicSpline": 3}
LEVELS |= dict.fromkeys(["CubicHermiteSpline", "PchipInterpolator", "Akima1DInterpolator"], 2)


class Table(NamedTuple):
    """A piecewise polynomial. The axes of the times go in at `axis` among those of its `shape`."""

    function: Callable[[np.ndarray], np.ndarray]
    knots: np.ndarray
    level: int
    degree: int
    shape: tuple[int, ...] = ()
    axis: int = 0


def from_scipy(f: Any) -> Table | None:
    """One of `scipy.interpolate`'s objects, if it is of a kind whose knots are known."""
    name = type(f).__name__
    if getattr(f, "extrapolate", None) == "periodic":
        return None
    if name in LEVELS:
        terms, _, *shape = f.c.shape
        return Table(f, f.x, LEVELS[name], terms - 1, (*shape,), f.axis)
    if name == "BSpline":
        return Table(f, f.t[f.k : len(f.t) - f.k], f.k, f.k, f.c.shape[1:], f.axis)
    if name.endswith("UnivariateSpline"):
        degree = len(f.get_coeffs()) - len(f.get_knots()) + 1
        return Table(f, f.get_knots(), degree, degree)
    if name == "interp1d" and f._kind in ("previous", "next", "linear", "spline"):
        line = int(f._kind == "linear")
        pieces = from_scipy(f._spline) if f._kind == "spline" else Table(f, f.x, line, line)
        shape = f.y.shape[: f.axis] + f.y.shape[f.axis + 1 :]
        return pieces and pieces._replace(function=f, shape=shape, axis=f.axis)
    return None


class Held(NamedTuple):
    """In a fingerprint's structure, a table or a long array: its place, and what a tape assumes."""

    place: int
    form: tuple[Any, ...] = ()


class StandIn:
    """What a twin has in place of a `Held`. It serves for nothing but reading it as a table."""

    __bool__: Any = None
    __eq__: Any = None
    __ne__: Any = None

    def __init__(self, recorder: Recorder, held: Held) -> None:
        self._recorder = recorder
        self._form = held.form
        self.get: Getter = lambda _, all_held: all_held[held.place]

    def __call__(self, s: Symbols) -> Symbols:
        return _read(self._recorder, self.get, s, *self._form)


def interp(x: Symbols, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Symbols:
    """`np.interp`, on a tape."""
    recorder = x.recorder
    getters = [_getter(recorder, part) for part in (xp, fp, left, right)]

    def get(numbers: np.ndarray, held: list[Any]) -> Table:
        knots, *rest = (getter(numbers, held) for getter in getters)
        return Table(lambda s: np.interp(s, knots, *rest), knots, 1, 1)

    return _read(recorder, get, x, 1, (), 0)


def _getter(recorder: Recorder, given: Any) -> Getter:
    """How to get an argument of `np.interp` at a later solve."""
    if given is None or isinstance(given, StandIn):
        return given.get if given is not None else lambda *_: None
    at = recorder.symbols(given).at
    operations = np.array([*recorder.operations])[at]
    if (operations[..., 0] != op.NUMBER).any():
        raise Untaped
    places = operations[..., 1].copy()
    return lambda numbers, _: numbers[places]


def _read(
    recorder: Recorder, get: Getter, s: Symbols, degree: int, shape: tuple[int, ...], axis: int
) -> Symbols:
    """Note that a table is read at the times s."""
    at = np.empty((*s.shape, math.prod(shape)), int)
    for index in np.ndindex(s.shape):
        time = s.at[index].item()
        recorder.readings.append((get, time, degree))
        reading = len(recorder.readings) - 1
        at[index] = [recorder.note(op.TABLE, time, reading, i) for i in range(at.shape[-1])]
    times = np.arange(s.at.ndim)
    return Symbols(recorder, np.moveaxis(at.reshape(s.shape + shape), times, times + axis))


class Piecewise:
    """A tape that is a polynomial of the time and of tables, read at the time plus a number."""

    def __init__(self, recorder: Recorder, results: np.ndarray) -> None:
        self.results = results.tolist()
        self.readings = recorder.readings
        listed = [*recorder.operations]
        needed = {0, *self.results}
        for n, (operation, a, b, _) in reversed([*enumerate(listed)]):
            if n in needed and operation > op.NUMBER:
                needed |= {a} if operation == op.TABLE else {a, b}
        self.operations = [(n, *listed[n]) for n in sorted(needed)[1:]]

        degrees = {0: 1}
        shifted = {0}  # the results that are the time plus a constant
        for n, operation, a, b, _ in self.operations:
            if operation == op.NUMBER:
                degrees[n] = 0
            elif operation == op.TABLE and a in shifted:
                degrees[n] = max(self.readings[b][2], 1)  # even a staircase is no constant
            elif operation in (op.ADD, op.SUBTRACT):
                degrees[n] = max(degrees[a], degrees[b])
                if a in shifted and not degrees[b]:
                    shifted.add(n)
                if operation == op.ADD and b in shifted and not degrees[a]:
                    shifted.add(n)
            elif operation == op.MULTIPLY or (operation == op.DIVIDE and not degrees[b]):
                degrees[n] = degrees[a] + degrees[b]
            else:
                raise Untaped
        if max(degrees.values()) >= TERMS:
            raise Untaped
        self.timeless = [step for step in self.operations if not degrees[step[0]]]
        self.shifts = [step for step in self.operations if step[0] in shifted]
        self.read = {b for _, operation, _, b, _ in self.operations if operation == op.TABLE}

    @np.errstate(all="ignore")
    def past(self, numbers: np.ndarray, held: list[Any], first: float, last: float) -> Past | None:
        """The results on [first, last], or None if a table is dense, unsorted or undefined."""
        shifts = _run(self.timeless + self.shifts, numbers, {}, 0.0)
        tables = {}
        parts = []
        ends = []
        sliver = SLIVER * (last - first)
        for reading in self.read:
            get, time, _ = self.readings[reading]
            table = tables[reading] = get(numbers, held)
            knots = table.knots - shifts[time]
            if b"\0" in (knots[1:] > knots[:-1]).tobytes():
                return None
            low, high = knots.searchsorted((first + sliver, last - sliver)).tolist()
            parts.append(knots[low:high])
            ends += [knots[end] for end in (0, len(knots) - 1) if low <= end < high]
        inner = parts[0] if len(parts) == 1 else np.unique(np.concatenate([[], *parts]))
        if len(inner) > MOST_KNOTS:
            return None
        knots = np.concatenate([[first], inner, [last]])
        rows = tabulate(knots, 1.0, min((table.level for table in tables.values()), default=0))
        rows[:-1, WIDTH] = knots[1:] - knots[:-1]
        rows[-1, LEVEL] = 0
        if ends:  # beyond which a table may have any value
            rows[knots.searchsorted(ends), LEVEL] = 0

        times = rows[:, :2].dot(SPREAD)
        times[-1] = last
        try:
            found = _run(self.operations, numbers, tables, times.ravel())
        except (ValueError, TypeError):
            return None
        values = np.empty((*times.shape, len(self.results)))
        for column, n in enumerate(self.results):
            values.reshape(times.size, -1)[:, column] = found[n]
        if not math.isfinite(values.sum()):
            return None
        return Past(rows, quartics(values[:-1]), values[-1, 0])


def _run(
    operations: list[tuple[int, ...]], numbers: np.ndarray, tables: dict[int, Table], s: Any
) -> dict[int, Any]:
    """The results of these operations at the times s, by their positions."""
    found = {0: s}
    read = {}
    for n, operation, a, b, c in operations:
        if operation == op.NUMBER:
            found[n] = numbers[a]
        elif operation == op.TABLE:
            if b not in read:
                values = tables[b].function(found[a]).astype(float, casting="safe", copy=False)
                values = np.moveaxis(values, tables[b].axis, 0) if tables[b].axis else values
                read[b] = values.reshape(len(s), -1)
            found[n] = read[b][:, c]
        else:
            found[n] = ARITHMETIC[operation](found[a], found[b])
    return found
