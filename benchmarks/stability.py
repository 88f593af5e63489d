"""A bifurcation diagram and Lyapunov exponents of the Mackey-Glass equation, against jitcdde."""

import math

import jitcdde
import numpy as np

import nddekit as nk
from benchmarks.peers import Jitcdde, compile_c
from benchmarks.timing import duration, once, race, table

MODEL, HISTORY = nk.systems.mackey_glass(beta=0.2, gamma=0.1, n=10.0), 1.2
DELAYS = np.linspace(2, 30, 500)
TRANSIENT, SPAN, SAMPLES = 3000, 1500, 2003  # nddekit's defaults for these delays


def rhs(y, t, tau):
    delayed = y(0, t - tau)
    return 0.2 * delayed / (1 + delayed**10) - 0.1 * y(0)


def peer_diagram(solver, delays):
    """Peaks and troughs for each delay, at the same tolerance and from the same samples."""
    times = [0.0, *np.linspace(TRANSIENT, TRANSIENT + SPAN, SAMPLES).tolist()]
    solutions = (solver([tau], HISTORY, times)[1:] for tau in delays)
    return [x[1:-1][np.diff(np.sign(np.diff(x))) != 0] for x in solutions]


def diagram_row():
    solver = Jitcdde(rhs, 1, DELAYS.max())  # compiled before any clock starts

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
    f = [rhs(jitcdde.y, jitcdde.t, tau)]
    solver = jitcdde.jitcdde_lyap(f, n_lyap=1, max_delay=tau, verbose=False)
    compile_c(solver)
    solver.constant_past([HISTORY])
    solver.set_integration_parameters(rtol=1e-6, atol=1e-9)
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
    header = ["nddekit", "jitcdde", "ratio", "target", "largest gap between peaks"]
    table(["500-value diagram", *header], [("τ from 2 to 30", *diagram_row())])
    header = ["τ", "Lyapunov exponent", "jitcdde's, ± standard error", *header[:4]]
    table(header, map(lyapunov_row, (4.0, 7.0, 17.0, 30.0)))
