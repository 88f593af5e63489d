"""The sums of a convolution, gathered on a walk back from the lag 0.

The walk takes the largest of the `cells` over which the kernel is one power series. Where even one
piece is too much, it takes that piece in stretches; see `bodies` and `gamma`. Cells grow with the
lag, so a walk takes about ten, however many steps they hold.

Throughout, `w` is the solve's work and `c` is the convolution's.
"""

import math

from nddekit.engine.outcome import NO_LOOKUP

from ..jit import inlined, shared
from ..memory import CompiledWork
from .bodies import NO_BREAK, PLACES, break_at, read_leap, read_stretch, unread_leap, unread_node
from .cells import index_of, largest_size
from .gamma import (
    converges,
    expand,
    height,
    series_moment,
    weigh,
    weigh_point,
)
from .records import (
    MARCH,
    NODES,
    ORDER,
    VALUE,
    ConvolutionWork,
)
from .routines import LONGER_TAIL, report_reach, softened_power

POINT = 0.01  # of a piece: the stretch from which a slope is found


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
