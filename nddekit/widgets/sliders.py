"""Sliders above a figure of the user's own."""

from collections.abc import Callable, Iterable, Mapping

import ipywidgets
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from nddekit.style import symbol

from .live import Change, Live
from .screen import Screen


def slider(name: str, low: float, high: float, value: float) -> ipywidgets.FloatSlider:
    """A slider with 200 to 2,000 round steps."""
    if not (np.isfinite([low, high]).all() and low < high and low <= value <= high):
        raise ValueError(
            f"the slider for {name} would run from {low} to {high} and start at {value}; "
            "give a finite range, low before high, that holds the starting value"
        )
    places = -int(np.floor(np.log10((high - low) / 200)))
    look = {"description": symbol(name), "readout_format": f".{max(places, 0)}f"}
    return ipywidgets.FloatSlider(value, min=low, max=high, step=10.0**-places, **look)


class LiveFigure(Live):
    """Sliders above a figure that follows the drag.

    Parameters
    ----------
    figure
        From ``plots.subplots(live=True)``, with its fixed parts drawn.
    update
        Takes the sliders' values by name, changes artists, and returns the artists that move.
        It may change the limits of an axis, which costs one full redraw.
    sliders
        Name to ``(low, high, start)``, or to any ipywidgets control with a value.

    Examples
    --------
    >>> from nddekit import plots
    >>> figure, ax = plots.subplots(live=True)
    >>> (line,) = ax.plot([0, 1], [0, 1])
    >>> def update(slope):
    ...     line.set_ydata([0, slope])
    ...     return [line]
    >>> LiveFigure(figure, update, {"slope": (0, 1, 0.5)})
    Sliders for slope (run this cell in JupyterLab to use the controls)
    """

    def __init__(
        self,
        figure: Figure,
        update: Callable[..., Iterable[Artist]],
        sliders: Mapping[str, tuple[float, float, float] | ipywidgets.Widget],
    ) -> None:
        self.update = update
        self.screen = Screen(figure)
        self.sliders = {
            name: given if isinstance(given, ipywidgets.Widget) else slider(name, *given)
            for name, given in sliders.items()
        }
        self.values = {name: control.value for name, control in self.sliders.items()}
        title = "Sliders for " + ", ".join(map(symbol, sliders))
        super().__init__(list(self.sliders.values()), title)
        for name, control in self.sliders.items():
            self.watch(name, control)
        self.frame()

    def advance(self, changes: list[Change]) -> Iterable[Artist]:
        self.values.update(changes)
        return self.update(**self.values)
