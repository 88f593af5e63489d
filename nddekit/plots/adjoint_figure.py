"""The state and its adjoint, as in Figure 1 of Stephany et al."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from nddekit.style import COLOURS, array, role, subplots

if TYPE_CHECKING:
    from nddekit.training.theorem import Adjoint

POINTS = 1001  # More than the figure has pixels across.
ARROW = {"arrowstyle": "-|>", "color": COLOURS["delay"], "lw": 1.5, "shrinkA": 0, "shrinkB": 0}
ARROW_HEIGHT = 0.87


def adjoint(
    result: "Adjoint",
    data: Callable[[np.ndarray], ArrayLike] | None = None,
    ax: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """Draw the x of `nk.adjoint` above its λ, on a pair of Axes. `data` is a function of time."""
    top, bottom = subplots(2, sharex=True, figsize=(8, 5))[1] if ax is None else ax
    start, T = array(result.x.t[[0, -1]])
    tau = max(array(result.delays), default=0.0)
    t = np.linspace(start, T, POINTS)
    x = array(result.x(t)).reshape(len(t), -1)
    lam = array(result.lam(t)).reshape(len(t), -1)

    top.plot([start - tau, start], x[[0, 0]], **role("history"))
    top.plot(t, x, **role("estimate", label="model"))
    if data is not None:
        top.plot(t, array(data(t)).reshape(len(t), -1), **role("truth", label="data", lw=1.2))
    bottom.plot(t, lam, **role("adjoint"))
    bottom.plot([T, T + tau], [0, 0], **role("history", label="zero after $T$"))
    bottom.plot([T] * lam.shape[1], lam[-1], "o", **role("adjoint", label=r"$-\nabla g$"))

    _mark_delay(top, (start, T), edge=start, reach=-tau)
    _mark_delay(bottom, (start, T), edge=T, reach=tau)
    for panel in (top, bottom):
        lines, labels = panel.get_legend_handles_labels()
        once = dict(zip(labels, lines, strict=True))  # The states of a system share their labels.
        panel.legend(once.values(), once, loc="center left", bbox_to_anchor=(1, 0.5))
    top.set(ylabel="state $x(t)$", title="Forwards from the history  →")
    bottom.set(ylabel=r"adjoint $\lambda(t)$", xlabel="time $t$")
    bottom.set_title("←  Backwards from the end", loc="right")
    return top, bottom


def _mark_delay(ax: Axes, span: tuple[float, float], edge: float, reach: float) -> None:
    """Shade the stretch that is read beyond `edge`, and draw an arrow as long as the delay."""
    ax.axvspan(edge, edge + reach, color=COLOURS["history"], alpha=0.15, lw=0)
    ax.set_ymargin(0.25)  # This leaves room for the arrow above the curves.
    start, T = span
    if not 0 < abs(reach) < (T - start) / 2:
        return
    middle = (start + T) / 2
    place = ax.get_xaxis_transform()  # Heights are fractions of the panel.
    head = (middle + reach / 2, ARROW_HEIGHT)
    tail = (middle - reach / 2, ARROW_HEIGHT)
    ax.annotate("", head, tail, xycoords=place, arrowprops=ARROW)
    words = "looks ahead by τ" if reach > 0 else "looks back by τ"
    ax.text(middle, ARROW_HEIGHT + 0.04, words, transform=place, ha="center")
