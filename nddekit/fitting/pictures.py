"""Pictures of what `nk.fit` found. Users take them from `nddekit.plots.fit`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nddekit.style import COLOURS, CYCLE, STYLE, axes, role, subplots, symbol, text

if TYPE_CHECKING:
    from .result import Result

CURVE_POINTS = 2000
MOST_PANELS = 8
MOST_IN_LEGEND = 12


class _Trace(NamedTuple):
    """One column of one experiment."""

    experiment: int
    column: int
    style: dict[str, Any]  # a colour and a label, if there are several to tell apart


def _traces(result: "Result", column: int | None) -> list[_Trace]:
    setup = result.inference.setup
    measured = [
        (experiment, k)
        for experiment, record in enumerate(setup.records)
        for k in range(record.y.shape[1])
        if column in (None, k) and not np.isnan(record.y[:, k]).all()
    ]
    if len(measured) == 1:
        return [_Trace(*measured[0], {})]
    traces = []
    for i, (experiment, k) in enumerate(measured):
        label = text(setup.observer.labels[k]) + f" [{experiment}]" * (len(setup.records) > 1)
        traces.append(_Trace(experiment, k, {"color": CYCLE[i % len(CYCLE)], "label": label}))
    return traces


def _timed(label: str, result: "Result") -> str:
    return text(f"{label} ({result.unit})" if result.unit else label)


def curves(result: "Result", ax: Axes | None = None, column: int | None = None) -> Axes:
    """The data, or one column of them, with the fit and its 95% band."""
    ax = axes(ax)
    setup = result.inference.setup
    traces = _traces(result, column)
    for experiment, k, style in traces:
        record = setup.records[experiment]
        dots = style | {"label": None if style else "data"}
        ax.plot(record.t, record.y[:, k], **role("data", **dots))

        t = np.linspace(min(record.t0, record.t[0]), record.t[-1], CURVE_POINTS)
        line = role("estimate", zorder=4, **{"label": "fit, with 95% band", **style})
        ax.plot(t, result.predict(t, experiment, observed=True)[:, k], **line)
        low, high = result.band(t, experiment=experiment, observed=True)
        ax.fill_between(t, low[:, k], high[:, k], color=line["color"], alpha=0.3, linewidth=0)
    shown = dict.fromkeys(setup.observer.labels[trace.column] for trace in traces)
    ax.set(xlabel=_timed("time", result), ylabel=text(", ".join(shown)))
    ax.set_yscale("log" if setup.scale.name == "log" else "linear")
    if len(traces) <= MOST_IN_LEGEND:
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, borderaxespad=0)
    return ax


def residuals(result: "Result", ax: Axes | None = None, column: int | None = None) -> Axes:
    """Data minus fit against time. A pattern here is something that the model misses."""
    ax = axes(ax)
    fit = result.inference
    tables = fit.likelihood.residuals(fit.best)
    ax.axhline(0, color=COLOURS["estimate"], linewidth=1)
    for experiment, k, style in _traces(result, column):
        joined_dots = role("data", linestyle="-", linewidth=0.4, **style)
        ax.plot(fit.setup.records[experiment].t, tables[experiment][:, k], **joined_dots)
    scale = "" if fit.setup.scale.name == "linear" else f" ({fit.setup.scale.name} scale)"
    ax.set(xlabel=_timed("time", result), ylabel=fit.likelihood.residual_label + scale)
    return ax


def profile(result: "Result", ax: Axes | None = None, name: str | None = None) -> Axes:
    """The best loss at each value of a parameter, by default the delay."""
    ax = axes(ax)
    fit = result.inference
    name = name or fit.free[fit.focus].name
    table = result.profile(name)
    ax.plot(table[name], table["excess"], **role("delay", label=None))
    ax.axhline(1, **role("start", label="95% limit"))
    ax.plot(result.params[name], 0, **role("estimate", marker="o", linestyle="none"))
    ax.set_yscale("symlog", linthresh=1)
    is_time = any(parameter.lag for parameter in fit.free if parameter.name == name)
    label = _timed(symbol(name), result) if is_time else symbol(name)
    ax.set(xlabel=label, ylabel="rise of the best loss", ylim=(-0.2, None))
    ax.legend()
    return ax


def overview(result: "Result") -> Figure:
    """The fit to each measured column, above the residuals and the profile."""
    columns = sorted({trace.column for trace in _traces(result, None)})[:MOST_PANELS]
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
