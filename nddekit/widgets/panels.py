"""The five panels of the training dashboard."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from PIL import Image

from nddekit import plots
from nddekit.plots.runs import TERRAIN, TRUTH
from nddekit.style import STYLE
from nddekit.training.descent import Training
from nddekit.training.landscapes import Landscape

from .live import Screen, follow

CURVES = 4  # measured states that are drawn


class _Ground(Artist):
    """A picture that fills its Axes. It is scaled once, where imshow would for every frame."""

    axes: Any
    pixels: np.ndarray | None = None

    def paint(self, loss: np.ndarray) -> None:
        """Shade by rank, which shows the valleys at any range of heights. NaN ranks last."""
        size = tuple(self.axes.bbox.size.round().astype(int))
        height = (np.searchsorted(np.sort(loss, axis=None), loss.T) / loss.size) ** 0.6
        smooth = Image.fromarray(height.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        bands = colormaps[TERRAIN](np.linspace(0.1, 1, 16), bytes=True)
        self.pixels = bands[(16 * np.asarray(smooth)).astype(int).clip(0, 15)]

    def draw(self, renderer: Any) -> None:
        if self.pixels is not None:
            renderer.draw_image(renderer.new_gc(), *self.axes.bbox.p0.round(), self.pixels)


class Panels:
    """Draws a `Training`. `ranges` names the delay, and perhaps a second axis for the landscape."""

    @rc_context(STYLE)
    def __init__(self, training: Training, ranges: dict[str, Any], truth: dict[str, float]) -> None:
        self.training, self.t = training, training.objective.t.numpy()
        figure, unused = plots.subplots(live=True, figsize=(9.4, 5.2))
        unused.remove()
        self.ax = ax = figure.subplot_mosaic("FFM;LTA", height_ratios=[1.25, 1])
        labels = [plots.text(plots.symbol(name)) for name in ranges]
        ax["F"].set(title="Fit", xlabel="time $t$", ylabel="$x(t)$")
        ax["M"].set(title="Landscape (darker is lower)", xlabel=labels[0])
        ax["L"].set(title="Loss $J$", xlabel="epoch", yscale="log", ylim=(1, 10))
        ax["L"].minorticks_off()
        ax["T"].set(title=f"{labels[0]} by epoch", xlabel="epoch")
        ax["A"].set(title=r"Adjoint $\lambda(t)$ / max $|\lambda|$", xlabel="time $t$")
        ax["A"].set(xlim=self.t[[0, -1]], ylim=(-1.1, 1.1))
        data = plots.array(training.objective.data).reshape(len(self.t), -1)
        self.states = np.flatnonzero(np.isfinite(data).any(0))[:CURVES]
        ax["F"].plot(*self._strands(self.t, data), **plots.role("data"))
        low, high = follow((0, 0), data[:, self.states])
        ax["F"].set(xlim=self.t[[0, -1]], ylim=(low - (high - low) / 8, high + (high - low) / 8))
        looks = {
            "F": plots.role("estimate", label="model"),
            "M": plots.role("estimate", lw=1.5),
            "L": plots.role("estimate"),
            "T": plots.role("delay"),
            "A": plots.role("adjoint"),
        }
        self.lines = {key: ax[key].plot([], [], **look)[0] for key, look in looks.items()}
        (self.here,) = ax["M"].plot([], [], **plots.role("estimate", marker="o", mec="k", zorder=5))
        ax["F"].legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
        self.ground: Any
        if len(ranges) == 2:
            ax["M"].set_ylabel(labels[1])
            self.ground = ax["M"].add_artist(_Ground())
        else:
            ax["M"].set(title="Landscape", ylabel="loss $J$", yscale="log", ylim=(1, 10))
            ax["M"].minorticks_off()
            (self.ground,) = ax["M"].plot([], [], color="#555555", lw=1.5, zorder=1)
        self.marks = []
        if truth:
            ax["T"].axhline(truth[next(iter(ranges))], **plots.role("truth", lw=1, ls=":"))
            self.marks = ax["M"].plot(*(truth[k] for k in ranges), **TRUTH)
        self.screen = Screen(figure)
        self.set_ranges(ranges)

    def _strands(self, t: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The measured states as one broken line."""
        rows = x.reshape(len(t), -1).T[self.states]
        ends = np.full((len(rows), 1), np.nan)
        return np.tile(np.append(t, np.nan), len(rows)), np.hstack([rows, ends]).ravel()

    def set_ranges(self, ranges: dict[str, Any]) -> None:
        """Set the limits of the landscape and of the delay."""
        first, *second = ranges.values()
        self.ax["T"].set_ylim(first)
        self.ax["M"].set_xlim(first)
        if second:
            self.ax["M"].set_ylim(second[0])

    def show_landscape(self, land: Landscape) -> None:
        """Put a finished scan under the path."""
        if isinstance(self.ground, _Ground):
            self.ground.paint(land.loss)
        else:
            self.ground.set_data(*land.axes.values(), land.loss)
            self._decades("M", land.loss)

    def _decades(self, key: str, values: np.ndarray) -> None:
        """Widen a logarithmic axis, two decades at a time."""
        usable = np.log10(values[np.isfinite(values) & (values > 0)]).clip(-200, 200)
        if usable.size:
            low, high = 2 * np.floor(usable.min() / 2), np.floor(usable.max()) + 1
            self.ax[key].set_ylim(10.0**low, 10.0**high)

    def show(self, track: np.ndarray) -> None:
        """Bring the curves up to date. `track` is (epochs + 1, axes of the landscape)."""
        solution, loss = self.training.solution, self.training.record.loss
        times, x = self.t, solution.x
        if len(times) < 100:
            times = np.linspace(times[0], times[-1], 300)
            with torch.no_grad():
                x = solution(times)
        self.lines["F"].set_data(*self._strands(times, plots.array(x)))
        if solution.run.one_mesh:
            mesh, costate = map(plots.array, solution.costate())
            mesh, adjoint = self._strands(mesh, -costate)
            self.lines["A"].set_data(mesh, adjoint / (np.nanmax(np.abs(adjoint)) or 1))
        epochs = np.arange(len(loss))
        self.lines["L"].set_data(epochs, loss)
        self.lines["T"].set_data(epochs, track[:, 0])
        across, up = track[:, 0], track[:, 1] if track.shape[1] == 2 else loss
        self.lines["M"].set_data(across, up)
        self.here.set_data(across[-1:], up[-1:])
        self._decades("L", loss)
        for key in "LT":
            self.ax[key].set_xlim(0, 100 * 2 ** max(0, np.ceil(np.log2(len(loss) / 101))))

    def artists(self) -> list[Artist]:
        """Everything that moves, or lies on top of something that does."""
        return [self.ground, *self.marks, *self.lines.values(), self.here]
