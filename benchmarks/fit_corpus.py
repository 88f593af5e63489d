"""Hard fits, which decide what the search needs: each heuristic is taken out in turn.

python -m benchmarks.fit_corpus [RUNS] [WORD ...]    only the fits and searches with these words

A run succeeds if it fits as well as a descent from the true parameters does. Each starts from a
random guess, within a factor of 10 of the truth, and has no bounds.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import numpy as np
import sympy
import torch

import nddekit as nk
from nddekit import systems
from nddekit.models.equation import EquationModel

from .timing import table

NOISE = 0.3  # of the signal's standard deviation


@nk.equation
def predation(t, prey, predator, r=1.0, yield_=0.8, death=0.9, tau=1.2):
    born = yield_ * prey(t - tau) * predator(t - tau)
    return r * prey(t) * (1 - prey(t) / 3) - prey(t) * predator(t), born - death * predator(t)


@nk.equation
def repressor(t, rna, protein, top=8.0, decay=0.25, loss=0.15, tau=9.0):
    return top / (1 + protein(t - tau) ** 4) - decay * rna(t), 0.3 * rna(t) - loss * protein(t)


@nk.equation
def two_loops(t, x, a=0.9, b=0.6, near=1.1, far=6.5):
    return -0.2 * x(t) - a * sympy.tanh(x(t - near)) - b * sympy.tanh(x(t - far))


@nk.equation
def ikeda(t, x, gain=2.6, rate=1.0, tau=7.0):
    return rate * (gain * sympy.sin(x(t - tau)) - x(t))


@nk.equation(inputs=["u"])
def plant(t, x, u, gain=2.0, lag=1.5, dead=13.3):
    return (gain * u(t - dead) - x(t)) / lag


@nk.equation(inputs=["u"])
def heater(t, T, u, gain=1.0, lag=50.0, dead=5.0, ambient=290.0):
    return (ambient - T(t) + gain * u(t - dead)) / lag


@dataclass(frozen=True, eq=False)
class HardFit:
    """The truth, how it is sampled, and what `nk.fit` is told."""

    name: str
    truth: EquationModel
    history: object
    t: np.ndarray
    options: dict = field(default_factory=dict)
    column: int = 0
    chaotic: bool = False  # then no single solution can be followed, and the delay decides

    def data(self, seed: int) -> np.ndarray | list[np.ndarray]:
        inputs = self.options.get("inputs")
        x = nk.solve(self.truth, self.history, self.t, inputs=inputs, rtol=1e-10).x
        clean = x.detach().numpy()[..., self.column]
        noisy = np.random.default_rng(seed).normal(clean, NOISE * clean.std())
        return list(noisy.T) if noisy.ndim > 1 else noisy

    def fit(self, start: dict[str, float], seed: int, **more):
        data = self.data(seed)
        t = [self.t] * len(data) if isinstance(data, list) else self.t
        options = {"history": self.history, **self.options, **more}
        options["process_noise"] = "auto" if self.chaotic else False
        return nk.fit(self.truth.equation(**start), t, data, seed=seed, **options)

    def guess(self, seed: int) -> dict[str, float]:
        rng = np.random.default_rng([seed, 1])
        guess = {}
        for name, value in self.truth.values().items():
            held = name in self.options.get("fixed", ())
            guess[name] = value.mean().item() * (1 if held else 10 ** rng.uniform(-1, 1))
        return guess

    def succeeds(self, seed: int) -> bool:
        try:
            result = self.fit(self.guess(seed), seed)
        except nk.SolveError:
            return False
        if self.chaotic:
            return abs(result.params["tau"] / self.truth.tau.item() - 1) < 0.01
        return result.rms < 1.0005 * reference(self, seed)


@cache
def reference(case: HardFit, seed: int) -> float:
    """The RMS residual of a descent from the truth. For subjects, it is that of the truth."""
    if isinstance(case, RealFit):
        return case.least
    if "individual" in case.options:
        x = nk.solve(case.truth, case.history, case.t).x.detach().numpy()[..., 0]
        return float(np.sqrt(np.mean((x.T - case.data(seed)) ** 2)))
    return case.fit(case.truth.numbers(), seed, search="local", history=case.history).rms


@dataclass(frozen=True, eq=False)
class RealFit(HardFit):
    """Measurements, whose least RMS residual is known from many descents or a closed form."""

    values: np.ndarray | None = None
    least: float = 0.0

    def data(self, seed: int) -> np.ndarray:
        return self.values


class RivalFit(HardFit):
    """sin t solves x' = -a x(t - τ) at every τ = (k + 1/2) π. Three must be found."""

    def data(self, seed: int) -> np.ndarray:
        return np.sin(self.t)

    def succeeds(self, seed: int) -> bool:
        result = self.fit({"a": 0.0, "b": -1.0, "tau": 1.0}, seed)
        found = [params["tau"] / np.pi - 0.5 for params in [result.params, *result.rivals]]
        return {round(k) for k in found} >= {0, 1, 2}


