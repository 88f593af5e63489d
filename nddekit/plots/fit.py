"""Pictures of what `nk.fit` found."""

from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .style import COLOURS, CYCLE, STYLE, axes, role, subplots, symbol, text

if TYPE_CHECKING:
    from nddekit.fitting import Result


def _timed(label: str, result: "Result") -> str:
    return text(f"{label} ({result.unit})" if result.unit else label)


def _columns(result: "Result", column: int | None) -> list[tuple[int, int, dict[str, Any]]]:
    """(experiment, column, style) for each series. Several get a colour and a label each."""
    records, labels = result._fit.problem.records, result._fit.problem.observer.labels
    found = [
        (e, k)
        for e, record in enumerate(records)
        for k in range(len(labels))
        if column in (None, k) and not np.isnan(record.y[:, k]).all()
    ]
    styles = [
        {"color": CYCLE[i % len(CYCLE)], "label": text(labels[k]) + f" [{e}]" * (len(records) > 1)}
        for i, (e, k) in enumerate(found)
    ]
    return [(e, k, styles[i] if len(found) > 1 else {}) for i, (e, k) in enumerate(found)]


def curves(result: "Result", ax: Axes | None = None, column: int | None = None) -> Axes:
    """The data, or one column of them, with the fit and its 95% band."""
    ax, series = axes(ax), _columns(result, column)
    for e, k, style in series:
        record = result._fit.problem.records[e]
        t = np.linspace(min(record.t0, record.t[0]), record.t[-1], 2000)
        line = role("estimate", zorder=4, **{"label": "fit, with 95% band", **style})
        low, high = result.band(t, experiment=e, observed=True)
        ax.plot(
            record.t, record.y[:, k], **role("data", **style | {"label": None if style else "data"})
        )
        ax.plot(t, result.predict(t, e, observed=True)[:, k], **line)
        ax.fill_between(t, low[:, k], high[:, k], color=line["color"], alpha=0.3, linewidth=0)
    shown = dict.fromkeys(result._fit.problem.observer.labels[k] for _, k, _ in series)
    ax.set(xlabel=_timed("time", result), ylabel=text(", ".join(shown)))
    ax.set_yscale("log" if result._fit.problem.scale == "log" else "linear")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, borderaxespad=0)
    return ax


def residuals(result: "Result", ax: Axes | None = None, column: int | None = None) -> Axes:
    """Data minus fit against time. A pattern here is something that the model misses."""
    ax, records = axes(ax), result._fit.problem.records
    tables = result.residuals if len(records) > 1 else [result.residuals]
    ax.axhline(0, color=COLOURS["estimate"], linewidth=1)
    for e, k, style in _columns(result, column):
        r = np.column_stack([tables[e]])[records[e].rows, k]
        ax.plot(records[e].t, r, **role("data", linestyle="-", linewidth=0.4, **style))
    scale = "" if result._fit.problem.scale == "linear" else f" ({result._fit.problem.scale} scale)"
    ax.set(xlabel=_timed("time", result), ylabel="data − fit" + scale)
    return ax


def profile(result: "Result", ax: Axes | None = None, name: str | None = None) -> Axes:
    """The best loss at each value of a parameter, by default the delay."""
    ax, name = axes(ax), name or result._fit.free[result._fit.focus]
    table = result.profile(name)
    ax.plot(table[name], table["excess"], **role("delay", label=None))
    ax.axhline(1, **role("start", label="95% limit"))
    ax.plot(result.params[name], 0, **role("estimate", marker="o", linestyle="none"))
    ax.set_yscale("symlog", linthresh=1)
    label = _timed(symbol(name), result) if name in result._fit.problem.lag_names else symbol(name)
    ax.set(xlabel=label, ylabel="rise of the best loss", ylim=(-0.2, None))
    ax.legend()
    return ax


def overview(result: "Result") -> Figure:
    """The fit to each measured column, above the residuals and the profile."""
    columns = sorted({k for _, k, _ in _columns(result, None)})[:8]
    figure, unused = subplots(figsize=(9, 3 + 2.4 * len(columns)))
    unused.remove()
    layout: Any = [[k, k] for k in columns] + [["residuals", "profile"]]
    with mpl.rc_context(STYLE):
        panels = figure.subplot_mosaic(layout)
        for k in columns:
            curves(result, panels[k], k)
        residuals(result, panels["residuals"])
        profile(result, panels["profile"])
    return figure
