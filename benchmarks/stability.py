"""A bifurcation diagram and Lyapunov exponents of the Mackey-Glass equation, against jitcdde."""

import contextlib
import math
import tempfile
import warnings

import jitcdde
import numpy as np
import symengine

import nddekit as nk
from benchmarks.timing import duration, once, race, table

MODEL, HISTORY = nk.systems.mackey_glass(beta=0.2, gamma=0.1, n=10.0), 1.2
DELAYS = np.linspace(2, 30, 500)
TRANSIENT, SPAN, SAMPLES = 3000, 1500, 2003  # nddekit's defaults for these delays
TAU = symengine.Symbol("tau")


def peer(kind, tau, longest, **options):
    """Compiled before any clock starts."""
    delayed = jitcdde.y(0, jitcdde.t - tau)
    f = [0.2 * delayed / (1 + delayed**10) - 0.1 * jitcdde.y(0)]
    solver = kind(f, max_delay=longest, verbose=False, **options)
    with contextlib.chdir(tempfile.gettempdir()):  # setuptools would read this project's files
        solver.compile_C(simplify=False)
    return solver


def peer_diagram(solver, delays):
    """Peaks and troughs for each delay, at the same tolerance and from the same samples."""
    times, found = np.linspace(TRANSIENT, TRANSIENT + SPAN, SAMPLES).tolist(), []
    for tau in delays:
        solver.purge_past()
        solver.constant_past([HISTORY])
        solver.set_parameters(tau)
        solver.set_integration_parameters(rtol=1e-6, atol=1e-12)
        solver.adjust_diff()
        x = np.concatenate([solver.integrate(t) for t in times])
        found.append(x[1:-1][np.diff(np.sign(np.diff(x))) != 0])
    return found


def diagram_row():
    solver = peer(jitcdde.jitcdde, TAU, DELAYS.max(), control_pars=[TAU])

    def ours():
        over = {"tau": DELAYS}
        return nk.stability.bifurcation(MODEL, HISTORY, over, transient=TRANSIENT, span=SPAN)

    diagram, extrema = ours(), []
    theirs = once(lambda: extrema.extend(peer_diagram(solver, DELAYS)))
    (own,) = race(ours, rounds=3)
    gap = max(
        abs(diagram.extrema[diagram.values == tau].max() - found.max())
        for tau, found in zip(DELAYS, extrema, strict=True)
        if 5 < tau < 16  # cycles, where two solvers can be compared
    )
    return duration(own), duration(theirs), f"{theirs / own:.1f}×", "10×", f"{gap:.0e}"


def lyapunov_row(tau):
    solver = peer(jitcdde.jitcdde_lyap, tau, tau, n_lyap=1)
    solver.constant_past([HISTORY])
    solver.set_integration_parameters(rtol=1e-6, atol=1e-12)
    solver.step_on_discontinuities()
    times, local = solver.t + 10 * tau * np.arange(1, 511), []  # 100 delays, then 5,000
    theirs = once(lambda: local.extend(solver.integrate(t)[1][0] for t in times))
    blocks = np.reshape(local[10:], (20, -1)).mean(axis=1)
    model = MODEL.replace(tau=tau)
    (own,) = race(lambda: nk.stability.lyapunov(model, HISTORY), rounds=3)
    error = blocks.std(ddof=1) / math.sqrt(len(blocks))
    exponents = f"{nk.stability.lyapunov(model, HISTORY):.5f}", f"{blocks.mean():.5f} ± {error:.5f}"
    return tau, *exponents, duration(own), duration(theirs), f"{theirs / own:.1f}×", "2×"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The target time")  # jitcdde, on samples within one step
    header = ["nddekit", "jitcdde", "ratio", "target", "largest gap between peaks"]
    table(["500-value diagram", *header], [("τ from 2 to 30", *diagram_row())])
    header = ["τ", "Lyapunov exponent", "jitcdde's, ± standard error", *header[:4]]
    table(header, map(lyapunov_row, (4.0, 7.0, 17.0, 30.0)))
