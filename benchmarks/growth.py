"""Time and memory of each public call, as each dimension of its job grows tenfold.

python -m benchmarks.growth [WORD] runs the rows whose names hold that word.
"""

import ctypes
import functools
import inspect
import io
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import sympy
import torch

import nddekit as nk
from nddekit import layers, plots, stability

from .timing import duration, least, once, ratio, table

SMALL = {"span": 20, "points": 1000, "batch": 100, "states": 10, "delays": 2, "history": 100}
LEAST = {"span": 20, "points": 200, "batch": 1, "states": 1, "delays": 1, "history": 0}


@functools.cache
def ring(states: int, delays: tuple[float, ...]) -> Any:
    """A ring of neurons, each inhibited by its neighbour's delayed activity."""

    def rhs(t: Any, *rest: Any) -> list[Any]:
        *x, gain, tau = rest
        heard = [sum(y(t - tau * lag) for lag in delays) / len(delays) for y in x]
        return [-x[i](t) - gain * sympy.tanh(heard[i - 1]) for i in range(states)]

    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = {"t": empty} | {f"x{i}": empty for i in range(states)} | {"gain": 2.5, "tau": 1.0}
    rhs.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, default=value) for name, value in names.items()]
    )
    return nk.equation(rhs)


class Job:
    """The ring as one kind of model, with noisy data from it, at the given sizes."""

    def __init__(self, kind: str, size: dict[str, int]) -> None:
        vars(self).update(size)
        rng = np.random.default_rng(0)
        self.kind, self.lags = kind, tuple(rng.uniform(1, 2, self.delays))
        self.x0 = rng.normal(size=(self.batch, self.states)[self.batch == 1 :])
        if self.history:
            s = np.linspace(-2.5, 0, self.history)
            self.x0 = nk.Series(s, np.cos(s)[:, None])
        self.t = np.linspace(0, self.span, self.points)
        self.equation = ring(self.states, self.lags)
        x = nk.solve(self.equation(), self.x0, self.t).x.detach().numpy()
        self.data = rng.normal(x, 0.05)
        self.delay = "tau" if kind == "equation" else "delays" + "[0]" * (self.delays > 1)
        self.over = {self.delay: np.linspace(0.5, 1.5, 20)}

    @property
    def model(self) -> Any:
        if self.kind == "equation":
            return self.equation()
        return nk.DDE(lambda t, x, *y: -x - 2.5 * (sum(y) / len(y)).roll(1, -1).tanh(), self.lags)

    def loss(self, model: Any, **options: Any) -> torch.Tensor:
        return nk.solve(model, self.x0, self.t, **options).x.square().sum()

    @functools.cached_property
    def result(self) -> Any:
        return fit(self)

    @functools.cached_property
    def file(self) -> Path:
        table = pd.DataFrame(self.data.repeat(100, axis=0)).add_prefix("x")
        table.insert(0, "time", pd.date_range("2024-03-01", periods=len(table), freq="s"))
        path = Path(FOLDER.name, f"{self.points}-{self.states}.csv")
        table.to_csv(path, index=False, float_format="%.6g")
        return path


def check_gradient(job: Job) -> None:
    model = job.model
    nk.check_gradient(lambda: job.loss(model), model)


def fit(job: Job) -> Any:
    return nk.fit(job.equation(tau=0.5, gain=1.0), job.t, job.data, history=job.x0)


def layer(job: Job) -> layers.NeuralDDE:
    torch.manual_seed(0)
    field = layers.MLP(job.states, job.delays).double()
    return layers.NeuralDDE(field, job.lags, learn_delays=True, method="rk4", dt=0.25)


def windows(job: Job) -> None:
    layers.Windows(job.t, job.data, length=2, reach=3).train(layer(job), steps=5)


def picture(ax: Any) -> None:
    ax.figure.savefig(io.BytesIO(), format="png")
    plt.close(ax.figure)


