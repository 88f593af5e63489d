"""The compiled engine's one entry point, which solves or differentiates a run of batch members."""

import functools
import hashlib
import math
import sys
import threading
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import event

from . import compiled  # noqa: F401  (registers the primitives)
from .adjoint import refine, sweep
from .forward import integrate
from .layout import work_at
from .past import lay_out, sample
from .work import FULL, INTERRUPTED, OK, UNRESOLVED, cached, shared

SOLVE, DIFFERENTIATE, RESAMPLE = range(3)
STATUS, CULPRIT, TIME, PEAK, STEPS, EVALUATIONS, LAG, COLUMNS = range(8)  # of a report


@shared
def load(w: Any, first: int, coef: Any, member: int) -> None:
    """Copy one member's pieces, (piece, term, batch or 1, column), in from the piece `first`."""
    member = min(member, coef.shape[2] - 1)
    for piece in range(len(coef)):
        w.clear(w.coef[first + piece])
        for term in range(coef.shape[1]):
            for column in range(coef.shape[3]):
                w.coef[first + piece, term, column] = coef[piece, term, member, column]


@shared
def unload(w: Any, first: int, out: Any, member: int) -> None:
    """The transpose of `load`. An empty `out` asks for nothing."""
    for piece in range(len(out)):
        for term in range(out.shape[1]):
            for column in range(out.shape[3]):
                out[piece, term, member, column] = w.bar[first + piece, term, column]


def _run(
    address: int,
    job: int,
    member: int,
    stop: int,
    budget: int,
    params: Any,
    input_table: Any,
    input_coef: Any,
    history_table: Any,
    history_coef: Any,
    initial: Any,
    stops: Any,
    times: Any,
    values: Any,
    report: Any,
    gradients: Any,
) -> int:
    """Run members until `stop`, or until they have used `budget` steps. Return the next member.

    `values` is (time, member, column): the output, or the cotangents to differentiate with.
    """
    w = work_at(address)
    while member < stop and budget > 0:
        if job != RESAMPLE:
            w.count = w.breaks = w.sources = w.evaluations = w.rounds = 0
            w.stops = min(len(stops), w.room)
            for i in range(w.stops):
                w.stop[i] = stops[i]
            lay_out(w, input_table)
            lay_out(w, history_table)
            load(w, 0, input_coef, member)
            load(w, w.history, history_coef, member)
            for p in range(params.shape[1]):
                w.params[p] = params[min(member, len(params) - 1), p]
            for column in range(initial.shape[1]):
                w.initial[0, column] = initial[min(member, len(initial) - 1), column]
            for lane in range(w.lanes):
                w.lane_peak[lane] = 0.0
            integrate(w)
        if job == DIFFERENTIATE:
            while w.status == OK and refine(w, sweep(w, times, values[:, member])):
                integrate(w)
            if w.status == OK or w.status == UNRESOLVED:
                for p in range(params.shape[1]):
                    gradients[0][0, 0, member, p] = w.gradient[0, p]
                for column in range(w.states):
                    gradients[1][0, 0, member, column] = w.costate[0, column]
                unload(w, w.history, gradients[2], member)
                unload(w, 0, gradients[3], member)
        else:
            if w.count > w.first:
                sample(w, times, values[:, member])
            for i in range(0 if w.status == OK else len(times)):
                for column in range(values.shape[2] if times[i] >= w.time else 0):
                    values[i, member, column] = math.nan
        report[member, STATUS], report[member, CULPRIT] = w.status, w.culprit
        report[member, TIME], report[member, PEAK] = w.time, w.peak
        report[member, STEPS], report[member, EVALUATIONS] = w.count - w.first, w.evaluations
        report[member, LAG] = w.lag[max(w.culprit, 0)]
        if w.status == FULL or w.status == INTERRUPTED:
            break
        budget -= w.count + 1
        member += 1
    return member


class _Announcer(event.Listener):
    """Says that a compile has begun, which it has not if Numba finds its cache."""

    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said:
            self.said = True
            print("nddekit is compiling its solver. This happens only once.", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


_lock = threading.Lock()
# Numba's cache notices changes to this file alone, so the kernel's name carries a digest of all the
# engine. It is taken on import, as the files may be upgraded under a running process.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


@functools.cache
def kernel() -> Any:
    """`_run`, compiled or loaded from Numba's cache on disk."""
    _run.__qualname__ = f"run_{_DIGEST}_{numba.config.BOUNDSCHECK or 0}"
    ranks = (2, 2, 4, 2, 4, 2, 1, 1)
    given = [types.Array(types.float64, ndim, "C", readonly=True) for ndim in ranks]
    out = [types.Array(types.float64, ndim, "C") for ndim in (3, 2, 4)]
    signature = types.int64(*[types.int64] * 5, *given, out[0], out[1], types.UniTuple(out[2], 4))
    with _lock, event.install_listener("numba:compile", _Announcer()):
        return cached(_run, signature, nogil=True)
