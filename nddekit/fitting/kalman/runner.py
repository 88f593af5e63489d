"""From an equation and one experiment to the arrays that the compiled filter works on."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np

from nddekit.arrays import as_array
from nddekit.backends.compiled.jit import cached
from nddekit.backends.compiled.linking import as_one_unit
from nddekit.engine.mesh import LEFT, LEVEL, SMOOTH, WIDTH
from nddekit.models import lowering
from nddekit.models.equation import Equation
from nddekit.models.impulses import Impulses
from nddekit.models.pieces import Past
from nddekit.models.series import Series

from . import recursion
from .evaluation import JUMP, PIECES, STAIRS, STATE, Evaluator, Pieces
from .givens import WATCH, Grid, Noises, Samples, Scratch

TERMS = 4  # of an input's polynomials, which are at most cubic
UNIT_STEP = Series([-1.0, 0.0], [0.0, 1.0], kind="previous")  # what a switch reads

# Numba's cache notices changes to one file alone, so its name carries a digest of them all.
_COMPILED = ("givens", "belief", "evaluation", "outset", "recursion")
_SOURCES = [Path(__file__).with_name(f"{name}.py") for name in _COMPILED]
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


@functools.cache
def _dispatcher() -> Any:
    recursion.run.__qualname__ = f"run_{_DIGEST}_{numba.config.BOUNDSCHECK or 0}"
    return cached(recursion.run, None, nogil=True)


def _run(*arguments: object) -> None:
    """`recursion.run`, which is compiled or loaded from the disk when it is first called."""
    run = _dispatcher()
    if not run.overloads:
        with as_one_unit(recursion.run.__qualname__, "its Kalman filter", vector_loops=True):
            run.compile(tuple(map(numba.typeof, arguments)))
    run(*arguments)


def _pieces(series: Series | Impulses) -> np.ndarray:
    """One row for each piece: its left end, its width, and its coefficients."""
    table, coef = series.pieces()
    terms = np.zeros((len(table), TERMS))
    terms[:, : coef.shape[1]] = as_array(coef).reshape(coef.shape[:2])
    rows = np.column_stack([table[:, LEFT], table[:, WIDTH], terms])
    return rows[table[:, LEVEL] != SMOOTH]  # where nothing changes, the piece before goes on


class Hookup:
    """Which source each of an equation's lookups reads. With no equation, it has none."""

    def __init__(self, equation: Equation | None, inputs: Mapping[str, Series | Impulses]) -> None:
        self.equation = equation
        lookups = equation.lowered.lookups if equation else []
        self.varying = np.array([lookup.varying for lookup in lookups], bool)
        self.kind = np.full(len(lookups), STATE)
        self.dosed = np.array(
            [isinstance(inputs.get(one.source), Impulses) for one in lookups], bool
        )
        self.span = np.zeros((len(lookups), 2), np.int64)
        rows = np.zeros((0, 2 + TERMS))
        spans = {}
        for j, lookup in enumerate(lookups):
            if lookup.source == lowering.STATE:
                continue
            if lookup.source == lowering.STAIRCASE:
                self.kind[j], self.varying[j] = STAIRS, False
                continue
            if lookup.source not in spans:
                own = _pieces(UNIT_STEP if lookup.switch else inputs[lookup.source])
                spans[lookup.source] = len(rows), len(rows) + len(own) - 1
                rows = np.vstack([rows, own])
            self.span[j] = spans[lookup.source]
            self.kind[j] = JUMP if lookup.source == lowering.JUMP and lookup.varying else PIECES
        self.pieces = Pieces(rows[:, 0].copy(), rows[:, 1].copy(), rows[:, 2:].copy())

    @functools.cached_property
    def delayed(self) -> set[int]:
        """The states whose past is read."""
        places = self.equation.lowered.places.values() if self.equation else []
        return {column for row, column in places if row > 0 and self.kind[row - 1] == STATE}

    def formula(self, d: int, outputs: int, room: int) -> Evaluator:
        """The equation's function with memory of its own, so that threads do not share any."""
        address, job_start, entries = 0, np.zeros(1, np.int64), np.zeros((0, 3), np.int64)
        if self.equation:
            program = self.equation.compiled
            address = program.function.address
            job_start = program.job_start
            entries = program.entries
        lookups = len(self.kind)
        return Evaluator(
            address,
            job_start,
            entries,
            self.kind,
            self.varying,
            self.pieces,
            self.span,
            lag=np.zeros(lookups),
            speed=np.zeros(lookups),
            piece=np.zeros(lookups, np.int64),
            dosed=np.where(self.dosed, 0, -1),
            time=np.zeros(lookups),
            began=np.zeros(lookups),
            blur=np.zeros(lookups),
            z=np.zeros((1 + lookups, d)),
            z_rows=np.zeros((1 + lookups, d, room)),
            jacobian=np.zeros(len(entries) + 1),
            values=np.zeros(outputs),
            rows=np.zeros((outputs, room)),
        )


class Runner:
    """The filter for one equation and one set of inputs.

    Parameters
    ----------
    meter
        An equation whose right-hand sides are the columns of data, unless those are plain states.
    logged : (d,)
        Which states are followed by their logarithms.
    """

    def __init__(
        self,
        equation: Equation,
        meter: Equation | None,
        inputs: Mapping[str, Series | Impulses],
        logged: np.ndarray,
    ) -> None:
        self.rates = Hookup(equation, inputs)
        self.meter = Hookup(meter, inputs)
        self.logged = logged
        delayed = sorted(self.rates.delayed | self.meter.delayed)
        self.place = np.full(len(logged), -1)
        self.place[delayed] = np.arange(len(delayed))

    def __call__(
        self, params: np.ndarray, past: Past, samples: Samples, noises: Noises, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        """The outputs of `recursion.run`, NaN where a trial failed.

        `params` is (B, P), and `past` has the shape (B, d) or (1, d).
        """
        trials, d, columns = len(params), len(self.logged), len(samples.direct)
        width = self.place.max() + 1
        room = d + len(noises.target) + grid.most_nodes * width + grid.watched * (d + columns)
        memory = Scratch(
            mean=np.empty(room),
            covariance=np.empty((room, room)),
            row=np.empty((2, room)),
            stage=np.empty((2, d)),
            transition=np.empty((2, d, room)),
            square=np.empty((3, d, d)),
            logged=self.logged,
            place=self.place,
        )
        pieces, terms = past.coef.shape[:2]
        coef = np.empty((trials, d, pieces, terms))
        coef[:] = past.coef.transpose(2, 3, 0, 1)
        history = (
            np.tile(past.table[:pieces, LEFT], d),
            np.tile(past.table[:pieces, WIDTH], d),
            coef.reshape(trials, d * pieces, terms),
            past.start + np.zeros((trials, d)),
        )
        watched = np.count_nonzero(samples.column == WATCH) if grid.watched else 0
        innovations = np.full((trials, 3, len(samples.time)), np.nan)
        smoothed = np.full((trials, watched, 2, d + columns), np.nan)
        formulas = self.rates.formula(d, d, room), self.meter.formula(d, columns, room)
        params = np.array(params, order="C")
        _run(*formulas, samples, noises, grid, memory, params, history, innovations, smoothed)
        return innovations, smoothed
