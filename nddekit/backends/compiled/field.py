"""The methods of `engine.primitives.Field`, for a model with a stored, sparse Jacobian.

Job 0 of the model's C function is f, and job 1 + j is α_j.
"""

from nddekit.engine.primitives import SCRATCH_SLOT, Bank, Floats

from . import jobs
from .jit import inlined
from .memory import ModelField
from .numba_internals import call_model, call_routine


@inlined
def _run(field: ModelField, job: int, slot: int, t: float, z: Bank, values: Floats) -> None:
    tape = field.tape[slot * field.linearising]
    arguments = job, field.linearising, t, z, z.shape[1], field.params, values, tape
    call_model(field.function, arguments)


@inlined
def _ask(
    field: ModelField, request: int, slot: int, t: float, h: float, given: Floats, result: Floats
) -> None:
    call_model(field.delegate, (field.context, request, slot, t, h, given, result))


@inlined
def _push(field: ModelField, slot: int, entry: int, lane: int, z: Bank) -> float:
    """One entry of a Jacobian, times the tangent of its argument."""
    row = field.entries[entry, 1]
    column = field.entries[entry, 2]
    tangent = field.seeds[lane - 1, column] if row < 0 else z[row, lane * field.states + column]
    return field.tape[slot, entry] * tangent if tangent != 0 else 0.0


@inlined
def _pull(field: ModelField, slot: int, entry: int, lane: int, lam: float, lam_z: Bank) -> None:
    """Transpose `_push`."""
    row = field.entries[entry, 1]
    column = field.entries[entry, 2]
    term = field.tape[slot, entry] * lam if lam != 0 else 0.0
    if row < 0:
        field.gradient[lane, column] -= term
    else:
        lam_z[row, lane * field.states + column] += term


@inlined
def _push_time(field: ModelField, slot: int, j: int, lane: int, z: Bank) -> float:
    """δα_j."""
    total = 0.0
    for entry in range(field.job_start[1 + j], field.job_start[2 + j]):
        total += _push(field, slot, entry, lane, z)
    return total


@inlined
def _pull_time(field: ModelField, slot: int, j: int, lane: int, lam: float, lam_z: Bank) -> None:
    """Transpose `_push_time`."""
    for entry in range(field.job_start[1 + j], field.job_start[2 + j]):
        _pull(field, slot, entry, lane, lam, lam_z)


@inlined
def _nudge(
    field: ModelField, lane: int, shift: float, out: Bank, i: int, slope: Bank, r: int
) -> None:
    """One lane of out[i] += shift slope[r]."""
    if shift != 0:
        for column in range(field.states):
            out[i, lane * field.states + column] += shift * slope[r, column]


@inlined
def _product(field: ModelField, lane: int, lam: Bank, i: int, slope: Bank, r: int) -> float:
    """Transpose `_nudge`. A slope may be undefined in a column that nothing reads."""
    total = 0.0
    for column in range(field.states):
        if lam[i, lane * field.states + column] != 0:
            total += lam[i, lane * field.states + column] * slope[r, column]
    return total


def evaluate(field: ModelField, slot: int, t: float, z: Bank, h: float, out: Bank, i: int) -> None:
    if field.delegate:
        field.forgetful |= slot >= field.records
        _ask(field, jobs.EVALUATE, slot, t, h, z[0], out[i])
        return
    d = field.states
    _run(field, 0, slot, t, z, field.values)
    for column in range(d):
        out[i, column] = h * field.values[column]
    for lane in range(1, field.lanes):
        for column in range(d):
            out[i, lane * d + column] = 0.0
        for entry in range(field.job_start[1]):
            out[i, lane * d + field.entries[entry, 0]] += h * _push(field, slot, entry, lane, z)


def pull(field: ModelField, slot: int, h: float, lam: Bank, i: int, lam_z: Bank) -> None:
    for number in range(lam_z.size):
        lam_z.flat[number] = 0.0
    if field.delegate:
        _ask(field, jobs.PULL, slot, 0.0, h, lam[i], lam_z[0])
    for entry in range(field.job_start[1]):
        for lane in range(2):
            column = lane * field.states + field.entries[entry, 0]
            _pull(field, slot, entry, lane, h * lam[i, column], lam_z)


def linearise(field: ModelField, wanted: bool) -> None:
    field.linearising = wanted or field.differentiating


def derivative(field: ModelField, slot: int, entry: int) -> float:
    return field.tape[slot, entry]


