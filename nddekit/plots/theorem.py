"""The state and its adjoint, as in Figure 1 of Stephany et al."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from .style import COLOURS, array, role, subplots

if TYPE_CHECKING:
    from nddekit.training.theorem import Adjoint


def adjoint(
    result: "Adjoint",
    data: Callable[[Any], Any] | None = None,
    ax: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """Draw the x of `nk.adjoint` above its λ, on a pair of Axes. `data` is a function of time."""
    top, bottom = subplots(2, sharex=True, figsize=(8, 5))[1] if ax is None else ax
    (start, T), tau = array(result.x.t[[0, -1]]), max(array(result.delays), default=0.0)
    t = np.linspace(start, T, 1001)
    x, lam = (array(curve(t)).reshape(len(t), -1) for curve in (result.x, result.lam))
    top.plot([start - tau, start], x[[0, 0]], **role("history"))
    top.plot(t, x, **role("estimate", label="model"))
    if data is not None:
        top.plot(t, array(data(t)).reshape(len(t), -1), **role("truth", label="data", lw=1.2))
    bottom.plot(t, lam, **role("adjoint"))
    bottom.plot([T, T + tau], [0, 0], **role("history", label="zero after $T$"))
    bottom.plot([T] * lam.shape[1], lam[-1], "o", **role("adjoint", label=r"$-\nabla g$"))

    arrow = {"arrowstyle": "-|>", "color": COLOURS["delay"], "lw": 1.5, "shrinkA": 0, "shrinkB": 0}
    for panel, edge, reach, words in [(top, start, -tau, "back"), (bottom, T, tau, "ahead")]:
        panel.axvspan(edge, edge + reach, color=COLOURS["history"], alpha=0.15, lw=0)
        panel.set_ymargin(0.25)
        if 0 < tau < (T - start) / 2:
            place, middle = panel.get_xaxis_transform(), (start + T) / 2
            ends = (middle + reach / 2, 0.87), (middle - reach / 2, 0.87)
            panel.annotate("", *ends, xycoords=place, arrowprops=arrow)
            panel.text(middle, 0.91, f"looks {words} by τ", transform=place, ha="center")
        lines, labels = panel.get_legend_handles_labels()
        once = dict(zip(labels, lines, strict=True))
        panel.legend(once.values(), once, loc="center left", bbox_to_anchor=(1, 0.5))
    top.set(ylabel="state $x(t)$", title="Forwards from the history  →")
    bottom.set(ylabel=r"adjoint $\lambda(t)$", xlabel="time $t$")
    bottom.set_title("←  Backwards from the end", loc="right")
    return top, bottom
