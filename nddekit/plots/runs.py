"""Solutions, training records and loss landscapes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from numpy.typing import ArrayLike

from nddekit import style
from nddekit.solver.solution import Solution
from nddekit.style import array, axes, role, symbol, text
from nddekit.training.parameters import entries, select

if TYPE_CHECKING:
    from nddekit.training.descent import TrainingRecord
    from nddekit.training.landscapes import Landscape

TERRAIN = "Blues_r"  # a quiet ground, on which the orange path stands out
GREY = "#BBBBBB"
TRUTH = role("truth", marker="*", ms=13, mfc="white", mew=1.2, ls="none", zorder=4.5)
FAILURES: dict[str, Any] = {  # for ``ax.annotate``: a note, in a corner, that solves failed
    "xy": (0.02, 0.03),
    "xycoords": "axes fraction",
    "color": style.COLOURS["warning"],
    "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 2},
    "zorder": 6,
}


def series(
    t: ArrayLike,
    x: ArrayLike,
    ax: Axes | None = None,
    role: str = "estimate",
    label: str | None = None,
) -> Axes:
    """Draw x, of shape (len(t), ...), against t, in one of the roles."""
    ax = axes(ax)
    times = array(t)
    curves = array(x).reshape(len(times), -1)
    lines = ax.plot(times, curves, **style.role(role, label="_"))
    lines[0].set_label(text(role if label is None else label))
    ax.set(xlabel="time $t$", ylabel="$x(t)$")
    ax.legend(loc="best" if curves.size < 5000 else "upper right")  # or the search takes seconds
    empty = int(np.isnan(curves[-1]).sum())
    if empty and role != "data":  # in data, NaN is a gap
        ax.annotate(f"{empty} of {curves.shape[1]} curves end in NaN", **FAILURES)
    return ax


def portrait(
    solution: Solution, tau: ArrayLike, ax: Axes | None = None, role: str = "truth", state: int = 0
) -> Axes:
    """Draw x(t - τ) against x(t), from one delay after the start."""
    ax = axes(ax)
    t = array(solution.t)
    lag = array(tau).item()
    if not 0 <= lag < t[-1] - t[0]:
        raise ValueError(f"tau is {lag}; it must lie between 0 and the span, {t[-1] - t[0]}")
    now = np.linspace(t[0] + lag, t[-1], max(2000, len(t)))
    x, y = (array(solution(s)).reshape(len(s), -1) for s in (now, np.maximum(now - lag, t[0])))
    ax.plot(x[:, state], y[:, state], **style.role(role, lw=1.2))
    ax.set(xlabel="$x(t)$", ylabel=r"$x(t - \tau)$")
    return ax


def losses(record: "TrainingRecord", ax: Axes | None = None, **look: Any) -> Axes:
    """Draw the loss by epoch. `look` goes to ``ax.plot``."""
    ax = axes(ax)
    ax.semilogy(record.loss, **role("estimate", **{"label": "loss"} | look))
    ax.set(xlabel="epoch", ylabel="loss $J$")
    return ax


def _tracks(record: "TrainingRecord", wanted: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """The values of each single number, by epoch."""
    params = record.params
    places = entries(record.rows[0], wanted)
    return {key: np.moveaxis(params[name], 0, -1)[index] for key, (name, index) in places.items()}


def path(
    record: "TrainingRecord",
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
    truth: Mapping[str, float] | None = None,
) -> Axes:
    """Draw parameters by epoch (by default the first six), with their true values dotted."""
    ax = axes(ax)
    tracks = _tracks(record, names or ())
    colours = (style.COLOURS[k] for k in ("estimate", "adjoint", "history", "warning", "start"))
    for name, values in select(tracks, names or list(tracks)[:6]).items():
        colour = style.COLOURS["delay"] if symbol(name) == "τ" else next(colours, None)
        ax.plot(values, color=colour, label=text(symbol(name)))
    for k, value in enumerate(set((truth or {}).values())):
        ax.axhline(value, **role("truth", lw=1, ls=":", label="_" if k else "truth"))
    ax.set(xlabel="epoch", ylabel="value")
    ax.legend()
    return ax


def _heights(loss: np.ndarray) -> LogNorm:
    """A colour scale that neither an exact fit nor a near blow-up can stretch."""
    usable = loss[np.isfinite(loss) & (loss > 0)]
    low, high = np.quantile(usable, [0.001, 0.9]) if usable.size else (1.0, 1.0)
    return LogNorm(low, np.clip(high, 2 * low, 1e6 * low), clip=True)


def landscape(
    land: "Landscape",
    ax: Axes | None = None,
    path: "TrainingRecord | None" = None,
    truth: Mapping[str, float] | None = None,
) -> Axes:
    """Draw a landscape as a curve or a map, with the path of a run. Failed solves are grey.

    A run that moved other parameters too is shown by its shadow on this slice.
    """
    ax = axes(ax)
    names = list(land.axes)
    ax.set_xlabel(text(symbol(names[0])))
    tracks = _tracks(path, names) if path else {}
    if path and not tracks.keys() >= set(names):
        raise ValueError(f"the run did not learn all of {names}, so it has no path here")
    track = [tracks[name] for name in names] if path else []
    if len(names) == 1:
        (grid,) = land.axes.values()
        _draw_curve(ax, grid, land.loss)
        if truth:
            ax.axvline(truth[names[0]], **role("truth", lw=1, ls=":"))
        if track:
            order = np.argsort(grid)
            track.append(np.interp(track[0], grid[order], land.loss[order]))
    else:
        _draw_map(ax, land)
        if truth:
            ax.plot(*(truth[name] for name in names), **TRUTH)
    if track:
        ax.plot(*track, **role("estimate", marker="o", ms=3, lw=0.8, label="path", zorder=4))
        ax.plot(*(v[0] for v in track), **role("start", marker="s", mec="k", ls="", zorder=4))
    if track or truth:
        ax.legend(loc="best" if len(names) == 1 and land.loss.size < 5000 else "upper right")
    if land.failed:
        ax.annotate(f"grey: {land.failed:,} of {land.loss.size:,} solves failed", **FAILURES)
    return ax


def _draw_curve(ax: Axes, grid: np.ndarray, loss: np.ndarray) -> None:
    ax.set(ylabel="loss $J$", yscale="log", ylim=(1, 10), autoscaley_on=True)
    failed = np.isnan(loss)
    if failed.any():
        height = ax.get_xaxis_transform()
        ax.fill_between(grid, 0, 1, failed.tolist(), step="mid", color=GREY, transform=height)
    if not failed.all():
        ax.plot(grid, loss, **role("data", ls="-", marker="", lw=1.5, label="loss"))
        bottom = 1e-2 * np.nanquantile(loss, 0.02)
        if np.nanmin(loss) < bottom:  # an exact fit would flatten all the rest
            ax.set_ylim(bottom=bottom)


def _draw_map(ax: Axes, land: "Landscape") -> None:
    norm = _heights(land.loss)
    shades = np.clip(land.loss.T, norm.vmin, norm.vmax)
    ax.set(ylabel=text(symbol(list(land.axes)[1])), facecolor=GREY)
    ax.grid(False)
    ground = ax.pcolormesh(*land.axes.values(), shades, norm=norm, cmap=TERRAIN, rasterized=True)
    if min(shades.shape) > 1 and land.failed < shades.size:
        levels = norm.inverse(np.linspace(0, 1, 12)[1:-1])
        ax.contour(*land.axes.values(), shades, levels, colors="#22222255", linewidths=0.4)
    ax.figure.colorbar(ground, ax=ax, label="loss $J$", extend="both")
