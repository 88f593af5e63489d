"""SymPy expressions as a function of NumPy arrays, with exact first derivatives."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import sympy
from numpy.typing import ArrayLike

from .listing import Listing
from .machine import Assembler, MachineCode, load
from .rewriting import Rewriter

_ARGUMENTS = "i64 %count, double* %points, double* %values, double* %slopes"
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)


class Vectorised:
    """E expressions in V variables, to be evaluated at any number of points.

    They may hold whatever an equation may. As in the solver, a derivative at a corner or a jump is
    that of one side. What is undefined is NaN or infinite, with no warning.

    Parameters
    ----------
    variables
        Symbols, or applied functions such as x(t - tau), in the order of a point's last axis.
    by
        The Q variables to differentiate by. By default, all of them.
    name
        What an error calls the expressions.

    Examples
    --------
    >>> x, a = sympy.symbols("x a", real=True)
    >>> f = Vectorised([a * sympy.Max(x, 0)], [x, a])
    >>> f([[2.0, 3.0], [-1.0, 3.0]]).tolist()
    [[6.0], [0.0]]
    >>> f.with_slopes([2.0, 3.0])[1].tolist()
    [[3.0, 2.0]]
    """

    def __init__(
        self,
        expressions: Iterable[sympy.Basic | float],
        variables: Sequence[sympy.Expr],
        by: Sequence[sympy.Expr] | None = None,
        name: str = "The expression",
    ) -> None:
        self.expressions = tuple(sympy.sympify(e, strict=True) for e in expressions)
        self.variables = tuple(variables)
        self.by = self.variables if by is None else tuple(by)
        self.name = name
        plain = {x: sympy.Symbol(f"v{i}", real=True) for i, x in enumerate(self.variables)}
        self._columns = {plain[x]: i for i, x in enumerate(self.variables)}
        self._slope_columns = {plain[x]: q for q, x in enumerate(self.by)}
        self._listing = Listing(self._slope_columns)
        rewrite = Rewriter(name, plain).rewrite
        self._results = [self._listing.record(rewrite(e)) for e in self.expressions]

    def __call__(self, points: ArrayLike) -> np.ndarray:
        """The values (..., E) at the points (..., V)."""
        return self._run(self._plain_code, points, 0)[0]

    def with_slopes(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The values (..., E) and their derivatives (..., E, Q) at the points (..., V)."""
        return self._run(self._sloping_code, points, len(self.by))

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.expressions, self.variables, self.by, self.name)

    def _run(self, code: MachineCode, given: ArrayLike, q: int) -> tuple[np.ndarray, np.ndarray]:
        points = np.ascontiguousarray(given, dtype=np.float64)
        if points.shape[-1] != len(self.variables):
            raise ValueError(
                f"The points have the shape {points.shape}, but their last axis must run over the "
                f"{len(self.variables)} variable(s)."
            )
        values = np.empty((*points.shape[:-1], len(self.expressions)))
        slopes = np.zeros((*values.shape, q))
        if values.size:
            count = values.size // len(self.expressions)
            run = _SIGNATURE(code.address)
            run(count, points.ctypes.data, values.ctypes.data, slopes.ctypes.data)
        return values, slopes

    @functools.cached_property
    def _plain_code(self) -> MachineCode:
        return self._loop([])

    @functools.cached_property
    def _sloping_code(self) -> MachineCode:
        slopes = [
            (row * len(self.by) + self._slope_columns[x], slope)
            for row, result in enumerate(self._results)
            for x, slope in self._listing.slopes(result).items()
        ]
        return self._loop(slopes)

    def _loop(self, slopes: list[tuple[int, int]]) -> MachineCode:
        """A loop over the points, each of which has its own row of the three arrays."""
        path = Assembler(
            self._listing, "r", lambda name, x: load(name, "%points.row", self._columns[x])
        )
        widths = {
            "%points": len(self.variables),
            "%values": len(self.expressions),
            "%slopes": len(self.expressions) * len(self.by) if slopes else 0,
        }
        body = ["start:", "br label %loop", "loop:", "%i = phi i64 [0, %start], [%next, %loop]"]
        for array, width in widths.items():
            body.append(f"{array}.skip = mul i64 %i, {width}")
            body.append(f"{array}.row = getelementptr double, double* {array}, i64 {array}.skip")
        body += path.store("%values.row", enumerate(self._results))
        body += path.store("%slopes.row", slopes)
        body += [
            "%next = add i64 %i, 1",
            "%more = icmp slt i64 %next, %count",
            "br i1 %more, label %loop, label %end",
            "end:",
            "ret void",
        ]
        return MachineCode(_ARGUMENTS, body)
