"""Following a tape with quartics, in compiled code, with a bound on what lies between the samples.

Each result on the tape has a value at the middle of a piece, and a *radius*: how far it can be from
that value while the time stays in a disc of the complex plane. There are two discs.

- The OWN disc just holds the piece. A switch whose argument cannot reach its threshold there is not
  thrown in the piece, so halving finds every jump and corner.
- The WIDE disc is several times larger. By Cauchy's estimate, a function that stays small on it is
  close to the polynomial through nine points of the piece. So no bump hides between those points.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from nddekit.backends.compiled.jit import cached, shared
from nddekit.backends.compiled.linking import as_one_unit
from nddekit.engine.mesh import (
    COLUMNS,
    DETAIL,
    EARLIEST,
    LATEST,
    LEFT,
    LEVEL,
    OPENING,
    SMOOTH,
    TERMS,
    WIDTH,
)
from nddekit.models.pieces import POINTS, QUARTIC

from ..sampling import FIRST_PIECES, MAX_PIECES, MISFIT, ROUNDING_UNITS, SLIVER, TIME_ROUNDING
from . import tape as op

EPS = 2.0**-52
OWN, WIDE = range(2)
MIDDLE = len(POINTS) // 2
END = len(POINTS) - 1
CELLS_IN_SLIVER = 16  # a switch is located to a run of no more cells than this
TRIES_FOR_CUT = 400  # evaluations; more mean that the radii are too coarse to locate it
HIDDEN = 10  # between its test points a quartic may be this much worse than the tolerance
MOST_NUMBERS = 1_000_000  # in the coefficients
# While pieces are being halved, each row of their table links to the next in time.
NEXT, HALVED = EARLIEST, LATEST


@shared
def value_of(operation: int, a: float, b: float, c: float) -> float:
    """One operation's result."""
    if operation == op.ADD:
        return a + b
    if operation == op.SUBTRACT:
        return a - b
    if operation == op.MULTIPLY:
        return a * b
    if operation == op.DIVIDE:
        return a / b
    if operation == op.POWER:
        return a**b
    if operation == op.SIN:
        return math.sin(a)
    if operation == op.COS:
        return math.cos(a)
    if operation == op.EXP:
        return math.exp(a)
    if operation == op.LOG:
        return math.log(a)
    if operation == op.TANH:
        return math.tanh(a)
    if operation == op.FALL:
        return 1 / (1 + math.exp(a))
    if math.isnan(a):
        return a
    if operation == op.CHOOSE:
        return b if a else c
    if operation == op.QUOTIENT:
        return a // b
    return b if math.isnan(b) else 1.0 if a > b else 0.0


@shared
def tanh_radius(a: float, ra: float) -> float:
    """Its slope is 1 / cosh², and |cosh(x + iy)|² = sinh² x + cos² y."""
    along = math.sinh(max(abs(a) - ra, 0.0))
    across = math.cos(min(ra, math.pi / 2))
    return ra / (along * along + across * across)


@shared
def radius_of(operation: int, value: float, a: float, b: float, ra: float, rb: float) -> float:
    """The radius of an analytic operation's result. Where there is none, it is infinite or NaN."""
    if operation == op.ADD or operation == op.SUBTRACT:
        return ra + rb
    if operation == op.MULTIPLY:
        return abs(a) * rb + abs(b) * ra + ra * rb
    if operation == op.DIVIDE:
        return (ra + abs(value) * rb) / (abs(b) - rb) if rb < abs(b) else math.inf
    if operation == op.SIN or operation == op.COS:
        return math.expm1(ra)
    if operation == op.EXP:
        return math.exp(a + ra) - value
    if operation == op.TANH:
        return tanh_radius(a, ra)
    if operation == op.FALL:  # which is (1 - tanh(a / 2)) / 2
        return tanh_radius(a / 2, ra / 2) / 2
    if operation == op.POWER and rb == 0 and b >= 0 and b == np.floor(b):
        return (abs(a) + ra) ** b - abs(value)
    log_radius = -math.log1p(-ra / abs(a))
    if operation == op.LOG:
        return log_radius
    log = math.log(abs(a))
    return math.exp(b * log + abs(b) * log_radius + rb * (abs(log) + log_radius)) - abs(value)


