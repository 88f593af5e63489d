"""Live figures for JupyterLab."""

from nddekit.widgets.control import dashboard
from nddekit.widgets.explorer import explore
from nddekit.widgets.live import LiveFigure

__all__ = ["LiveFigure", "dashboard", "explore"]
