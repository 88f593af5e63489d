"""Samples as a function of time."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from nddekit.arrays import all_finite, as_array, as_tensor, as_times
from nddekit.checks import require_known
from nddekit.engine.mesh import LATEST, LEFT, LEVEL, OPENING, SMOOTH, WIDTH
from nddekit.engine.problem import Array

from .pieces import Past, polynomial, tabulate

LEVELS = {"previous": 0, "linear": 1, "cubic": 3}  # the derivative that jumps at a sample
SHORT = 100  # samples
MOST_REMEMBERED = 100_000  # numbers in a Series whose pieces are kept for the next solve
END_SLACK = 1e-12  # of the times' size: a time that is this far past the end has only been rounded


class Series:
    """Samples as a function of time, for a history or a measured input.

    Its corners and jumps become breakpoints of the solution. It holds its first value before its
    start, and a time beyond its end is an error.

    Parameters
    ----------
    times : (n,)
        Strictly increasing.
    values : (n, ...)
        A tensor is used as given, so gradients reach it.
    kind : "linear", "previous" or "cubic"
        "previous" holds each value until the next time. "cubic" is the not-a-knot spline.

    Examples
    --------
    >>> Series([0, 1, 3], [0, 2, 0])([-1, 0.5, 2]).tolist()
    [0.0, 1.0, 1.0]
    """

    labels: tuple[Any, ...] = ()  # of the columns, if the values were a DataFrame
    _kept: tuple[Tensor, tuple[Tensor, Tensor, Tensor]] | None = None

    def __init__(self, times: Any, values: Any, kind: str = "linear") -> None:
        require_known(kind, LEVELS, "kind of Series")
        self.kind = kind
        self.labels = tuple(getattr(values, "columns", ()))
        self.times = as_times(times, "The Series' times", 1)
        self.values = as_tensor(values, "The Series' values")
        if self.values.shape[:1] != self.times.shape:
            raise ValueError(
                f"The Series has {len(self.times)} times but values of shape "
                f"{tuple(self.values.shape)}. Their first axis must run over the times."
            )
        if not all_finite(self.values):
            raise ValueError("The Series' values hold NaN or infinity. Drop those samples.")

    def __repr__(self) -> str:
        span = f"[{self.times[0]:g}, {self.times[-1]:g}]"
        return f"Series({len(self.times)} samples on {span}, kind={self.kind!r})"

    @property
    def first_change(self) -> float:
        """When it leaves its first value, or infinity."""
        values = as_array(self.values).reshape(len(self.times), -1)
        moved = np.flatnonzero((values != values[0]).any(axis=1))
        if not len(moved):
            return np.inf
        return float(self.times[moved[0] if self.kind == "previous" else moved[0] - 1])

    def __call__(self, s: Any) -> Tensor:
        """The values at the times s, with the shape (*s.shape, ...)."""
        s = as_tensor(s, "s")
        latest = _latest(self.times, max(END_SLACK, torch.finfo(s.dtype).eps))
        s = s.cpu().double()
        left, rate, coef = self._segments()
        # A field's solve sees this search as a switch, and so stops on each sample.
        piece = torch.searchsorted(left[1:], s.contiguous(), right=True)
        return self._on_piece(s, piece, left, rate, coef, latest)

    @wrap_torch_function(lambda self, s, *_: [s])  # it is quicker to watch as one operation
    def _on_piece(
        self, s: Tensor, piece: Tensor, left: Tensor, rate: Tensor, coef: Tensor, latest: float
    ) -> Tensor:
        if not (s <= latest).all():
            raise _beyond_end(self.times, s.max().item())
        theta = ((s - left[piece]) * rate[piece]).to(coef).reshape(s.shape + (1,) * (coef.ndim - 2))
        return polynomial(coef[piece].unbind(s.ndim), theta)

    def _segments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The start, 1 / width and coefficients of each piece that begins on a breakpoint.

        A field asks at every stage, so they are kept for as long as the values stay the same.
        """
        values = self.values
        if self._kept and not values.requires_grad:
            seen, segments = self._kept
            if (seen.dtype, seen.device) == (values.dtype, values.device) and seen.equal(values):
                return segments
        table, coef = self.pieces()
        new = table[:, LEVEL] != SMOOTH
        left = torch.from_numpy(table[new, LEFT])
        rate = torch.from_numpy(1 / table[new, WIDTH])
        segments = left, rate, coef[np.flatnonzero(new)]
        self._kept = None if values.requires_grad else (values.clone(), segments)
        return segments

    def pieces(self) -> tuple[np.ndarray, Tensor]:
        """The table and coefficients (see `Past`), with a constant piece at each end."""
        return _pieces(self.kind, self.times, self.values)

    def frozen(self) -> "FrozenSeries":
        """The series as it is now."""
        values = self.values
        if values.requires_grad or values.dtype is not torch.float64 or not values.is_cpu:
            return FrozenSeries(self.times.copy(), *self.pieces())
        numbers = values.numpy()
        make = _remembered if numbers.size <= MOST_REMEMBERED else _remembered.__wrapped__
        return make(self.kind, self.times.tobytes(), numbers.tobytes(), numbers.shape)


