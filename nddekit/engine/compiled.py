"""The primitives of `Work` as loops for Numba. Lane q of a row is its columns q d to (q + 1) d."""

import functools
import math
from typing import Any

from numba.extending import overload_method

from .layout import WorkType, call_model
from .work import JIT, STRICT, Bank, F, inlined


def primitive(function: F) -> F:
    """Make the function a method of the compiled `Work`."""
    register = overload_method(WorkType, function.__name__, jit_options=JIT | {"forceinline": True})
    register(functools.wraps(function)(lambda *args: function))
    return function


@primitive
def mix(w: Any, out: Bank, i: int, weights: Any, bank: Bank, n: int) -> None:
    column = 0
    while True:  # rows are never empty, and LLVM's set-up for a vector loop would dominate
        total = weights[0] * bank[0, column]
        for r in range(1, n):
            total += weights[r] * bank[r, column]
        out[i, column] = total
        column += 1
        if column == out.shape[1]:
            break


@primitive
def unmix(w: Any, bank: Bank, n: int, weights: Any, rows: Bank, i: int) -> None:
    for column in range(rows.shape[1]):
        value = rows[i, column]
        for r in range(n):
            bank[r, column] += weights[r] * value


@primitive
def product(w: Any, out: Bank, matrix: Bank, bank: Bank) -> None:
    for i in range(matrix.shape[0]):
        w.mix(out, i, matrix[i], bank, matrix.shape[1])


@primitive
def put(w: Any, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
    for column in range(out.shape[1]):
        out[i, column] = factor * bank[r, column]


@primitive
def add(w: Any, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
    for column in range(out.shape[1]):
        out[i, column] += factor * bank[r, column]


@primitive
def clear(w: Any, bank: Bank) -> None:
    for entry in range(bank.size):
        bank.flat[entry] = 0.0


@primitive
def forget(w: Any, piece: int) -> None:
    w.clear(w.bar[piece])


@primitive
def largest(w: Any, bank: Bank, n: int) -> float:
    most = 0.0
    for r in range(n):
        for column in range(w.states):
            most = larger(most, abs(bank[r, column]))
    return most


@inlined
def larger(a: float, b: float) -> float:
    """max that keeps a NaN."""
    return b if b > a or math.isnan(b) else a


@primitive
def norm(w: Any, bank: Bank, i: int) -> float:
    worst, rtol, floor = 0.0, w.rtol, w.atol + w.noise * w.peak
    for lane in range(w.lanes):
        columns = range(lane * w.states, (lane + 1) * w.states)
        if lane:  # a tangent is judged by its recent size, down to the rounding of x
            w.lane_peak[lane] *= 0.9
            for column in columns:
                w.lane_peak[lane] = max(w.lane_peak[lane], abs(w.k[0, column]))
            rtol = w.tangent_rtol
            floor = rtol * w.lane_peak[lane] + 1e-13 * (w.peak if w.peak > 0 else 1.0)
        for column in columns:
            old, new = w.k[0, column], w.ahead[0, column]
            relative = rtol * max(abs(old), abs(new))
            strict = w.strict and lane == 0 and min(old, new) > 0
            scale = relative + (min(STRICT * relative, floor) if strict else floor) + 1e-300
            worst = larger(worst, abs(bank[i, column]) / scale + 0.0 * scale)
    return worst


@inlined
def run_job(w: Any, job: int, slot: int, t: float) -> None:
    """Job 0 computes f, and job 1 + j computes α_j, into `values`."""
    tape = w.tape[slot * w.linearising]
    call_model(w.function, (job, w.linearising, t, w.z, w.z.shape[1], w.params, w.values, tape))


@inlined
def tangent_term(w: Any, slot: int, entry: int, lane: int) -> float:
    """One entry of a Jacobian, times the tangent of its argument."""
    row, column = w.entries[entry, 1], w.entries[entry, 2]
    tangent = w.seeds[lane - 1, column] if row < 0 else w.z[row, lane * w.states + column]
    return w.tape[slot, entry] * tangent if tangent != 0 else 0.0


@inlined
def pull_term(w: Any, slot: int, entry: int, lane: int, cotangent: float) -> None:
    """The transpose of `tangent_term`."""
    row, column = w.entries[entry, 1], w.entries[entry, 2]
    term = w.tape[slot, entry] * cotangent if cotangent != 0 else 0.0
    if row < 0:
        w.gradient[lane, column] += term
    else:
        w.zbar[row, lane * w.states + column] += term


@primitive
def when(w: Any, slot: int, j: int, t: float) -> float:
    run_job(w, 1 + j, slot, t)
    return w.values[0]


@primitive
def field(w: Any, slot: int, t: float, h: float, out: Bank, i: int) -> None:
    run_job(w, 0, slot, t)
    for column in range(w.states):
        out[i, column] = h * w.values[column]
    for lane in range(1, w.lanes):
        for column in range(w.states):
            out[i, lane * w.states + column] = 0.0
        for entry in range(w.job_start[1]):
            out[i, lane * w.states + w.entries[entry, 0]] += h * tangent_term(w, slot, entry, lane)


@primitive
def drift(w: Any, slot: int, j: int, out: Bank, i: int, bank: Bank, r: int) -> None:
    for lane in range(1, w.lanes):
        shift = 0.0
        for entry in range(w.job_start[1 + j], w.job_start[2 + j]):
            shift += tangent_term(w, slot, entry, lane)
        if shift != 0:
            for column in range(w.states):
                out[i, lane * w.states + column] += shift * bank[r, column]


@primitive
def unfield(w: Any, slot: int, h: float, i: int) -> None:
    w.clear(w.zbar)
    for entry in range(w.job_start[1]):
        for lane in range(2):
            pull_term(w, slot, entry, lane, h * w.kbar[i, lane * w.states + w.entries[entry, 0]])


@primitive
def undrift(w: Any, slot: int, j: int, rows: Bank, i: int, bank: Bank, r: int) -> None:
    for lane in range(2):
        cotangent = 0.0
        for column in range(w.states):
            cotangent += rows[i, lane * w.states + column] * bank[r, column]
        for entry in range(w.job_start[1 + j], w.job_start[2 + j]):
            pull_term(w, slot, entry, lane, cotangent)


@primitive
def inject(w: Any, n: int) -> None:
    for column in range(w.states):
        for r in range(1, 1 + w.stages):
            w.kbar[r, w.states + column] += w.a[w.stages + 1, r] * w.bar[n, 0, column]


@primitive
def measure(w: Any) -> None:
    for g in range(w.state_group):
        w.size[g], w.slip[g] = abs(w.gradient[0, g]), abs(w.gradient[1, g])
    for column in range(w.states):
        w.size[w.state_group + column] = abs(w.costate[0, column])
        w.slip[w.state_group + column] = abs(w.costate[0, w.states + column])


@primitive
def restart(w: Any) -> None:
    w.clear(w.gradient)
    for g in range(w.state_group):
        w.unit[g] = 1.0 / max(abs(w.params[g]), 1.0)
