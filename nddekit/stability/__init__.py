"""What a delay does to stability, for an equation or the result of a fit."""

from .diagram import Diagram, bifurcation
from .exponent import lyapunov
from .linear import chart, equilibria, roots
from .results import Chart, CriticalDelay, Roots
from .threshold import critical_delay

__all__ = [
    "Chart",
    "CriticalDelay",
    "Diagram",
    "Roots",
    "bifurcation",
    "chart",
    "critical_delay",
    "equilibria",
    "lyapunov",
    "roots",
]
