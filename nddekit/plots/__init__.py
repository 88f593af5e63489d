"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes."""

import importlib
from types import ModuleType

from nddekit.style import COLOURS, CYCLE, array, role, subplots, symbol, text, use

from .adjoint_figure import adjoint
from .runs import landscape, losses, path, portrait, series
from .stability import bifurcation, chart, roots

__all__ = ["COLOURS", "CYCLE", "array", "role", "subplots", "symbol", "text", "use"]
__all__ += ["adjoint", "landscape", "losses", "path", "portrait", "series"]
__all__ += ["bifurcation", "chart", "fit", "roots"]


def __getattr__(name: str) -> ModuleType:
    """Import `fit` on first use, since it brings in SciPy and pandas."""
    if name != "fit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".fit", __name__)