@shared
def run(tape: np.ndarray, numbers: np.ndarray, values: np.ndarray, radii: np.ndarray) -> bool:
    """Fill in the values and radii from those of the time, and say whether a switch may be thrown.

    At every point, each switch stands as it does in the middle.
    """
    middle = values.shape[1] // 2
    thrown = False
    for n in range(1, len(tape)):
        operation, i, j, k = tape[n, 0], tape[n, 1], tape[n, 2], tape[n, 3]
        radii[n, OWN] = radii[n, WIDE] = 0.0
        if operation == op.NUMBER:
            for p in range(values.shape[1]):
                values[n, p] = numbers[i]
            continue
        a = values[i, middle]
        b = values[j, middle]
        c = values[k, middle]
        value = value_of(operation, a, b, c)
        steady = operation >= op.ABOVE or radii[i, WIDE] + radii[j, WIDE] + radii[k, WIDE] == 0
        for p in range(values.shape[1]):
            if steady or p == middle:
                values[n, p] = value
            else:
                values[n, p] = value_of(operation, values[i, p], values[j, p], values[k, p])
        if operation == op.ABOVE:
            radius = radii[i, OWN] + radii[j, OWN]
            thrown |= not (radius == 0 or radius < abs(a - b))
        elif operation == op.QUOTIENT:
            thrown |= np.floor(c - radii[k, OWN]) != np.floor(c + radii[k, OWN])
        elif not steady:
            for disc in range(2):
                if operation == op.CHOOSE:
                    radii[n, disc] = radii[j if a else k, disc]
                else:
                    radius = radius_of(operation, value, a, b, radii[i, disc], radii[j, disc])
                    radii[n, disc] = radius + 2 * EPS * abs(value)
    return thrown


@shared
def find_cuts(
    tape: np.ndarray,
    numbers: np.ndarray,
    value: np.ndarray,
    radii: np.ndarray,
    first: float,
    last: float,
    sliver: float,
    table: np.ndarray,
) -> int:
    """Put the times at which switches are thrown in the table, and count them, or return -1.

    A cell moves from first to last. It doubles while nothing can happen in it, and else it halves.
    """
    cuts = 0
    tries = 0
    left = clear = first + sliver  # nothing has been thrown between the last cut and `clear`
    width = last - first
    while left < last - sliver:
        right = min(left + width, last - sliver)
        width = right - left
        value[0, 0] = (left + right) / 2
        radii[0, OWN] = radii[0, WIDE] = width / 2 + EPS * abs(value[0, 0])
        if not run(tape, numbers, value, radii):
            if clear < left:
                if cuts and clear - table[cuts - 1, DETAIL] < sliver:
                    return -1
                table[cuts, DETAIL] = (clear + left) / 2
                cuts += 1
            left = clear = right
            width *= 2
        elif width > sliver / CELLS_IN_SLIVER:
            width /= 2
        else:
            left = right
        tries += 1
        if left - clear > sliver or tries > TRIES_FOR_CUT * (cuts + 4) or 4 * cuts > len(table):
            return -1
    return cuts


@shared
def add_piece(table: np.ndarray, row: int, left: float, width: float, level: float) -> None:
    """Write a piece that is followed by the next row."""
    table[row, LEFT] = left
    table[row, WIDTH] = width
    table[row, LEVEL] = level
    table[row, NEXT] = row + 1
    table[row, HALVED] = False


@shared
def first_pieces(table: np.ndarray, cuts: int, first: float, last: float) -> int:
    """Share the first pieces out between the cuts, and count them."""
    count = 0
    left = first
    for cut in range(cuts + 1):
        right = table[cut, DETAIL] if cut < cuts else last
        parts = math.ceil(FIRST_PIECES * (right - left) / (last - first))
        width = (right - left) / parts
        for part in range(parts):
            add_piece(table, count, left + part * width, width, SMOOTH if part else 0)
            count += 1
        left = right
    table[count - 1, NEXT] = -1
    return count


@shared
def fit_quartic(values: np.ndarray, coef: np.ndarray) -> float:
    """The quartic through every other value, and how far it is from those between."""
    for term in range(TERMS):
        coef[term] = 0.0
        for p in range(TERMS):
            coef[term] += QUARTIC[term, p] * (values[2 * p] - values[0])
    coef[0] += values[0]
    misfit = 0.0
    for test in range(len(MISFIT)):
        miss = 0.0
        for p in range(len(POINTS)):
            miss += MISFIT[test, p] * values[p]
        if not math.isfinite(miss):
            return math.nan
        misfit = max(misfit, abs(miss))
    return misfit


