"""A gamma kernel's average, ∫ κ(s) g(x(t - dead - s)) ds / ∫ κ(s) ds, and its transpose.

This file keeps track of the evaluations, and divides the sums that `walk` gathers.

Throughout, `w` is the solve's work and `c` is the convolution's.
"""

from nddekit.engine.lookups import piece_at
from nddekit.engine.mesh import NO_PIECE, locate
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.primitives import LAG_SLOT

from ..jit import inlined, shared
from ..memory import CompiledWork
from ..numba_internals import reader_of, work_at
from .bodies import NO_BREAK, break_at
from .cells import extend, unextend
from .gamma import (
    is_proper,
    set_kernel,
)
from .records import (
    BY_SHAPE,
    FRACTION,
    HEAD,
    HORIZON,
    MASS,
    MEAN,
    NEWEST,
    PARTS,
    SHAPE,
    STEP,
    VALUE,
    WIDTH,
    ConvolutionWork,
)
from .routines import meets_pole, rtol_of
from .walk import dead_time, entries_of, lag_of, mass_entry, take_piece, take_point, walk

HEAD_SHELF = LAG_SLOT  # which no evaluation has

convolution_at = reader_of(ConvolutionWork)


@shared
def resume(w: CompiledWork, c: ConvolutionWork, slot: int) -> None:
    """Take up an evaluation from what is kept of it."""
    convolution = c.convolution
    kept = convolution.kept[slot]
    n = int(kept[STEP])
    set_kernel(
        c.kernel, kept[SHAPE], kept[MEAN], rtol_of(w), w.jumps.lasting & w.field.differentiating
    )
    convolution.width = kept[WIDTH]
    convolution.start = w.mesh.left[n] - dead_time(w, c)
    convolution.elapsed = kept[FRACTION] * kept[WIDTH]
    convolution.horizon = kept[HORIZON]
    convolution.entering = NO_PIECE
    if meets_pole(w, c.kernel.shape, n, slot):
        convolution.entering = entering_piece(w, c, n, int(kept[HEAD]))


@shared
def entering_piece(w: CompiledWork, c: ConvolutionWork, n: int, head: int) -> int:
    """The piece whose jump may be at the lag 0 at the start of step n, or NO_PIECE."""
    if c.body.landmark == NO_LOOKUP:
        return n
    for piece in range(head, c.cells.first, -1):
        if c.convolution.start - w.mesh.left[piece] > w.mesh.resolution:
            break
        if break_at(w, c.body, piece) != NO_BREAK:
            return piece
    return NO_PIECE


@shared
def take_all(w: CompiledWork, c: ConvolutionWork, slot: int, repeated: bool) -> None:
    """Take the head, which is the piece at the lag 0, and then the older ones.

    A step that looks into itself repeats its stages, in which only the head has changed.
    """
    convolution = c.convolution
    kept = convolution.kept[slot]
    head = int(kept[HEAD])
    near = c.kernel.nearest
    convolution.shelf = HEAD_SHELF
    read = min(head, int(kept[NEWEST]))
    if c.kernel.mean == 0:
        take_point(w, c, read)
        return
    whole = take_piece(w, c, head, read, near)
    if repeated:
        return
    convolution.shelf = slot
    if whole:
        piece = head - 1
        if near > max(lag_of(w, c, head), 0.0) and piece > c.cells.first:
            time = convolution.start + convolution.elapsed - near
            piece = locate(w.mesh, time, c.cells.first, piece, piece)
        walk(w, c, piece, max(near, lag_of(w, c, head)))
    kept[HORIZON] = convolution.horizon


@shared
def note(w: CompiledWork, c: ConvolutionWork, slot: int, n: int, t: float, u: float) -> bool:
    """Keep what defines an evaluation. Say if the slot's last one was the same.

    The jobs after the body's give the shape and the mean, as if they were the times of lookups.
    """
    convolution = c.convolution
    shape = w.field.when(slot, c.body.job, t, w.step.z)
    mean = w.field.when(slot, c.body.job + 1, t, w.step.z)
    head = n
    if c.body.landmark != NO_LOOKUP:
        head = piece_at(w, c.body.landmark, t - dead_time(w, c), n)
    notes = float(w.mesh.marches), float(n), u, w.mesh.width[n], float(head), shape, mean
    same = True
    for i in range(len(notes)):
        same &= convolution.kept[slot, i] == notes[i]
        convolution.kept[slot, i] = notes[i]
    return same


@shared
def average(w: CompiledWork, c: ConvolutionWork, slot: int, repeated: bool) -> None:
    """Fill the convolution's row of z."""
    convolution = c.convolution
    body = c.body
    sums = convolution.sums[HEAD_SHELF]
    row = 1 + convolution.lookup
    c.kernel.parts = PARTS if w.field.differentiating else 1
    w.rows.clear(convolution.magnitude)
    w.rows.clear(sums)
    if not repeated:
        w.rows.clear(convolution.sums[slot])
    if is_proper(c.kernel):  # or else the average is 0 / 0
        take_all(w, c, slot, repeated)
    for part in range(c.kernel.parts):
        w.rows.add(sums, part, 1.0, convolution.sums[slot], part)
    mass = sums[VALUE, mass_entry(c)]
    convolution.kept[slot, MASS] = mass
    for entry in range(entries_of(c, VALUE)):
        w.step.z[row, body.place[entry]] = sums[VALUE, entry] / mass
    for part in range(BY_SHAPE, c.kernel.parts):
        for i in range(body.columns):
            slope = sums[part, i] - sums[part, mass_entry(c)] * w.step.z[row, body.place[i]]
            convolution.slopes[slot, part, i] = slope / mass
        if w.field.carrying:
            lookup = unpack_slope(c, slot, part)
            w.field.drift(slot, lookup, w.step.z, w.step.z, row, body.spare, 0)


@shared
def unaverage(w: CompiledWork, c: ConvolutionWork, slot: int) -> None:
    """Transpose `average`."""
    convolution = c.convolution
    lam_z = w.sweep.lam_z
    row = 1 + convolution.lookup
    for part in range(BY_SHAPE, PARTS):
        w.field.undrift(slot, unpack_slope(c, slot, part), lam_z, row, c.body.spare, 0, lam_z)
    for entry in range(len(c.body.lam)):
        c.body.lam[entry] = lam_z[row, c.body.place[entry]] / convolution.kept[slot, MASS]
    c.kernel.parts = 1
    take_all(w, c, slot, False)
    unextend(w, c.cells, c.body, int(convolution.kept[slot, STEP]))


@inlined
def unpack_slope(c: ConvolutionWork, slot: int, part: int) -> int:
    """Put the derivative in the shape or mean in `Body.spare`. Return its lookup; see `note`."""
    for i in range(c.body.columns):
        c.body.spare[0, c.body.place[i]] = c.convolution.slopes[slot, part, i]
    return c.body.job + part - BY_SHAPE


def convolve(
    address: int, backward: int, slot: int, n: int, newest: int, t: float, u: float
) -> None:
    """`Field.integrate`, or its transpose, for the convolution whose work is at the address."""
    c = convolution_at(address)
    w = work_at(c.convolution.solve)
    c.convolution.backward = backward
    if backward:
        resume(w, c, slot)
        unaverage(w, c, slot)
        return
    repeated = note(w, c, slot, n, t, u)
    c.convolution.kept[slot, NEWEST] = newest
    head = int(c.convolution.kept[slot, HEAD])
    extend(w, c.cells, c.body, head)
    resume(w, c, slot)
    average(w, c, slot, repeated)
    if head == n and lag_of(w, c, head) > c.kernel.nearest:
        w.step.overlaps = 1
