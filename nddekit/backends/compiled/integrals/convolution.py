"""A gamma kernel's average, ∫ κ(s) g(x(t - dead - s)) ds / ∫ κ(s) ds, and its transpose.

It walks back from the lag 0, and takes the largest of the `cells` over which the kernel is one
power series. Where even one piece is too much, it takes that piece in stretches; see `bodies` and
`gamma`. Cells grow with the lag, so a walk takes about ten, however many steps they hold.

Throughout, `w` is the solve's work and `c` is the convolution's.
"""

import math

from nddekit.engine.lookups import piece_at
from nddekit.engine.mesh import NO_PIECE, locate
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.primitives import LAG_SLOT

from ..jit import inlined, shared
from ..memory import CompiledWork
from ..numba_internals import reader_of, work_at
from .bodies import NO_BREAK, PLACES, break_at, read_leap, read_stretch, unread_leap, unread_node
from .cells import extend, index_of, largest_size, unextend
from .gamma import (
    converges,
    expand,
    height,
    is_proper,
    series_moment,
    set_kernel,
    weigh,
    weigh_point,
)
from .records import (
    BY_SHAPE,
    FRACTION,
    HEAD,
    HORIZON,
    MARCH,
    MASS,
    MEAN,
    NEWEST,
    NODES,
    ORDER,
    PARTS,
    SHAPE,
    STEP,
    VALUE,
    WIDTH,
    ConvolutionWork,
)
from .routines import LONGER_TAIL, meets_pole, report_reach, rtol_of, softened_power

POINT = 0.01  # of a piece: the stretch from which a slope is found
HEAD_SHELF = LAG_SLOT  # which no evaluation has

convolution_at = reader_of(ConvolutionWork)


@inlined
def lag_of(w: CompiledWork, c: ConvolutionWork, piece: int) -> float:
    """The lag at which a piece starts."""
    return (c.convolution.start - w.mesh.left[piece]) + c.convolution.elapsed


@shared
def walk(w: CompiledWork, c: ConvolutionWork, piece: int, near: float) -> None:
    """Take the past from the lag `near`, which lies in this piece, until the rest is negligible."""
    while piece >= c.cells.first:
        if not tail_matters(w, c, piece, near):
            return
        size = largest_size(c.cells, piece + 1)
        while size and not fits(w, c, piece + 1, size):
            size //= 2
        if size:
            take_cell(w, c, piece + 1, size)
        elif not take_piece(w, c, piece, piece, near):
            return
        piece -= max(size, 1)
        near = max(near, lag_of(w, c, piece + 1))
    take_first_value(w, c, near)


@inlined
def tail_matters(w: CompiledWork, c: ConvolutionWork, piece: int, lag: float) -> bool:
    """Whether to go on beyond a lag in this piece. The sweep stops where the forward walk did."""
    if c.convolution.backward:
        return lag < c.convolution.horizon
    c.convolution.horizon = lag
    return lag < c.kernel.mean * (1 + c.kernel.spread / 2) or tail_is_heavy(w, c, piece, lag)


@shared
def tail_is_heavy(w: CompiledWork, c: ConvolutionWork, piece: int, lag: float) -> bool:
    """Whether the kernel's tail counts, or the past was so much larger that it makes up for it."""
    kernel = c.kernel
    tail = height(kernel, lag) / (kernel.shape * (lag / kernel.mean - 1) * kernel.tolerance)
    summed = min(piece, c.cells.first + c.cells.count - 1)
    for i in range(c.body.columns):
        peak = c.cells.peak[summed, i] if summed >= c.cells.first else 0.0
        if piece > summed:  # the head, of which a stretch has just been read
            peak = max(peak, abs(c.body.values[0, i]))
        if tail * peak > c.convolution.magnitude[i]:
            return True
    return tail > c.convolution.magnitude[mass_entry(c)]


@inlined
def fits(w: CompiledWork, c: ConvolutionWork, end: int, size: int) -> bool:
    """Whether a cell can be taken whole."""
    radius = (w.mesh.left[end] - w.mesh.left[end - size]) / 2
    entered = end - size <= c.convolution.entering < end
    return converges(c.kernel, lag_of(w, c, end) + radius, radius) and not entered


@shared
def take_cell(w: CompiledWork, c: ConvolutionWork, end: int, size: int) -> None:
    """Add a cell's share to the sums, or in a sweep do the transpose of that."""
    convolution = c.convolution
    cells = c.cells
    body = c.body
    series = c.kernel.series
    radius = (w.mesh.left[end] - w.mesh.left[end - size]) / 2
    expand(c.kernel, lag_of(w, c, end) + radius, radius)
    cell = index_of(cells, end, size)
    if convolution.backward:
        cells.pending[cell] = 1
        for entry in range(len(body.lam)):
            lam = body.lam[entry]
            for n in range(ORDER):
                cells.lam[cell, entry, n] += lam * series[VALUE, n]
        return
    for part in range(c.kernel.parts):
        gather(c, part, mass_entry(c), 2 * radius * series_moment(c.kernel, part, 0))
        for entry in range(entries_of(c, part)):
            share = 0.0
            for n in range(ORDER):
                share += series[part, n] * cells.moments[cell, entry, n]
            gather(c, part, entry, share)


