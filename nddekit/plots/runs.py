"""Solutions, training records and loss landscapes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from nddekit import style
from nddekit.style import array, axes, role, symbol, text
from nddekit.training.parameters import entries, select

if TYPE_CHECKING:
    from nddekit.training.descent import TrainingRecord
    from nddekit.training.landscapes import Landscape

TERRAIN = "Blues_r"  # a quiet ground, on which the orange path stands out
TRUTH = role("truth", marker="*", ms=13, mfc="white", mew=1.2, ls="none", zorder=4.5)


def series(
    t: Any, x: Any, ax: Axes | None = None, role: str = "estimate", label: str | None = None
) -> Axes:
    """Draw x, of shape (len(t), ...), against t, in one of the roles."""
    ax = axes(ax)
    look = style.role(role, label="_")
    lines = ax.plot(array(t), array(x).reshape(len(t), -1), **look)
    lines[0].set_label(text(role if label is None else label))
    ax.set(xlabel="time $t$", ylabel="$x(t)$")
    ax.legend(loc="best" if len(t) < 5000 else "upper right")
    return ax


def portrait(
    solution: Any, tau: Any, ax: Axes | None = None, role: str = "truth", state: int = 0
) -> Axes:
    """Draw x(t - τ) against x(t), from one delay after the start."""
    ax, t, lag = axes(ax), array(solution.t), array(tau).item()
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


def _tracks(record: "TrainingRecord") -> dict[str, np.ndarray]:
    params = record.params
    return {k: params[name][:, *index] for k, (name, index) in entries(record.rows[0]).items()}


def path(
    record: "TrainingRecord",
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
    truth: Mapping[str, float] | None = None,
) -> Axes:
    """Draw parameters by epoch (by default the first six), with their true values dotted."""
    ax, tracks = axes(ax), _tracks(record)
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
    ax, names, grids = axes(ax), list(land.axes), list(land.axes.values())
    ax.set_xlabel(text(symbol(names[0])))
    track = [_tracks(path)[name] for name in names if name in _tracks(path)] if path else []
    if path and len(track) < len(names):
        raise ValueError(f"the run did not learn all of {names}, so it has no path here")
    norm = _heights(land.loss)
    if len(names) == 1:
        ax.semilogy(grids[0], land.loss, **role("data", ls="-", marker="", lw=1.5, label="loss"))
        ax.set_ylabel("loss $J$")
        if np.nanmin(land.loss) < 1e-2 * np.nanquantile(land.loss, 0.02):  # an exact fit
            ax.set_ylim(bottom=1e-2 * np.nanquantile(land.loss, 0.02))
        if truth:
            ax.axvline(truth[names[0]], **role("truth", lw=1, ls=":"))
        if track:
            order = np.argsort(grids[0])
            track.append(np.interp(track[0], grids[0][order], land.loss[order]))
    else:
        shades = np.clip(land.loss.T, norm.vmin, norm.vmax)
        ax.set(ylabel=text(symbol(names[1])), facecolor="#BBBBBB")
        ax.grid(False)
        ground = ax.pcolormesh(*grids, shades, norm=norm, cmap=TERRAIN, rasterized=True)
        if min(shades.shape) > 1:
            levels = norm.inverse(np.linspace(0, 1, 12)[1:-1])
            ax.contour(*grids, shades, levels, colors="#22222255", linewidths=0.4)
        ax.figure.colorbar(ground, ax=ax, label="loss $J$", extend="both")
        if truth:
            ax.plot(*(truth[name] for name in names), **TRUTH)
    if track:
        ax.plot(*track, **role("estimate", marker="o", ms=3, lw=0.8, label="path", zorder=4))
        ax.plot(*(v[0] for v in track), **role("start", marker="s", mec="k", ls="", zorder=4))
    if track or truth:
        ax.legend()
    return ax
