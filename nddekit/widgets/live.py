"""A figure that follows its controls."""

import asyncio
import base64
import html
import io
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import ipywidgets
import numpy as np
from IPython import get_ipython
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from nddekit.plots import COLOURS, symbol

FRAME = 1 / 30  # seconds


class Screen:
    """Draws the fixed parts of a figure once, and only the moving artists for each frame."""

    def __init__(self, figure: Figure) -> None:
        self.figure, self.canvas = figure, FigureCanvasAgg(figure)
        self.limits: list | None = None  # of the background; None to draw it again

    def draw(self, artists: Iterable[Artist]) -> Image.Image:
        """The picture, with `artists` as they are now."""
        artists = sorted(artists, key=lambda artist: artist.get_zorder())
        limits = [ax.viewLim.bounds for ax in self.figure.axes]
        if limits != self.limits or not all(artist.get_animated() for artist in artists):
            for artist in artists:
                artist.set_animated(True)
            self.canvas.draw()
            self.figure.set_layout_engine("none")  # the panels stay where they are
            self.background, self.limits = self.canvas.copy_from_bbox(self.figure.bbox), limits
        self.canvas.restore_region(self.background)
        for artist in artists:
            self.figure.draw_artist(artist)
        pixels = np.asarray(self.canvas.buffer_rgba())
        return Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)


def _encode(picture: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


class Live:
    """Controls above a picture, kept up to date by one asyncio task.

    Callbacks, which may run on another thread, only `post` values. The task alone calls
    `advance`, which subclasses provide, so nothing else touches a model or the figure.
    """

    screen: Screen
    _running: ClassVar[dict["Live", tuple[object, int]]] = {}

    def __init__(self, controls: Sequence[ipywidgets.Widget], title: str) -> None:
        self.title = title
        self.busy = False  # whether `advance` has work of its own
        self.error: Exception | None = None
        self.image = ipywidgets.Image(format="jpeg", layout={"max_width": "100%"})
        self.status = ipywidgets.HTML()
        bar = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "max_width": "960px"})
        self.widget = ipywidgets.VBox([bar, self.status, ipywidgets.Box([self.image])])
        self.task: asyncio.Task | None = None
        self._inbox: dict[str, Any] = {}
        self._wake = asyncio.Event()

    def advance(self, changes: dict[str, Any]) -> Iterable[Artist]:
        """Apply the controls' changes, do one frame's work, and return the moving artists."""
        raise NotImplementedError

    def post(self, name: str, value: Any = None) -> None:
        """Hand a value to the next frame. It replaces one of that name that is still waiting."""
        self._inbox.pop(name, None)
        self._inbox[name] = value
        if self.task is not None and not self.task.done():
            self.task.get_loop().call_soon_threadsafe(self._wake.set)

    def watch(self, name: str, control: ipywidgets.Widget) -> None:
        """Post every new value of `control` under `name`."""
        control.observe(lambda change: self.post(name, change.new), "value")

    def say(self, words: str, alarm: bool = False) -> None:
        """Put plain text in the status line."""
        style = f"color: {COLOURS['warning']}" if alarm else "font-variant-numeric: tabular-nums"
        self.status.value = f'<span style="{style}">{html.escape(words)}</span>'

    def frame(self) -> None:
        """Compute and draw one frame."""
        waiting = [self._inbox.popitem() for _ in range(len(self._inbox))]
        artists = self.advance(dict(reversed(waiting)))
        self.picture = self.screen.draw(artists)
        self.image.value = _encode(self.picture, "jpeg", quality=90, subsampling=0)

    async def _run(self) -> None:
        while True:
            if not self.busy:
                await self._wake.wait()
            self._wake.clear()
            start = time.perf_counter()
            try:
                if self.error is not None:
                    self.error, self.status.value = None, ""
                self.frame()
            except (Exception, KeyboardInterrupt) as error:
                self.error, self.busy = error, False  # type: ignore[assignment]
                self.say(f"{type(error).__name__}: {error}", alarm=True)
            await asyncio.sleep(max(FRAME - (time.perf_counter() - start), 0.004))

    def close(self) -> None:
        """Stop the task. The last picture stays."""
        self._running.pop(self, None)
        if self.task is not None:
            self.task.cancel()

    def start(self) -> None:
        """Start the task, as showing the widget does, and stop those of this cell's last run."""
        shell = get_ipython()
        request = getattr(shell, "parent_header", {})
        cell, run = request.get("metadata", {}).get("cellId"), getattr(shell, "execution_count", 0)
        for other, (its_cell, its_run) in list(self._running.items()):
            if cell is not None and cell == its_cell and run != its_run and other is not self:
                other.close()
        if self not in self._running:
            self.task = asyncio.get_running_loop().create_task(self._run())
            self._wake.set()
        self._running[self] = cell, run

    def __repr__(self) -> str:
        return f"{self.title} (run this cell in JupyterLab to use the controls)"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        png = base64.b64encode(_encode(self.picture.convert("RGB"), "png")).decode()
        if hasattr(get_ipython(), "kernel"):
            self.start()
        return self.widget._repr_mimebundle_() | {"text/plain": repr(self), "image/png": png}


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


def follow(view: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    """Limits that hold `values`. They seldom change, because each change costs a full redraw."""
    low, high = np.nanmin(values), np.nanmax(values)
    size = max(high - low, 1e-6 * abs(high)) or 1.0
    if view[0] <= low and high <= view[1] and 0 < view[1] - view[0] < 4 * size:
        return view
    return low - size / 5, high + size / 5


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
        self, figure: Figure, update: Callable[..., Iterable[Artist]], sliders: dict[str, Any]
    ) -> None:
        self.update, self.screen = update, Screen(figure)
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

    def advance(self, changes: dict[str, Any]) -> Iterable[Artist]:
        self.values |= changes
        return self.update(**self.values)
