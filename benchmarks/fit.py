"""`nk.fit` against jitcdde under SciPy's differential evolution, and on longer records.

Both sides are compiled beforehand. benchmarks/fit_study.py measures their success rates.
"""

from collections.abc import Callable, Iterator

import numpy as np

import nddekit as nk

from .fit_cases import CASES
from .timing import duration, once, race, table

RUNS = 5


def against_the_peer() -> Iterator[list[object]]:
    for case in CASES:
        pairs = [
            race(lambda: case.fit(seed).interval("tau"), lambda: case.peer_fit(seed), rounds=3)  # noqa: B023
            for seed in range(RUNS)
        ]
        ours, theirs = np.mean(pairs, axis=0)
        yield [case.name, duration(ours), duration(theirs), "10×", f"{theirs / ours:.0f}×"]


def timed(work: str, model, history: float, t: np.ndarray, **options) -> list[object]:
    x = nk.solve(model, history, t).x.detach().numpy()
    data = x + np.random.default_rng(0).normal(0, 0.1 * x.std(), x.shape)
    start = model.replace(tau=3.0)
    seconds = once(lambda: nk.fit(start, t, data, history=history, **options))
    return [f"{work}, {len(t):,} samples", duration(seconds)]


@nk.equation
def oral(t, gut, C, ka=1.0, ke=0.1, V=30.0, lag=0.2):
    return -ka * gut(t), ka * gut(t - lag) / V - ke * C(t)


def subjects() -> Callable[[], str]:
    """A simulated trial of the size of the theophylline study, with no bounds."""
    rng = np.random.default_rng(0)
    hours = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    truth = oral(ka=rng.lognormal(0.9, 0.7, 12), V=rng.normal(34, 5, 12), ke=0.08, lag=0.17)
    blood = nk.solve(truth, [0, 0], hours, x0=[320, 0]).x.detach().numpy()[:, :, 1]
    data = list(rng.normal(blood, 0.5).T)
    options = {"observe": "C", "history": 0, "x0": (320, None), "individual": ["ka", "V"]}
    return lambda: str(nk.fit(oral(), [hours] * 12, data, **options))


def other_work() -> Iterator[list[object]]:
    for n in (101, 1001, 100_001):
        yield timed("logistic, no bounds", nk.systems.logistic(), 2.0, np.linspace(0, 10, n))
    for n in (3001, 10_001):
        yield timed("chaotic, no bounds", nk.systems.mackey_glass(), 1.2, np.arange(n), fixed=["n"])
    yield ["logistic, AR(1) noise", duration(once(lambda: CASES[0].fit(0, 0.8)))]
    result = CASES[0].fit(0)
    yield ["its report", duration(once(lambda: str(result)))]
    yield ["its profile", duration(once(result.profile))]
    yield ["its bootstrap, 1,000 runs", duration(once(lambda: result.bootstrap(1000)))]
    yield ["twelve subjects, 26 parameters, and the report", duration(once(subjects()))]


if __name__ == "__main__":
    table(["fit", "nk.fit", "jitcdde and evolution", "target", "speed-up"], against_the_peer())
    table(["work (target: about a second)", "time"], other_work())
