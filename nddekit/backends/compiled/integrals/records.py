"""The memory of the two methods. It is declared apart from them, as they import Numba."""

from nddekit.engine.primitives import Bank, Floats, Ints, sized

from ..memory import CompiledWork

NOTES = 4  # numbers that the quadrature keeps of an evaluation, besides the integrand's parameters

ORDER = 20  # the terms of a gamma kernel's Taylor series, and so the moments of a cell
VALUE, BY_SHAPE, BY_MEAN, PARTS = range(4)  # a kernel and its derivatives
NODES = 8  # at which a convolution reads its body in one stretch
# What is kept of one evaluation of a convolution
MARCH, STEP, FRACTION, WIDTH, HEAD, SHAPE, MEAN, NEWEST, HORIZON, MASS, KEPT = range(11)


class Quadrature:
    """One evaluation of an integral."""

    solve: int  # the address of the solve's work
    lookup: int
    job: int
    endless: int  # the first parameter is then the kernel's shape
    kept: Floats = sized(0, 0)  # for each slot of the solve: its notes, and the parameters

    backward: int
    n: int  # these three are the arguments of `look_up`
    newest: int
    fraction: float
    lean: float  # how far the integrand's t was moved; see `crossings.switch_lean`
    at_pole: int  # see `routines.meets_pole`
    switching: int  # whether the integrand has a switch
    probing: int  # whether the evaluation may serve to find a crossing
    tolerance: float
    oldest: float  # the earliest time that was read beyond its source

    node: Bank = sized(1, "row")  # the integrand at one v
    leap: Bank = sized(1, "row")  # its jump at a breakpoint, over the speed of the lookup
    panel: Bank = sized(1, "row")  # the integral over one panel
    misfit: Floats = sized("states")  # that, less the integral by the coarser rule
    magnitude: Floats = sized("states")  # the integral of |g| over the panel
    slope: Floats = sized("states")  # how g changes as the past is shifted; see `watch_slope`
    slope_misfit: Floats = sized("states")
    slope_magnitude: Floats = sized("states")
    gathered: Floats = sized("states")  # the magnitude of the panels before it
    scale: Floats = sized("states")  # against which a panel's error is judged
    passed: Ints = sized("lookups")  # the piece or segment that each was in at the node before
    stray: float  # a node at which some lookup was outside its segment, or NaN


class IntegralWork(CompiledWork):
    quadrature: Quadrature


class GammaKernel:
    """A gamma kernel, and its series about one lag; see `gamma`."""

    shape: float
    mean: float
    parts: int  # how many of VALUE, BY_SHAPE and BY_MEAN are wanted
    nearest: float  # the lag below which the kernel is negligible

    rtol: float  # for which, with the shape and the next, the three after were worked out
    jumpy: int  # whether the past has jumps whose times need derivatives
    tolerance: float
    spread: float
    convergence: float  # the ratio by which the terms of a series must fall

    series: Floats = sized(PARTS, ORDER)
    weights: Floats = sized(PARTS, NODES)  # of the nodes of a stretch
    moments: Floats = sized(PARTS, NODES)
    spare: Floats = sized(NODES)


class Body:
    """What a convolution averages; see `bodies`. An *entry* is one lane of one of its columns."""

    job: int  # of the model's function
    landmark: int  # the lookup that reads the source at the lag 0, or NO_LOOKUP for x(t)
    source: int
    linear: int  # whether g is the source itself
    columns: int
    place: Ints = sized("any entries")  # where each entry stands in a row

    z: Bank = sized("x and lookups", "row")
    values: Floats = sized(NODES, "entries")
    response: Floats = sized("columns")  # how much g changes as the source changes by its own size
    spare: Bank = sized(1, "row")
    leap: Bank = sized(1, "row")
    withheld: Bank = sized(1, "row")  # as in `Lookups`

    lam: Floats = sized("sweep entries")
    lam_z: Bank = sized("x and lookups", "sweep row")
    lam_leap: Bank = sized(1, "sweep row")


class Cells:
    """The moments of a body's past; see `cells`."""

    first: int  # the source's first piece
    march: int  # in which the cells were made
    count: int  # of the pieces that they hold

    moments: Floats = sized("cells", "entries", ORDER)
    peak: Floats = sized("pieces", "columns")  # the largest |g|, up to the end of each piece
    lam: Floats = sized("swept cells", "sweep entries", ORDER)
    pending: Ints = sized("swept cells")  # whether a cell has λ to pass on
    spare: Floats = sized(ORDER)


class Convolution:
    """One evaluation of a convolution."""

    solve: int  # the address of the solve's work
    lookup: int

    backward: int
    start: float  # the source's time at the lag 0, at the start of the step
    elapsed: float  # since then. They are kept apart, as a step may be as short as their rounding
    width: float  # of the step
    entering: int  # a piece whose jump reaches the lag 0 at the start of the step, or NO_PIECE
    horizon: float  # the lag at which the tail was cut

    # Sums over the past, for each part of the kernel. The last column is the kernel's own mass.
    sums: Floats = sized("slots", PARTS, "entries and mass")
    shelf: int  # the sums that are being added to
    magnitude: Floats = sized("entries and mass")

    kept: Floats = sized("slots", KEPT)
    slopes: Floats = sized("slots", PARTS, "columns")  # of the result


class ConvolutionWork:
    kernel: GammaKernel
    body: Body
    cells: Cells
    convolution: Convolution
