"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from .stability import bifurcation, chart, roots
from .style import COLOURS, CYCLE, array, axes, role, subplots, symbol, text, use
from .theorem import adjoint
from .training import landscape, losses, path, portrait, series

__all__ = ["COLOURS", "CYCLE", "array", "axes", "role", "subplots", "symbol", "text", "use"]
__all__ += ["landscape", "losses", "path", "portrait", "series"]
__all__ += ["adjoint"]
__all__ += ["bifurcation", "chart", "roots"]
