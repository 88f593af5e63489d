"""The mark that an unlocated jump leaves on adaptive steps.

Error control squeezes a step until the jump within it does no harm to x. So that step is short,
and its slope changes far faster than the slope of the step before. This costs no call of the field.
"""

from typing import Any

from nddekit.engine.mesh import TERMS, rates

SHORT = 0.1  # of the longest step so far
SUDDEN = 10  # times as fast


class Squeeze:
    """Picks out the few steps that are worth a search for a jump."""

    def __init__(self, w: Any) -> None:
        self.w = w
        self.longest = 0.0

    def suspicious(self, n: int) -> bool:
        """Take in a step that has passed the error test, and say whether it has the mark."""
        mesh = self.w.mesh
        self.longest = max(self.longest, mesh.width[n])
        if n == mesh.first or mesh.width[n] > SHORT * self.longest:
            return False
        return self._curvature(n) > SUDDEN * self._curvature(n - 1)

    def _curvature(self, n: int) -> float:
        w = self.w
        ends = zip(rates(w.mesh, n, 0.0), rates(w.mesh, n, 1.0), strict=True)
        change = tuple(last - first for first, last in ends)
        w.rows.mix(w.step.spare, 0, change, w.mesh.coef[n], TERMS)
        return float(w.rows.largest(w.step.spare, 1) / w.mesh.width[n])
