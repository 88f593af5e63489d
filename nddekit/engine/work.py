"""All that one solve reads and writes, as small records that each file declares for itself."""

from .accuracy import Accuracy
from .control import Control, Stops
from .crossings import Crossing
from .fading import Fading
from .fast_states import FastStates
from .impulses import Train
from .jumps import Jumps
from .lookups import Lookups
from .mesh import TERMS, Breaks, Mesh
from .methods import Method
from .newton import Newton
from .onsets import Onsets
from .outcome import Outcome
from .primitives import FIRST_SLOT, Field, Rows
from .resolution import Gauges
from .rest import Rest
from .settings import Options
from .step import Step
from .stiffness import Stiffness
from .sweep import Sweep
from .tolerance import Tolerance

MEMORY = 8e9  # bytes that the steps of one solve may take


class Work:
    """The state of one solve."""

    rows: Rows
    field: Field
    method: Method
    options: Options

    mesh: Mesh
    breaks: Breaks
    lookups: Lookups
    crossing: Crossing
    rest: Rest
    jumps: Jumps
    onsets: Onsets
    train: Train

    step: Step
    control: Control
    stops: Stops
    tolerance: Tolerance
    fading: Fading
    gauges: Gauges
    stiffness: Stiffness
    newton: Newton

    sweep: Sweep
    accuracy: Accuracy
    fast: FastStates
    outcome: Outcome


def sizes(
    method: Method,
    states: int,
    lanes: int,
    lookups: int,
    gauges: int,
    groups: int,
    pieces: int,
    taped: bool,
) -> dict[str, int]:
    """The sizes that the records' shapes name. With no sweep to come, the sweep's are empty."""
    return {
        "states": states,
        "lanes": lanes,
        "any lanes": max(lanes, 2),
        "row": states * lanes,
        "sweep row": states * 2,
        "terms": TERMS,
        "stages": method.stages,
        "x and stages": 1 + method.stages,
        "x and lookups": 1 + lookups,
        "lookups": max(lookups, 1),
        "sources": pieces,  # each has a piece at least
        "gauges": gauges,
        "groups": groups + states,
        "pieces": pieces,
        "swept pieces": pieces * taped,
        "slots": FIRST_SLOT + (method.stages + 2) * (pieces if taped else 1),  # two for each jump
    }
