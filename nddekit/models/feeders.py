"""Which lookups can move which others with no further delay; see `engine.causes`."""

import sympy

from nddekit.engine.causes import FEEDER_BITS

from .lowering import PARAMETER_ROW, STATE, Lowered, T
from .tracing import symbols_in


def feeders(lowered: Lowered) -> list[int]:
    """For each lookup, a bit for each of its feeders."""
    lookups = lowered.lookups
    if len(lookups) > FEEDER_BITS or all(lookup.source == STATE for lookup in lookups):
        return [0] * len(lookups)
    found = []
    for row, lookup in enumerate(lookups, start=1):
        columns = [column for own, column in lowered.places.values() if own == row]
        rates = [lowered.rhs[column] for column in columns] if lookup.source == STATE else []
        found.append(_reaching(lowered, [lookup.time] if lookup.switch else rates))
    return found


def _reaching(lowered: Lowered, waiting: list[sympy.Expr]) -> int:
    """A bit for each lookup that these expressions hold, or that the rates of their states do."""
    lookups = lowered.lookups
    bits = 0
    met = {T}
    while waiting:
        for place in symbols_in(waiting.pop()) - met:
            met.add(place)
            row, column = lowered.places[place]
            if row == 0:
                waiting.append(lowered.rhs[column])
            elif row in lowered.integrands:  # whose breakpoints are those of its landmarks
                bits |= sum(1 << j for j, lookup in enumerate(lookups) if lookup.blur)
                waiting += lowered.rhs if _reads_present(lowered, row) else []
            elif row != PARAMETER_ROW:
                bits |= 1 << (row - 1)
                waiting.append(lookups[row - 1].time)
    return bits


def _reads_present(lowered: Lowered, row: int) -> bool:
    """Whether the distributed delay in this row of z reaches up to the lag 0."""
    term = lowered.integrands[row].first
    now = lowered.traced.t
    return any(now in call.args for lag in term.delays for call in term.readings(lag))
