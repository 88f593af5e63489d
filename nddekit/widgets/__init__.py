"""Live figures for JupyterLab."""

from nddekit.widgets.live import LiveFigure

__all__ = ["LiveFigure"]
