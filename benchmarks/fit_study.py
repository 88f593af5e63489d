"""How often `nk.fit` finds the delay, how precisely, and how often its interval holds the truth.

python -m benchmarks.fit_study [RUNS]          about ten minutes of processor time at 1,000
python -m benchmarks.fit_study [RUNS] peer     jitcdde under differential evolution instead
"""

import sys
from collections.abc import Iterator

import numpy as np

from .fit_cases import CASES
from .timing import table


def ours(runs: int) -> Iterator[list[object]]:
    for case, correlation in [(c, 0.0) for c in CASES] + [(c, 0.8) for c in CASES[:2]]:
        results = (case.fit(seed, correlation) for seed in range(runs))
        tau, low, high = np.transpose([(r.params["tau"], *r.interval("tau")) for r in results])
        truth, bound = case.truth["tau"], case.cramer_rao()
        error = np.sqrt(np.mean((tau - truth) ** 2))
        yield [
            case.name,
            f"AR(1), {correlation}" if correlation else "white",
            f"{np.sum(case.found(tau))} of {runs}",
            f"{error:.4f}" + ("" if correlation else f" ({error / bound:.2f} × {bound:.4f})"),
            f"{np.mean((low <= truth) & (truth <= high)):.1%}",
        ]


def theirs(runs: int) -> Iterator[list[object]]:
    for case in CASES:
        yield [case.name, f"{sum(case.found(case.peer_fit(s)) for s in range(runs))} of {runs}"]


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    if "peer" in sys.argv:
        table(["system", "τ within 5%"], theirs(runs))
    else:
        table(
            ["system", "noise", "τ within 5%", "RMS error of τ (× bound)", "coverage"], ours(runs)
        )
