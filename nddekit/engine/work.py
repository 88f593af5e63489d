"""What one solve reads and writes, and the primitives that the loops are written in.

*Pieces.* Everything that can be looked up is one list of polynomials in θ = (s - left) / width:
first the measured inputs, then the history, then one piece for each step. Each input is a
*source*, and the history and steps together are the last source.

*Segments.* Breakpoints cut a source into smooth runs of pieces. The *level* of a breakpoint is
the lowest derivative that jumps there.

*Lookups.* Lookup j reads one source at the time α_j, which is t - lag_j unless it varies.

*Banks.* A bank is a stack of state-sized rows, and the primitives name a row by bank and index.
Rows can have further *lanes*: tangents in the forward loop, the error estimate in the sweep.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numba
from numba.extending import register_jitable

Floats = Annotated[Any, float, 1]
Ints = Annotated[Any, int, 1]
Bank = Annotated[Any, float, 2]
Banks = Annotated[Any, float, 3]

# Why a solve stopped. `nddekit.errors` puts these into words.
OK, FULL, INTERRUPTED, STEP_LIMIT, CRAWLING, STALLED, NOT_FINITE, IMPLICIT = range(8)
SLIDING, BAD_DELAY, FUTURE, OUTSIDE, UNRESOLVED = range(8, 13)

MEMORY = 8e9  # bytes that the steps of one solve may take
STRICT = 10.0  # see `Work.strict`
OPENING, SMOOTH = -1, 99  # levels of a source's first piece, and of a piece with no breakpoint
LAG_SLOT, SCRATCH_SLOT, FIRST_SLOT = range(3)  # a slot holds the record of one evaluation

# The engine allocates nothing, so it needs no reference counting, which would triple its time.
JIT: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
F = TypeVar("F", bound=Callable[..., Any])


def shared(function: F) -> F:
    """Mark plain Python that Numba compiles too."""
    return register_jitable(**JIT)(function)


def cached(function: F, signatures: Any, **options: Any) -> Any:
    """Compile a function now, or load it from Numba's cache on disk."""
    try:
        return numba.njit(signatures, cache=True, **JIT, **options)(function)
    except RuntimeError as error:
        error.add_note("If no folder is writable, set NUMBA_CACHE_DIR to one before Python starts.")
        raise


def inlined(function: F) -> F:
    """Like `shared`, for the innermost helpers."""
    return register_jitable(**JIT, forceinline=True)(function)


