"""What a delay does to stability, for an equation with constant delays or the result of a fit."""

from .linear import Chart, chart, critical_delay, equilibria, roots
from .orbits import Diagram, bifurcation, lyapunov

__all__ = [
    "Chart",
    "Diagram",
    "bifurcation",
    "chart",
    "critical_delay",
    "equilibria",
    "lyapunov",
    "roots",
]
