"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from . import fit
from .runs import landscape, losses, path, portrait, series
from .stability import bifurcation, chart, roots
from .style import COLOURS, CYCLE, array, role, subplots, symbol, text, use
from .theorem import adjoint

__all__ = ["COLOURS", "CYCLE", "array", "role", "subplots", "symbol", "text", "use"]
__all__ += ["adjoint", "landscape", "losses", "path", "portrait", "series"]
__all__ += ["bifurcation", "chart", "fit", "roots"]