def leverage(field: ModelField, p: int) -> float:
    return 1.0 / abs(field.params[p]) if field.params[p] else 0.0


def lane_leverage(field: ModelField, lane: int) -> float:
    total = 0.0
    for p in range(field.groups):
        total += abs(field.seeds[lane - 1, p]) * field.leverage(p)
    return total


def repeat(field: ModelField, begin: bool) -> None:
    """A repeated step overwrites its own slots, so there is nothing to do."""


def when(field: ModelField, slot: int, j: int, t: float, z: Bank) -> float:
    if field.delegate:
        return t - field.params[j]
    _run(field, 1 + j, slot, t, z, field.values)
    return field.values[0]


def drift(
    field: ModelField, slot: int, j: int, z: Bank, out: Bank, i: int, slope: Bank, r: int
) -> None:
    for lane in range(1, field.lanes):
        _nudge(field, lane, _push_time(field, slot, j, lane, z), out, i, slope, r)


def undrift(
    field: ModelField, slot: int, j: int, lam: Bank, i: int, slope: Bank, r: int, lam_z: Bank
) -> None:
    for lane in range(2):
        _pull_time(field, slot, j, lane, _product(field, lane, lam, i, slope, r), lam_z)


def mark(field: ModelField, k: int, slot: int, j: int, by_time: float, z: Bank) -> None:
    for lane in range(1, field.lanes):
        field.shifts[k, lane] = by_time * _push_time(field, slot, j, lane, z)


def unmark(field: ModelField, k: int, slot: int, j: int, by_time: float, lam_z: Bank) -> None:
    for lane in range(2):
        _pull_time(field, slot, j, lane, by_time * field.shifts[k, lane], lam_z)


def inherit(field: ModelField, k: int, parent: int, factor: float) -> None:
    for lane in range(1, field.lanes):
        field.shifts[k, lane] += factor * field.shifts[parent, lane]


def uninherit(field: ModelField, k: int, parent: int, factor: float) -> None:
    for lane in range(2):
        field.shifts[parent, lane] += factor * field.shifts[k, lane]


def displace(field: ModelField, k: int, out: Bank, i: int, slope: Bank, r: int) -> None:
    for lane in range(1, field.lanes):
        _nudge(field, lane, field.shifts[k, lane], out, i, slope, r)


def undisplace(field: ModelField, k: int, lam: Bank, i: int, slope: Bank, r: int) -> None:
    for lane in range(2):
        field.shifts[k, lane] += _product(field, lane, lam, i, slope, r)


def seed_shift(field: ModelField, k: int, lam: float) -> None:
    field.shifts[k, 0] = lam
    field.shifts[k, 1] = 0.0


def integrate(
    field: ModelField, j: int, slot: int, n: int, newest: int, t: float, c: float
) -> None:
    call_routine(field.integrals[j, 0], (field.integrals[j, 1], 0, slot, n, newest, t, c))


def unintegrate(field: ModelField, j: int, slot: int) -> None:
    call_routine(field.integrals[j, 0], (field.integrals[j, 1], 1, slot, 0, 0, 0.0, 0.0))


def switch(field: ModelField, n: int) -> None:
    """An equation's switches are lookups, so this and the next two have nothing to do."""


def unswitch(field: ModelField, n: int) -> None:
    pass


def first_switch(field: ModelField, n: int, end: float, accurate: bool) -> float:
    return end


def read_gauges(field: ModelField, t: float, z: Bank, values: Floats) -> None:
    if field.delegate:
        _ask(field, jobs.READ_GAUGES, SCRATCH_SLOT, t, 0.0, z[0], values)
    else:
        _run(field, field.gauge_job, SCRATCH_SLOT, t, z, values)


def restart(field: ModelField, unit: Floats) -> None:
    if field.delegate:
        _ask(field, jobs.RESTART, SCRATCH_SLOT, 0.0, 0.0, unit, unit)
    for p in range(field.groups):
        field.gradient[0, p] = 0.0
        field.gradient[1, p] = 0.0
        unit[p] = 1.0 / max(abs(field.params[p]), 1.0)


def measure(field: ModelField, size: Floats, error: Floats) -> None:
    if field.delegate:
        _ask(field, jobs.MEASURE, SCRATCH_SLOT, 0.0, 0.0, field.params, field.gradient[0])
    for p in range(field.groups):
        size[p] = abs(field.gradient[0, p])
        error[p] = abs(field.gradient[1, p])