class Work:
    """The state of one solve. The compiled engine lays the same fields out as a C struct."""

    # The problem and the method
    start: float
    end: float
    stages: int
    order: int
    c: Floats
    a: Bank
    dense: Bank
    dense_t: Bank
    dt: float  # 0 for adaptive steps
    rtol: float
    atol: float
    noise: float  # a further absolute tolerance, as a fraction of `peak`
    max_step: float
    max_steps: int
    room: int  # steps that the arrays can hold
    tracking: int  # whether steps stop on breakpoints
    taped: int  # whether each step keeps its own slots, for the sweep
    forgetful: int  # whether the sweep must repeat a step to get its record back
    carrying: int  # whether derivatives travel forward with the values
    learning: int  # whether any α_j needs a gradient
    sloping: int  # whether `sample` gives x' in place of x
    min_passes: int  # of the iteration for a step that looks into itself

    # Lookups
    lookups: int
    source: Ints
    varying: Ints
    causal: Ints  # whether a negative lag is an error
    lag: Floats
    segment: Ints
    cursor: Ints
    lowest: Floats  # the range of α_j that keeps to its segment during this step
    highest: Floats
    origin: Floats  # α_j at the start, and the furthest it has been from there
    reach: Floats
    at: Floats  # by slot and lookup: α_j, and the piece that was read
    read: Ints

    # Sources, breakpoints and pieces
    sources: int
    opening: Ints
    earliest: Floats
    latest: Floats
    breaks: int
    given_breaks: int
    break_time: Floats
    break_piece: Ints
    break_level: Ints
    history: int  # the first piece of the history
    first: int  # the piece of the first step
    count: int  # one past the last piece
    left: Floats
    width: Floats
    coef: Banks
    rough: Ints  # whether the step starts on a breakpoint
    implicit: Ints  # whether the step looks into itself
    kicks: int  # jumps of f that move with α_j: the step, the lookup, and Δf / α_j'
    kick_piece: Ints
    kick_lookup: Ints
    kick: Bank
    stops: int  # further times to stop on: the user's, or those of a refined mesh
    stop: Floats
    pinned: Ints  # whether a refined solve goes on from this stop with the state in `pin`
    pin: Bank

    # One step
    initial: Bank
    k: Bank  # x, then h times each stage
    z: Bank  # the arguments of f: x, then each looked-up value
    ahead: Bank  # the new state, and f there
    spare: Bank
    resolution: float  # times closer than this are the same time
    depth: int
    shortest: float
    any_varying: int
    settling: int
    replaying: int
    overlaps: int
    strayed: int  # a lookup that left its segment, or -1, and on which side
    heading: int
    outside: int
    event: int  # the lookup that is about to cross a breakpoint, and dα/dt there
    speed: float
    direction: int
    next_stop: int
    cut_short: int  # whether the step ends early, on a breakpoint or a stop
    idle: int  # crossings since the last step
    rejected: float  # error / h² of the last try at this step, or 0
    paced: int  # steps since `pace_time`
    pace_time: float
    # A population can fall to 1e-50 and recover, so a positive value keeps STRICT times rtol below
    # the absolute tolerance. That ends when this counts down to 0, as errors prove to be rounding.
    strict: int
    peak: float  # the largest |x| so far

    # The sweep: cotangents of coef, k and z
    bar: Banks
    kbar: Bank
    zbar: Bank
    costate: Bank  # of the step's new state, and of its last stage where the next step reused it
    cornered: int  # whether f has corners that the steps do not stop on, as ReLU has
    tracing: int
    trace: Bank
    groups: int  # of gradient entries: first the parameters', then the state's
    state_group: int
    size: Floats
    slip: Floats
    unit: Floats
    summit: Floats
    allowed: Floats
    slipped: Floats  # by piece and group

    rounds: int  # of refinement so far
    last_error: float
    slack: float  # the gradient's tolerance over rtol

    # The outcome
    status: int
    culprit: int
    time: float
    evaluations: int
    halt: int  # set from another thread to interrupt

    def mix(self, out: Bank, i: int, weights: Any, bank: Bank, n: int) -> None:
        """out[i] = Σ weights[r] bank[r], over r < n."""
        raise NotImplementedError

    def unmix(self, bank: Bank, n: int, weights: Any, rows: Bank, i: int) -> None:
        """bank[r] += weights[r] rows[i], for r < n: the transpose of `mix`."""
        raise NotImplementedError

    def product(self, out: Bank, matrix: Bank, bank: Bank) -> None:
        """out = matrix @ bank."""
        raise NotImplementedError

    def put(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        """out[i] = factor bank[r]."""
        raise NotImplementedError

    def add(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        """out[i] += factor bank[r]."""
        raise NotImplementedError

    def clear(self, bank: Bank) -> None:
        """bank = 0."""
        raise NotImplementedError

    def forget(self, piece: int) -> None:
        """bar[piece] = 0."""
        raise NotImplementedError

    def largest(self, bank: Bank, n: int) -> float:
        """The largest magnitude in the first n rows' first lane; not finite if an entry is not."""
        raise NotImplementedError

    def norm(self, bank: Bank, i: int) -> float:
        """The largest entry of bank[i], each in units of its tolerance for this step."""
        raise NotImplementedError

    def when(self, slot: int, j: int, t: float) -> float:
        """α_j(t, z), recorded in the slot."""
        raise NotImplementedError

    def field(self, slot: int, t: float, h: float, out: Bank, i: int) -> None:
        """out[i] = h f(t, z), recorded in the slot."""
        raise NotImplementedError

    def drift(self, slot: int, j: int, out: Bank, i: int, bank: Bank, r: int) -> None:
        """Give out[i] the derivative bank[r] δα_j, and leave its value."""
        raise NotImplementedError

    def unfield(self, slot: int, h: float, i: int) -> None:
        """Transpose `field`: set zbar from kbar[i], and add to the gradient."""
        raise NotImplementedError

    def undrift(self, slot: int, j: int, rows: Bank, i: int, bank: Bank, r: int) -> None:
        """Transpose `drift`: α_j has the cotangent <rows[i], bank[r]>."""
        raise NotImplementedError

    def inject(self, n: int) -> None:
        """Seed kbar's second lane with the cotangent of step n's error estimate."""
        raise NotImplementedError

    def measure(self) -> None:
        """Set size and slip: for each group, the magnitudes of the gradient and of its error."""
        raise NotImplementedError

    def restart(self) -> None:
        """Zero the gradient before a sweep."""
        raise NotImplementedError
