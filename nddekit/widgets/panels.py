"""The five panels of the training dashboard."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from PIL import Image

from nddekit import plots
from nddekit.plots.runs import FAILURES, TERRAIN, TRUTH
from nddekit.style import STYLE
from nddekit.training.descent import Training
from nddekit.training.landscapes import Landscape

from .examples import Ranges
from .screen import Screen, follow

CURVES = 4  # measured states that are drawn


class _Ground(Artist):
    """A picture that fills its Axes. It keeps its scaled pixels, where imshow would not."""

    axes: Any
    height: Image.Image | None = None
    pixels = np.empty((0, 0, 4), np.uint8)

    def paint(self, loss: np.ndarray) -> None:
        """Shade by rank, which shows the valleys at any range of heights. NaN ranks last."""
        height = (np.searchsorted(np.sort(loss, axis=None), loss.T) / loss.size) ** 0.6
        self.height = Image.fromarray(height.astype(np.float32))
        self.pixels = _Ground.pixels

    def draw(self, renderer: RendererBase) -> None:
        if self.height is None:
            return
        across, up = self.axes.bbox.size.round().astype(int)
        if self.pixels.shape[:2] != (up, across):
            smooth = self.height.resize((across, up), Image.Resampling.BICUBIC)
            bands = colormaps[TERRAIN](np.linspace(0.1, 1, 16), bytes=True)
            self.pixels = bands[(16 * np.asarray(smooth)).astype(int).clip(0, 15)]
        left, bottom = self.axes.bbox.p0.round()
        renderer.draw_image(renderer.new_gc(), left, bottom, self.pixels)


class Panels:
    """Draws a `Training`. `ranges` names the delay, and perhaps a second axis for the landscape."""

    @rc_context(STYLE)
    def __init__(self, training: Training, ranges: Ranges, truth: dict[str, float]) -> None:
        self.training = training
        self.t = training.objective.t.numpy()
        figure, unused = plots.subplots(live=True, figsize=(9.4, 5.2))
        unused.remove()
        layout: list = [["fit", "fit", "map"], ["loss", "delay", "adjoint"]]
        self.ax = ax = figure.subplot_mosaic(layout, height_ratios=[1.25, 1])
        labels = [plots.text(plots.symbol(name)) for name in ranges]
        span = self.t[[0, -1]]
        ax["fit"].set(title="Fit", xlabel="time $t$", ylabel="$x(t)$", xlim=span)
        ax["map"].set(title="Landscape (darker is lower)", xlabel=labels[0])
        ax["loss"].set(title="Loss $J$", xlabel="epoch", yscale="log", ylim=(1, 10))
        ax["loss"].minorticks_off()
        ax["delay"].set(title=f"{labels[0]} by epoch", xlabel="epoch")
        ax["adjoint"].set(title=r"Adjoint $\lambda(t)$ / max $|\lambda|$", xlabel="time $t$")
        ax["adjoint"].set(xlim=span, ylim=(-1.1, 1.1))
        # If the ticks followed a panel's width, the layout could leave no room for the last label.
        for key in ("map", "adjoint"):
            ax[key].locator_params("x", nbins=6)

        data = plots.array(training.objective.data).reshape(len(self.t), -1)
        self.states = np.flatnonzero(np.isfinite(data).any(0))[:CURVES]
        self.measured = np.array([np.nanmin(data[:, self.states]), np.nanmax(data[:, self.states])])
        ax["fit"].plot(*self._strands(self.t, data), **plots.role("data"))
        ax["fit"].set_ylim(follow((0, 0), self.measured))
        looks = {
            "fit": plots.role("estimate", label="model"),
            "map": plots.role("estimate", lw=1.5),
            "loss": plots.role("estimate"),
            "delay": plots.role("delay"),
            "adjoint": plots.role("adjoint"),
        }
        self.lines = {key: ax[key].plot([], [], **look)[0] for key, look in looks.items()}
        dot = plots.role("estimate", marker="o", mec="k", zorder=5, clip_on=False)
        (self.here,) = ax["map"].plot([], [], **dot)
        ax["fit"].legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))

        self.ground: _Ground | Line2D
        if len(ranges) == 2:
            ax["map"].set_ylabel(labels[1])
            self.ground = _Ground()
            ax["map"].add_artist(self.ground)
        else:
            ax["map"].set(title="Landscape", ylabel="loss $J$", yscale="log", ylim=(1, 10))
            ax["map"].minorticks_off()
            (self.ground,) = ax["map"].plot([], [], color="#555555", lw=1.5, zorder=1)
        self.failures = ax["map"].annotate("", animated=True, **FAILURES)
        self.marks = []
        if truth:
            ax["delay"].axhline(truth[next(iter(ranges))], **plots.role("truth", lw=1, ls=":"))
            self.marks = ax["map"].plot(*(truth[name] for name in ranges), **TRUTH)
        self.screen = Screen(figure)
        self.set_ranges(ranges)

    def _strands(self, t: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The measured states as one broken line."""
        rows = x.reshape(len(t), -1).T[self.states]
        ends = np.full((len(rows), 1), np.nan)
        return np.tile(np.append(t, np.nan), len(rows)), np.hstack([rows, ends]).ravel()

    def set_ranges(self, ranges: Ranges) -> None:
        """Set the limits of the landscape and of the delay."""
        first, *second = ranges.values()
        self.ax["delay"].set_ylim(first)
        self.ax["map"].set_xlim(first)
        if second:
            self.ax["map"].set_ylim(second[0])

    def show_landscape(self, land: Landscape) -> None:
        """Put a finished scan under the path."""
        if isinstance(self.ground, _Ground):
            self.ground.paint(land.loss)
        else:
            (grid,) = land.axes.values()
            self.ground.set_data(grid, land.loss)
        self.failures.set_text(f"{land.failed / land.loss.size:.0%} failed" if land.failed else "")

    def _decades(self, key: str, values: np.ndarray) -> None:
        """Widen a logarithmic axis, two decades at a time."""
        usable = np.log10(values[np.isfinite(values) & (values > 0)]).clip(-200, 200)
        if usable.size:
            low = 2 * np.floor(usable.min() / 2)
            high = np.floor(usable.max()) + 1
            self.ax[key].set_ylim(10.0**low, 10.0**high)

    def show(self, track: np.ndarray) -> None:
        """Bring the curves up to date. `track` is (epochs + 1, axes of the landscape)."""
        solution = self.training.solution
        loss = self.training.record.loss
        times = self.t
        x = solution.x
        if len(times) < 100:
            times = np.linspace(times[0], times[-1], 300)
            with torch.no_grad():
                x = solution(times)
        times, curves = self._strands(times, plots.array(x))
        self.lines["fit"].set_data(times, curves)
        if solution.run.one_mesh:
            mesh, costate = map(plots.array, solution.costate())
            mesh, adjoint = self._strands(mesh, -costate)
            self.lines["adjoint"].set_data(mesh, adjoint / (np.nanmax(np.abs(adjoint)) or 1))
        epochs = np.arange(len(loss))
        self.lines["loss"].set_data(epochs, loss)
        self.lines["delay"].set_data(epochs, track[:, 0])
        across = track[:, 0]
        up = track[:, 1] if track.shape[1] == 2 else loss
        if isinstance(self.ground, Line2D):
            self._decades("map", np.append(self.ground.get_ydata(), loss))
        self.lines["map"].set_data(across, up)
        self.here.set_data(across[-1:], up[-1:])
        self._decades("loss", loss)
        doublings = max(0, np.ceil(np.log2(len(loss) / 101)))
        for key in ("loss", "delay"):
            self.ax[key].set_xlim(0, 100 * 2**doublings)
        self._frame_the_fit(np.append(curves, self.measured))

    def _frame_the_fit(self, values: np.ndarray) -> None:
        """Widen the view at once. To narrow it is less urgent, so that waits for a full redraw."""
        low, high = self.ax["fit"].get_ylim()
        tight = follow((0, 0), values)
        holds = low <= np.nanmin(values) and np.nanmax(values) <= high
        if not holds or high - low > 5 * (tight[1] - tight[0]) or self.screen.is_stale():
            self.ax["fit"].set_ylim(tight)

    def artists(self) -> list[Artist]:
        """Everything that moves, or lies on top of something that does."""
        note = [self.failures] if self.failures.get_text() else []
        return [self.ground, *self.marks, *self.lines.values(), self.here, *note]
