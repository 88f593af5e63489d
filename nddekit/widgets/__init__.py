"""Live figures for JupyterLab."""

from .control import dashboard
from .explorer import explore
from .live import LiveFigure

__all__ = ["LiveFigure", "dashboard", "explore"]
