"""Arguments that a throw halts on an edge of their cells; see `nddekit.engine.halts`.

They are put a little beyond that edge. So whatever reads them a delay later sees them cross it
with a speed, from which the gradient follows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nddekit.engine.halts import HALTED, keep_landing, run_on
from nddekit.engine.lookups import hold
from nddekit.engine.mesh import resolution_at

from .locating import sliver
from .reading import Reading, numbers
from .throw import Throw

ROUNDING_UNITS = 16  # of a step: the least time by which to pass the edge
WIDENING = 4  # a margin that rounding has swallowed grows by this factor
MOST_WIDENINGS = 8


def land(w: Any, n: int, throw: Throw, read: Callable[[float], Reading]) -> None:
    """Mend the state, if the throw at the start of step n halts an entry. `read` probes piece n."""
    thrown = {key: throw.last.switches.get(key) for key in throw.due.entries}
    switches = {key: s for key, s in thrown.items() if s and not (s.clock or s.form.corner)}
    begun = throw.register.continued or n > w.mesh.first
    if not (switches and throw.jumped and begun):
        return

    def shortfall(reading: Reading) -> np.ndarray:
        """How far each entry is from its new cell. Inside, that is negative."""
        parts = []
        for key, switch in switches.items():
            g = numbers(reading.switches.get(key, switch).form.argument)
            low, high = switch.form.cells(numbers(switch.level))
            parts.append(np.maximum(low - g, g - high)[throw.due.entries[key]])
        return np.concatenate(parts)

    eps = torch.finfo(w.rows.dtype).eps
    step = max(w.mesh.width[n - 1], min(w.control.h, w.mesh.end - w.mesh.start))
    nudge = sliver(eps) * step
    short = shortfall(throw.last)

    def speeds(reading: Reading) -> np.ndarray:
        """How fast each entry moves into its cell, if x has that reading's slope."""
        hold(w, n)
        w.mesh.width[n] = nudge
        w.mesh.coef[n][1] = nudge * w.rows.row(reading.value.detach())
        return (short - shortfall(read(1.0))) / nudge

    before = speeds(throw.first)
    halted = abs(speeds(throw.last)) < HALTED * before
    if not halted.any():
        return

    w.step.new[0] = w.rows.row(throw.last.value.detach())
    w.step.error[0] = w.rows.row((throw.first.value - throw.last.value).detach())
    late = float((short[halted] / before[halted]).max())
    # A delayed reading must tell the crossing from the halt, even at the coarsest resolution.
    margin = max(ROUNDING_UNITS * eps * step, resolution_at(w.mesh, w.mesh.end))
    for _ in range(MOST_WIDENINGS):
        run_on(w, n, late + margin, False)
        margin *= WIDENING
        if (shortfall(read(0.0))[halted] < 0).all():
            run_on(w, n, late + margin, False)
            keep_landing(w, n, late + margin)
            return