@dataclass
class FrozenSeries:
    """A `Series` that no later change reaches, with the table and coefficients of its pieces."""

    times: np.ndarray
    table: np.ndarray
    coef: Array
    kept: tuple[tuple[float, int], Past] | None = None  # the last past, by its end and first piece

    def detached(self) -> "FrozenSeries":
        """The same, outside autograd's graph."""
        return FrozenSeries(self.times, self.table, torch.as_tensor(self.coef).detach())

    def past(self, t0: float, reach: float) -> Past:
        """The series as a history, from t0 - reach or earlier up to t0."""
        first = 0
        if reach < np.inf:
            first = int(self.times.searchsorted(t0 - reach - 1e-9 * (reach + abs(t0))))
        kept = self.kept
        if kept is None or kept[0] != (t0, first):
            kept = self.kept = (t0, first), self._cut(t0, first)
        return kept[1]

    def _cut(self, t0: float, first: int) -> Past:
        times, table, coef = self.times, self.table, self.coef
        end = times.item(-1)
        if not (t0 <= end or t0 <= max(_latest(times), float(np.float32(end)))):  # t may be float32
            raise _beyond_end(times, t0)
        last = int(times.searchsorted(t0))
        rows = np.concatenate([table[first : last + 1], table[:1]])
        rows[0, LEVEL] = OPENING
        rows[:, LATEST] = np.inf
        rows[-1, LEFT] = t0
        if last < len(times) and times.item(last) == t0:
            start = coef[last + 1, 0, ...]
            rows[-1, LEVEL] = min(table.item(last + 1, LEVEL), 1)
        else:
            u = (t0 - table.item(last, LEFT)) / table.item(last, WIDTH)
            start = polynomial([*coef[last : last + 1].swapaxes(0, 1)], u)[0, ...]
            rows[-1, LEVEL] = 1
        return Past(rows, coef[first : last + 1], start)


@functools.lru_cache(maxsize=8)
def _remembered(kind: str, times: bytes, values: bytes, shape: tuple[int, ...]) -> FrozenSeries:
    """A series of plain numbers. A loop gives the same ones each time."""
    s = np.frombuffer(times)
    return FrozenSeries(s, *_pieces(kind, s, np.frombuffer(values).reshape(shape)))


def _latest(times: np.ndarray, rounding: float = END_SLACK) -> float:
    return times[-1] + rounding * (max(abs(times[0]), abs(times[-1])) or 1.0)


def _beyond_end(times: np.ndarray, t: float) -> ValueError:
    return ValueError(
        f"The Series ends at t = {times[-1]:.10g} but is needed at {t:.10g}. "
        "Add a sample there: it is never continued beyond its end."
    )


