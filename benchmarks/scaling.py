"""First-use costs, and how the time of a gradient grows with each dimension of the job."""

import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy
import torch

import nddekit as nk

from .timing import duration, once, race, table

BASE = {"span": 20, "outputs": 1000, "batch": 100, "states": 10, "delays": 2, "samples": 100}


def ring(states: int, delays: np.ndarray) -> Any:
    """A ring of neurons, each inhibited by its neighbour's delayed activity."""

    def rhs(t: Any, *rest: Any) -> list[Any]:
        *x, gain, stretch = rest
        heard = [sum(y(t - stretch * tau) for tau in delays) / len(delays) for y in x]
        return [-x[i](t) - gain * sympy.tanh(heard[i - 1]) for i in range(states)]

    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = {"t": empty} | {f"x{i}": empty for i in range(states)} | {"gain": 2.5, "stretch": 1.0}
    rhs.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, default=value) for name, value in names.items()]
    )
    return nk.equation(rhs)()


def job(kind: str, dimension: str, factor: int) -> Callable[[], None]:
    size = {"span": 20, "outputs": 100, "batch": 1, "states": 1, "delays": 1, "samples": 0}
    size[dimension] = BASE[dimension] * factor
    rng = np.random.default_rng(0)
    delays = rng.uniform(1, 2, size["delays"])
    history = rng.normal(size=(size["batch"], size["states"]))
    if size["samples"]:
        s = np.linspace(-2, 0, size["samples"])
        history = nk.Series(s, np.cos(s)[:, None])
    if kind == "equation":
        model = ring(size["states"], delays)
    else:
        model = nk.DDE(lambda t, x, *y: -x - 2.5 * (sum(y) / len(y)).roll(1, -1).tanh(), delays)
    t = torch.linspace(0, size["span"], size["outputs"], dtype=torch.float64)
    return lambda: nk.solve(model, history, t).x.square().sum().backward()


def growth() -> Iterator[list[str]]:
    for dimension, size in BASE.items():
        row = [f"{dimension}: {size:,} → {10 * size:,}"]
        for kind in ("equation", "dde"):
            small, large = race(job(kind, dimension, 1), job(kind, dimension, 10), rounds=1)
            row.append(f"{duration(small)} → {duration(large)} ({large / small:.2g}×)")
        yield row


def first_uses() -> Iterator[list[str]]:
    def python(code: str, **env: str) -> float:
        command = [sys.executable, "-c", code]
        return once(
            lambda: subprocess.run(command, env=os.environ | env, check=True, capture_output=True)
        )

    solve = "import nddekit as nk; nk.solve(nk.systems.logistic(), 2.0, [0, 1])"
    yield ["starting Python and importing torch", duration(python("import torch"))]
    yield ["the same, with nddekit", duration(python("import nddekit"))]
    with tempfile.TemporaryDirectory() as cache:
        yield [
            "to the first solve, compiling the engine",
            duration(python(solve, NUMBA_CACHE_DIR=cache)),
        ]
        yield ["to the first solve, from the cache", duration(python(solve, NUMBA_CACHE_DIR=cache))]
    model = ring(100, np.array([0.5]))
    yield ["compiling 100 states", duration(once(lambda: nk.solve(model, 1.0, [0, 1])))]


if __name__ == "__main__":
    table(["first use", "time"], first_uses())
    table(["ten times the", "equation", "`nk.DDE`"], growth())
