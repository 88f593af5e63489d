"""The compiled engine's one entry point, which solves or differentiates a run of batch members."""

import contextlib
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numba
import numpy as np
from numba import types
from numba.extending import overload_method

from nddekit import engine
from nddekit.engine.forward import integrate, march
from nddekit.engine.mesh import lay_out, sample
from nddekit.engine.outcome import FULL, INTERRUPTED, OK, UNRESOLVED
from nddekit.engine.sweep import differentiate

from . import field, jobs, rows
from .jit import JIT, cached, shared
from .jobs import Gradients
from .linking import as_one_unit
from .memory import CompiledWork
from .numba_internals import StructType, register_structs, work_at


@shared
def load_pieces(w: CompiledWork, first: int, coef: np.ndarray, member: int) -> None:
    """Copy in one member's coefficients, from the piece `first` on."""
    member = min(member, coef.shape[2] - 1)
    for piece in range(len(coef)):
        w.rows.clear(w.mesh.coef[first + piece])
        for term in range(coef.shape[1]):
            for column in range(coef.shape[3]):
                w.mesh.coef[first + piece, term, column] = coef[piece, term, member, column]


@shared
def unload_pieces(w: CompiledWork, first: int, out: np.ndarray, member: int) -> None:
    """Transpose `load_pieces`."""
    for piece in range(len(out)):
        for term in range(out.shape[1]):
            for column in range(out.shape[3]):
                out[piece, term, member, column] = -w.sweep.advanced[first + piece, term, column]


@shared
def load_row(out: np.ndarray, given: np.ndarray, member: int) -> None:
    """Copy in one member's row."""
    for column in range(given.shape[1]):
        out[column] = given[min(member, len(given) - 1), column]


@shared
def write_values(w: CompiledWork, times: np.ndarray, out: np.ndarray, sloping: bool) -> None:
    """The solution at the times. One that failed is NaN from the time that it reached."""
    if w.mesh.count > w.mesh.first:
        sample(w, times, out, sloping)
    if w.outcome.status != OK:
        for i in range(len(times)):
            if times[i] >= w.mesh.time:
                for column in range(out.shape[1]):
                    out[i, column] = math.nan


@shared
def write_gradients(w: CompiledWork, gradients: Gradients, member: int) -> None:
    """The results of a sweep."""
    by_params, by_initial, by_history, by_inputs = gradients
    for p in range(w.field.groups):
        by_params[0, 0, member, p] = w.field.gradient[0, p]
    for column in range(w.rows.states):
        by_initial[0, 0, member, column] = -w.sweep.lam[0, column]
    unload_pieces(w, w.mesh.history, by_history, member)
    unload_pieces(w, 0, by_inputs, member)


@shared
def write_report(w: CompiledWork, report: np.ndarray) -> None:
    """How one member's solve went."""
    report[jobs.STATUS] = w.outcome.status
    report[jobs.CULPRIT] = w.outcome.culprit
    report[jobs.LAG] = w.lookups.lag[max(w.outcome.culprit, 0)]
    report[jobs.TIME] = w.mesh.time
    report[jobs.STEPS] = w.mesh.count - w.mesh.first
    report[jobs.EVALUATIONS] = w.outcome.evaluations


def run(
    address: int,
    job: int,
    member: int,
    stop: int,
    budget: int,
    start: float,
    end: float,
    stops: np.ndarray,
    params: np.ndarray,
    input_table: np.ndarray,
    input_coef: np.ndarray,
    history_table: np.ndarray,
    history_coef: np.ndarray,
    initial: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    report: np.ndarray,
    gradients: Gradients,
) -> int:
    """Run members until `stop`, or until they have used `budget` steps. Return the next member.

    The arguments from `start` to `initial` are those of a `Problem`. `values` is (time, member,
    column): the output, or else minus the loss's derivatives in it.
    """
    w = work_at(address)
    w.mesh.start = start
    w.mesh.end = end
    task = job % jobs.SOLVED
    while member < stop and budget > 0:
        if job < jobs.SOLVED:
            w.mesh.count = 0
            w.breaks.count = 0
            w.breaks.sources = 0
            w.outcome.evaluations = 0
            w.jumps.lasting = w.lookups.any_neutral
            w.stops.count = len(stops)
            for i in range(len(stops)):
                w.stops.time[i] = stops[i]
            lay_out(w, input_table)
            lay_out(w, history_table)
            load_pieces(w, 0, input_coef, member)
            load_pieces(w, w.mesh.history, history_coef, member)
            load_row(w.field.params, params, member)
            load_row(w.step.initial[0], initial, member)
            integrate(w)
        if task == jobs.DIFFERENTIATE:
            differentiate(w, times, values[:, member])
            if w.outcome.status == OK or w.outcome.status == UNRESOLVED:
                write_gradients(w, gradients, member)
        elif task == jobs.RETRACE:
            march(w)
        else:
            write_values(w, times, values[:, member], task == jobs.SOLVE_SLOPES)
        write_report(w, report[member])
        if w.outcome.status == FULL or w.outcome.status == INTERRUPTED:
            break
        budget -= w.mesh.count + 1
        member += 1
    return member


def _functions(module: ModuleType) -> Iterator[Callable[..., object]]:
    """The public functions that a module defines."""
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and not name.startswith("_"):
            yield function


def _as_method(function: Callable[..., object]) -> None:
    """Let compiled code call a function as a method of the struct that is its first argument."""
    register = overload_method(StructType, function.__name__, jit_options=JIT | _INLINE)
    register(functools.wraps(function)(lambda *args: function))


_INLINE = {"forceinline": True}
# Numba's cache notices changes to this file alone, so the kernel's name carries a digest of all its
# sources. It is taken on import, as the files may be upgraded under a running process.
_FOLDERS = Path(engine.__file__).parent, Path(__file__).parent
_SOURCES = sorted(path for folder in _FOLDERS for path in folder.rglob("*.py"))
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


@functools.cache
def _register() -> None:
    """Make the engine's functions and this backend's primitives known to Numba."""
    register_structs()
    for _, module in inspect.getmembers(engine, inspect.ismodule):
        for function in _functions(module):
            shared(function)
    for function in (*_functions(rows), *_functions(field)):
        _as_method(function)


@contextlib.contextmanager
def compiling(entry: Callable[..., object], what: str) -> Iterator[None]:
    """Inside, Numba can compile an entry point of the engine, and says so if it has to."""
    entry.__qualname__ = f"{entry.__name__}_{_DIGEST}_{numba.config.BOUNDSCHECK or 0}"
    with as_one_unit(entry.__qualname__, what):
        _register()
        yield


def compile_kernel() -> Callable[..., int]:
    """`run`, compiled or loaded from Numba's cache on disk."""

    def array(axes: int, readonly: bool = True) -> types.Array:
        return types.Array(types.float64, axes, "C", readonly=readonly)

    counters = [types.int64] * 5
    problem = [types.float64, types.float64, *map(array, (1, 2, 2, 4, 2, 4, 2))]
    results = [array(3, False), array(2, False), types.UniTuple(array(4, False), 4)]
    signature = types.int64(*counters, *problem, array(1), *results)
    with compiling(run, "its solver"):
        return cached(run, signature, nogil=True)