FOLDER = tempfile.TemporaryDirectory()
BOTH, EQUATION, FIELD = ("equation", "dde"), ("equation",), ("dde",)
ALL, SINGLE = " ".join(SMALL), "span points states delays"
# name: the kinds of model, the dimensions that the call has, and the call
CALLS: dict[str, tuple[tuple[str, ...], str, Callable[[Job], Any]]] = {
    "solve": (BOTH, ALL, torch.no_grad()(lambda j: j.loss(j.model))),
    "backward": (BOTH, ALL, lambda j: j.loss(j.model).backward()),
    "backprop": (BOTH, SINGLE, lambda j: j.loss(j.model, gradient="backprop").backward()),
    "adjoint": (
        BOTH,
        "span states delays",
        lambda j: nk.adjoint(j.model, j.x0, [0, j.span], lambda t, x: x.square().sum()),
    ),
    "adjoint_equation": (
        EQUATION,
        "states delays",
        lambda j: nk.adjoint_equation(j.equation)._repr_latex_(),
    ),
    "check_gradient": (BOTH, ALL, check_gradient),
    "train, 5 epochs": (
        BOTH,
        ALL,
        lambda j: nk.train(j.model, j.t, j.data, history=j.x0, epochs=5, lr=0.01),
    ),
    "landscape, 20 points": (
        BOTH,
        ALL,
        lambda j: nk.landscape(j.model, j.t, j.data, j.over, history=j.x0),
    ),
    "explore": (BOTH, SINGLE, lambda j: nk.explore(j.model, j.x0, j.t)),
    "dashboard": (BOTH, SINGLE, lambda j: nk.dashboard(j.model, j.t, j.data, history=j.x0)),
    "fit, with its report": (EQUATION, SINGLE + " history", lambda j: repr(fit(j))),
    "a fit's band": (EQUATION, SINGLE, lambda j: j.result.band(j.t)),
    "a fit's profile": (EQUATION, SINGLE, lambda j: j.result.profile()),
    "a fit's bootstrap": (EQUATION, SINGLE, lambda j: j.result.bootstrap()),
    "a fit's plot": (EQUATION, SINGLE, lambda j: picture(j.result.plot().axes[0])),
    "equilibria": (EQUATION, "states delays", lambda j: stability.equilibria(j.model)),
    "roots": (EQUATION, "states delays", lambda j: stability.roots(j.model)),
    "critical_delay": (EQUATION, "states delays", lambda j: stability.critical_delay(j.model)),
    "chart, 20 points": (EQUATION, "states delays", lambda j: stability.chart(j.model, j.over)),
    "bifurcation, 20 points": (
        EQUATION,
        "span states delays",
        lambda j: stability.bifurcation(j.model, j.x0, j.over, span=5 * j.span),
    ),
    "lyapunov": (
        EQUATION,
        "span states delays",
        lambda j: stability.lyapunov(j.model, j.x0, span=50 * j.span),
    ),
    "NeuralDDE": (FIELD, ALL, lambda j: layer(j)(j.x0, j.t).square().sum().backward()),
    "Windows, 5 steps": (FIELD, SINGLE, windows),
    "learn": (FIELD, "points states", lambda j: layers.learn(j.t, j.data, (0.5, 3))),
    "read, 100 rows a point": (EQUATION, "points states", lambda j: nk.read(j.file)),
    "plots.series": (EQUATION, "points states", lambda j: picture(plots.series(j.t, j.data))),
}


def resident(name: str) -> int:
    """A figure for this process's memory, in kB. This needs Linux."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cost(call: Callable[[Job], Any], job: Job) -> tuple[float, float]:
    """The least seconds of up to five calls, and the MB by which the first raised the memory."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    first = once(lambda: call(job))
    memory = (resident("VmHWM") - before) / 1e3
    return min(first, least(lambda: call(job), calls=4)), memory


def rows(word: str) -> Iterator[list[str]]:
    for name, (kinds, dimensions, call) in CALLS.items():
        for kind in kinds:
            label = name + ", `nk.DDE`" * (kind == "dde" and len(kinds) > 1)
            if word not in label:
                continue
            call(Job(kind, LEAST))
            cells, most = [duration(cost(call, Job(kind, LEAST))[0])], 0.0
            for dimension, size in SMALL.items():
                if dimension not in dimensions:
                    cells.append("")
                    continue
                jobs = (Job(kind, LEAST | {dimension: k * size}) for k in (1, 10))
                (small, _), (large, memory) = (cost(call, job) for job in jobs)
                cells.append(f"{duration(large)} ({ratio(large / small, 2)})")
                most = max(most, memory)
            yield [label, *cells, f"{most:.0f}"]


if __name__ == "__main__":
    sizes = [f"{name} {10 * size:,}" for name, size in SMALL.items()]
    table(["call", "least", *sizes, "MB"], rows("".join(sys.argv[1:])))