def real_fits() -> list[HardFit]:
    if nk.datasets.missing():
        print("The real records are left out. Fetch them with nk.datasets.download().")
        return []
    day, flies = nk.datasets.blowflies(4).query("day <= 200")[["day", "count"]].to_numpy().T
    t, power, kelvin = nk.datasets.heater().to_numpy().T
    step_test = heater(gain=0.36, lag=138.0, dead=15.0, ambient=300.0)
    heating = {"inputs": {"u": power}}
    return [
        RealFit("real, blowflies", systems.blowflies(), None, day, values=flies, least=1177.0),
        RealFit("real, heater", step_test, None, t, heating, values=kelvin, least=0.3702),
    ]


def span(end: float, samples: int) -> np.ndarray:
    return np.linspace(0, end, samples)


SWITCHING = nk.Series(np.arange(121), np.random.default_rng(0).choice([-1, 1], 121), "previous")
CORPUS = [
    HardFit("spikes, rτ = 3.3", systems.logistic(r=1.1, tau=3.0), 0.5, span(80, 161)),
    HardFit("spikes, rτ = 4.5", systems.logistic(r=1.5, tau=3.0), 0.5, span(100, 301)),
    HardFit("spikes, blowflies", systems.blowflies(P=20.0), 300.0, span(250, 126)),
    HardFit("long, 60 cycles", systems.logistic(tau=1.9), 0.5, span(480, 601)),
    HardFit("long, square waves", ikeda(), 0.3, span(250, 501)),
    HardFit(
        "long, chaos", systems.mackey_glass(), 1.2, span(2400, 801), {"fixed": ["n"]}, chaotic=True
    ),
    HardFit(
        "hidden, epidemic",
        systems.sir(beta=0.8, gamma=0.15, tau=6.0),
        (0.99, 0.01, 0.0),
        span(80, 81),
        {"observe": "I", "history": ("1 - I0", "I0", 0.0)},
        column=1,
    ),
    HardFit("hidden, predator", predation(), (1.0, 0.5), span(80, 161), {"observe": "prey"}),
    HardFit("hidden, gene", repressor(), (1.0, 0.2), span(300, 151), {"observe": "protein"}, 1),
    HardFit("all of Mackey-Glass", systems.mackey_glass(), 1.2, span(400, 201)),
    HardFit("two delays", two_loops(), 1.0, span(60, 201)),
    HardFit("dead time", plant(), 0.0, span(120, 241), {"inputs": {"u": SWITCHING}}),
    RivalFit(
        "rivals",
        systems.decay(a=0.0, b=-1.0, tau=np.pi / 2),
        torch.sin,
        span(10, 101),
        {"fixed": ["a"], "bounds": {"tau": (0.1, 9)}},
    ),
    HardFit(
        "subjects",
        systems.logistic(tau=[0.6, 1.0, 1.4, 1.8, 2.2, 2.6]),
        0.5,
        span(40, 61),
        {"individual": ["tau"]},
    ),
]


def without(name: str, stand_in: object) -> Callable:
    return lambda: patch(f"nddekit.fitting.{name}", stand_in)


SEARCHES = {
    "whole": nullcontext,
    "no horizon": without("search.horizons", lambda setup: [1.0]),
    "no bands": without("search.BANDED_DELAYS", 0),
    "no doubling": without("strategy._least_effort", lambda left, white: 1),
    "no segments": without("kalman.choice.try_segments", None),
    "no one by one": without("strategy.one_by_one", lambda likelihood, box, z, rng: z[None]),
}


def rows(cases: list[HardFit], searches: list[str], runs: int) -> Iterator[list[object]]:
    for case in cases:
        for seed in range(0 if case.chaotic else runs):
            reference(case, seed)
        row: list[object] = [case.name]
        for search in searches:
            started = time.process_time()
            with SEARCHES[search]():
                successes = sum(case.succeeds(seed) for seed in range(runs))
            row.append(f"{successes} ({(time.process_time() - started) / runs:.1f} s)")
        yield row


if __name__ == "__main__":
    runs, words = (int(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else (10, [])
    corpus = CORPUS + real_fits()
    cases = [case for case in corpus if any(word in case.name for word in words)] or corpus
    searches = [name for name in SEARCHES if any(word in name for word in words)] or list(SEARCHES)
    table([f"successes in {runs}", *searches], rows(cases, searches, runs))