def _pieces(kind: str, times: np.ndarray, y: Array) -> tuple[np.ndarray, Any]:
    """`Series.pieces`, for values that are a tensor or an array."""
    count = len(times)
    level = LEVELS[kind]
    short = count <= SHORT
    table = (_table if short else _table.__wrapped__)(level, times.tobytes()).copy()
    width = table[1:-1, WIDTH]
    shape = count + 1, 1 + level, *y.shape[1:]
    coef: Any = y.new_zeros(shape) if isinstance(y, Tensor) else np.zeros(shape)
    coef[0, 0] = y[0]
    coef[1:, 0] = y
    rise = y[1:] - y[:-1]
    if kind == "cubic" and count > 2:
        if short:
            terms = _like(_spline_matrix(width.tobytes()), y) @ rise.reshape(count - 1, -1)
        else:
            terms = _spline_terms(width, torch.as_tensor(rise))
        coef[1:-1, 1:] = terms.reshape(count - 1, level, *shape[2:])
    elif level:
        coef[1:-1, 1] = rise
    if kind != "cubic" and not getattr(y, "requires_grad", False):  # no change, so no breakpoint
        change = coef[:, level].reshape(count + 1, -1)
        if level:
            change = change / _like(table[:, WIDTH, None], y)
        same = change[1:] == change[:-1]
        same = same[:, 0] if same.shape[1] == 1 else same.all(1)
        table[1:, LEVEL][same.cpu().numpy() if isinstance(same, Tensor) else same] = SMOOTH
    return table, coef


@functools.lru_cache(maxsize=16)
def _table(level: int, times: bytes) -> np.ndarray:
    """The table of `Series.pieces`, with a breakpoint at every sample."""
    s = np.frombuffer(times)
    table = tabulate(np.append(s[0] - 1, s), 1.0, level, latest=s[-1])
    table[1:-1, WIDTH] = np.diff(s)
    table[1, LEVEL] = min(level, 1)
    return table


def _like(numbers: np.ndarray, like: Array) -> Array:
    return like.new_tensor(numbers) if isinstance(like, Tensor) else numbers


def _spline_terms(width: np.ndarray, rise: Tensor) -> Tensor:
    """Each piece's coefficients of u, u² and u³."""
    h = rise.new_tensor(width).reshape(-1, *[1] * (rise.ndim - 1))
    slopes = _spline_slopes(width, h, rise / h)
    first, last = h * slopes[:-1], h * slopes[1:]
    return torch.stack([first, 3 * rise - 2 * first - last, first + last - 2 * rise], 1)


@functools.lru_cache(maxsize=16)
def _spline_matrix(widths: bytes) -> np.ndarray:
    """`_spline_terms` as a matrix. A training loop meets the same times again and again."""
    width = np.frombuffer(widths)
    each_rise = torch.from_numpy(np.eye(len(width)))
    return _spline_terms(width, each_rise).numpy().reshape(-1, len(width))


def _spline_slopes(width: np.ndarray, h: Tensor, secant: Tensor) -> Tensor:
    """The slopes that make x'' continuous, and x''' too at the second and last but one knots."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import splu

    inner = 3 * (h[1:] * secant[:-1] + h[:-1] * secant[1:])
    below, above = np.append(width[1:], 1.0), np.append(1.0, width[:-1])
    diagonal = np.concatenate([[1.0], 2 * (width[:-1] + width[1:]), [1.0]])
    ends = [2 * secant[0], 2 * secant[-1]]  # three samples give a parabola
    if len(width) > 2:
        for end, outer, next_in, band in ((0, 0, 1, above), (-1, -1, -2, below)):
            a, b = width[outer], width[next_in]
            diagonal[end], band[end] = b, a + b
            ends[end] = ((3 * a + 2 * b) * b * secant[outer] + a * a * secant[next_in]) / (a + b)
    matrix = diags_array([below, diagonal, above], offsets=[-1, 0, 1], format="csc")
    return _Solve.apply(torch.cat([ends[0][None], inner, ends[1][None]]), splu(matrix), "N")


class _Solve(torch.autograd.Function):
    """Solve a factored sparse system along the first axis."""

    @staticmethod
    def forward(ctx: Any, right: Tensor, factors: Any, transpose: str) -> Tensor:
        ctx.transposed = factors, "T" if transpose == "N" else "N"
        solution = factors.solve(as_array(right).reshape(len(right), -1), transpose)
        return right.new_tensor(solution).reshape(right.shape)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return _Solve.apply(cotangent, *ctx.transposed), None, None
