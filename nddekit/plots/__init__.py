"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from nddekit.plots.stability import bifurcation, chart, roots
from nddekit.plots.style import COLOURS, CYCLE, array, axes, role, subplots, symbol, text, use
from nddekit.plots.theorem import adjoint
from nddekit.plots.training import landscape, losses, path, portrait, series

__all__ = ["COLOURS", "CYCLE", "array", "axes", "role", "subplots", "symbol", "text", "use"]
__all__ += ["landscape", "losses", "path", "portrait", "series"]
__all__ += ["adjoint"]
__all__ += ["bifurcation", "chart", "roots"]