@shared
def refine(
    tape: np.ndarray,
    results: np.ndarray,
    slack: np.ndarray,
    numbers: np.ndarray,
    values: np.ndarray,
    radii: np.ndarray,
    length: float,
    sliver: float,
    tolerance: float,
    count: int,
    table: np.ndarray,
    coef: np.ndarray,
    scale: np.ndarray,
) -> int:
    """Halve the pieces, widest first, until each is followed. Count those left, or return -1.

    Each result's `scale` grows towards its mean size, and never passes that.
    """
    # On a disc this much wider than the piece, nine points leave `tolerance` times the radius.
    widening = 1 + (0.01 / tolerance) ** (1 / len(POINTS))
    pieces = count
    row = 0
    while row < count:
        left = table[row, LEFT]
        width = table[row, WIDTH]
        for p in range(len(POINTS)):
            values[0, p] = left + width * POINTS[p]
        radii[0, OWN] = width / 2
        radii[0, WIDE] = widening * width / 2
        run(tape, numbers, values, radii)
        followed = True
        for column in range(len(results)):
            n = results[column]
            misfit = fit_quartic(values[n], coef[row, column])
            if math.isnan(misfit):
                return -1
            least = (abs(values[n, MIDDLE]) - radii[n, OWN]) * width / length
            if least > scale[column]:
                scale[column] = least
            size = max(
                scale[column], abs(values[n, 0]), abs(values[n, MIDDLE]), abs(values[n, END])
            )
            steepness = abs(values[n, END] - values[n, 0]) / width
            allowed = slack[column] * tolerance * size + TIME_ROUNDING * abs(left) * steepness
            seen = radii[n, OWN] <= allowed or radii[n, WIDE] <= HIDDEN * slack[column] * size
            followed &= seen and misfit <= allowed
        if not followed:
            if width < sliver or count + 2 > len(table):
                return -1
            add_piece(table, count, left, width / 2, table[row, LEVEL])
            add_piece(table, count + 1, left + width / 2, width / 2, SMOOTH)
            table[count + 1, NEXT] = table[row, NEXT]
            table[row, NEXT] = count
            table[row, HALVED] = True
            count += 2
            pieces += 1
        row += 1
    return pieces


def follow(
    tape: np.ndarray,
    numbers: np.ndarray,
    first: float,
    last: float,
    tolerance: float,
    slack: np.ndarray,
    results: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `Past` of the results on [first, last], which has no pieces if the bounds do not serve.

    Each result is followed to its `slack` times the tolerance.
    """
    columns = len(results)
    room = min(2 * MAX_PIECES, max(MOST_NUMBERS // (TERMS * columns), 4 * FIRST_PIECES))
    linked = np.empty((room, COLUMNS))
    quartics = np.empty((room, columns, TERMS))
    value = np.empty((len(tape), 1))
    values = np.empty((len(tape), len(POINTS)))
    radii = np.empty((len(tape), 2))
    scale = np.empty(columns)
    start = np.empty(columns)
    value[0, 0] = last
    radii[0, OWN] = radii[0, WIDE] = 0.0
    run(tape, numbers, value, radii)
    for column in range(columns):
        start[column] = value[results[column], 0]
        scale[column] = 0.0

    length = last - first
    sliver = max(SLIVER * length, CELLS_IN_SLIVER * 4 * EPS * max(abs(first), abs(last)))
    tolerance += ROUNDING_UNITS * EPS
    count = cuts = find_cuts(tape, numbers, value, radii, first, last, sliver, linked)
    if cuts >= 0:
        count = first_pieces(linked, cuts, first, last)
        work = tape, results, slack, numbers, values, radii
        count = refine(*work, length, sliver, tolerance, count, linked, quartics, scale)

    count = max(count, 0)
    table = np.empty((count + 1, COLUMNS))
    coef = np.empty((count, TERMS, columns))
    row = 0
    for piece in range(count):
        while linked[row, HALVED]:
            row = int(linked[row, NEXT])
        write_row(table[piece], linked[row, LEFT], linked[row, WIDTH], linked[row, LEVEL])
        for term in range(TERMS):
            for column in range(columns):
                coef[piece, term, column] = quartics[row, column, term]
        row = int(linked[row, NEXT])
    write_row(table[count], last, 1.0, 0.0)
    table[count, DETAIL] = math.inf
    table[0, LEVEL] = OPENING
    return table, coef, start


@shared
def write_row(row: np.ndarray, left: float, width: float, level: float) -> None:
    """One row of a `Past`'s table."""
    row[LEFT] = left
    row[WIDTH] = row[DETAIL] = width
    row[LEVEL] = level
    row[EARLIEST] = -math.inf
    row[LATEST] = math.inf


# Numba's cache notices changes to this file alone, so the name carries a digest of the constants'.
_PACKAGE = Path(__file__).parents[2]
_SOURCES = "engine/mesh.py", "models/pieces.py", "solver/sampling.py", "solver/taped/tape.py"
_DIGEST = hashlib.sha256(b"".join((_PACKAGE / name).read_bytes() for name in _SOURCES)).hexdigest()


@functools.cache
def compiled() -> Callable[..., Any]:
    """`follow`, compiled or loaded from Numba's cache on disk."""
    follow.__qualname__ = f"follow_{_DIGEST[:12]}_{numba.config.BOUNDSCHECK or 0}"
    signature = "(i8[:, ::1], f8[::1], f8, f8, f8, f8[::1], i8[::1])"
    with as_one_unit(follow.__qualname__, "its sampler of histories"):
        return cached(follow, signature, _nrt=True)
