"""Live figures for JupyterLab."""

from .dashboards import dashboard
from .explorer import explore
from .sliders import LiveFigure

__all__ = ["LiveFigure", "dashboard", "explore"]