@inlined
def mass_entry(c: ConvolutionWork) -> int:
    """Where the sums have the kernel's own integral."""
    return c.cells.moments.shape[1]


@inlined
def entries_of(c: ConvolutionWork, part: int) -> int:
    """The kernel's derivatives meet only the first lane."""
    return c.cells.moments.shape[1] if part == VALUE else c.body.columns


@inlined
def gather(c: ConvolutionWork, part: int, entry: int, share: float) -> None:
    """Add to one of the sums."""
    c.convolution.sums[c.convolution.shelf, part, entry] += share
    if part == VALUE:
        c.convolution.magnitude[entry] += abs(share)


@shared
def take_piece(w: CompiledWork, c: ConvolutionWork, piece: int, read: int, near: float) -> bool:
    """Take a piece's time from the lag `near` on, with the polynomial of the piece `read`.

    Say if that came to its start.
    """
    far = lag_of(w, c, piece)
    while near < far:
        near = take_stretch(w, c, read, near, far, w.mesh.width[read])
        if near < far and not tail_matters(w, c, read, near):
            return False
    if w.field.differentiating and read == piece:
        take_leap(w, c, piece)
    return True


@shared
def take_stretch(
    w: CompiledWork, c: ConvolutionWork, piece: int, near: float, far: float, width: float
) -> float:
    """Take a piece from the lag `near`, as far towards `far` as need be. Return that lag."""
    kernel = c.kernel
    far = min(far, max(kernel.mean * (1 + kernel.spread), near + kernel.mean * kernel.spread / 2))
    while True:
        middle = (lag_of(w, c, piece) - (near + far) / 2) / width
        half = (far - near) / 2 / width
        needless = c.convolution.backward and c.body.linear
        if needless or read_stretch(w, c.body, piece, middle, half):
            break
        far = (near + far) / 2
    weigh(c.kernel, near, far)
    take_nodes(w, c, piece, middle, half)
    return far


@shared
def take_nodes(w: CompiledWork, c: ConvolutionWork, piece: int, middle: float, half: float) -> None:
    """Add a stretch's values with the kernel's weights, or in a sweep do the transpose of that."""
    weights = c.kernel.weights
    if c.convolution.backward:
        for node in range(NODES):
            unread_node(w, c.body, piece, middle + half * PLACES[node], weights[VALUE, node])
        return
    for part in range(c.kernel.parts):
        gather(c, part, mass_entry(c), c.kernel.moments[part, 0])
        for entry in range(entries_of(c, part)):
            share = 0.0
            for node in range(NODES):
                share += weights[part, node] * c.body.values[node, entry]
            gather(c, part, entry, share)


@shared
def take_point(w: CompiledWork, c: ConvolutionWork, piece: int) -> None:
    """Take a piece at the lag 0 alone, for a kernel whose mean is 0."""
    u = lag_of(w, c, piece) / w.mesh.width[piece]
    read_stretch(w, c.body, piece, u, POINT)
    weigh_point(c.kernel, POINT * w.mesh.width[piece])
    take_nodes(w, c, piece, u, POINT)


@shared
def take_leap(w: CompiledWork, c: ConvolutionWork, piece: int) -> None:
    """Take the movement of a jump at the start of a piece, if it has one."""
    crossed = break_at(w, c.body, piece)
    if crossed == NO_BREAK:
        return
    weight = leap_weight(w, c, piece)
    if c.convolution.backward:
        unread_leap(w, c.body, piece, crossed, weight)
        return
    read_leap(w, c.body, piece, crossed)
    for entry in range(c.body.columns, entries_of(c, VALUE)):
        gather(c, VALUE, entry, weight * c.body.values[0, entry])


@shared
def leap_weight(w: CompiledWork, c: ConvolutionWork, piece: int) -> float:
    """κ at the start of a piece, which weighs the movement of a jump there."""
    kernel = c.kernel
    if piece != c.convolution.entering:
        lag = lag_of(w, c, piece)
        return height(kernel, lag) / lag if lag > 0 else 0.0
    h = c.convolution.width
    u = c.convolution.elapsed / h
    smooth = math.exp(kernel.shape * (math.log(h / kernel.mean) + 1 - u * h / kernel.mean)) / h
    return smooth * softened_power(w, kernel.shape, u)


@shared
def take_first_value(w: CompiledWork, c: ConvolutionWork, near: float) -> None:
    """Before its first piece a source keeps its first value, unless it is yet to be sampled."""
    first = c.cells.first
    sampled = w.breaks.earliest[c.body.source] > -math.inf
    if sampled and not c.convolution.backward and tail_matters(w, c, first, near):
        lag = max(c.kernel.mean * (1 + c.kernel.spread), LONGER_TAIL * near)
        report_reach(w, c.convolution.lookup, dead_time(w, c) + lag)
        c.convolution.kept[c.convolution.shelf, MARCH] = math.nan  # so that a repeat says it too
    while tail_matters(w, c, first, near):
        near = take_stretch(w, c, first, near, math.inf, math.inf)


@inlined
def dead_time(w: CompiledWork, c: ConvolutionWork) -> float:
    """What is added to every lag."""
    return 0.0 if c.body.landmark == NO_LOOKUP else w.lookups.lag[c.body.landmark]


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
