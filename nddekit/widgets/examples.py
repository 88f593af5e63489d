"""Ready-made problems for the dashboard. The first two are the experiments of Stephany et al."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from nddekit import systems
from nddekit.models.equation import Equation
from nddekit.solver import solve
from nddekit.training.objective import Objective

Ranges = dict[str, tuple[float, float]]  # the landscape's axes. The first also has the slider


class Example(NamedTuple):
    """Something to learn, and how to show it."""

    objective: Objective
    ranges: Ranges
    lr: float
    threshold: float
    truth: dict[str, float]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    fixed: Iterable[str] = ()


def _example(
    equation: Equation,
    history: float | list[float],
    end: float,
    lr: float,
    truth: dict[str, float],
    start: dict[str, float],
    ranges: Ranges,
) -> Example:
    """Clean data from the truth. Only the parameters that `start` names are learned."""
    t = np.linspace(0, end, 101)
    data = solve(equation(**truth), history, t).x
    objective = Objective(equation(**truth | start), t, data, history, "integral", {})
    fixed = [name for name in equation.parameters if name not in start]
    return Example(objective, ranges, lr, 1e-5, truth, fixed=fixed)


EXAMPLES: dict[str, Callable[[], Example]] = {
    "delayed logistic": partial(
        _example,
        systems.logistic,
        history=2.0,
        end=10,
        lr=0.05,
        truth={"r": 1, "a": 1, "tau": 1},
        start={"r": 1.75, "a": 1.75, "tau": 1.75},
        ranges={"tau": (0, 6), "r": (0, 2.5)},
    ),
    "delayed decay": partial(
        _example,
        systems.decay,
        history=2.0,
        end=10,
        lr=0.1,
        truth={"a": -2, "b": -2, "tau": 1},
        start={"a": -3, "b": -3, "tau": 2},
        ranges={"tau": (0, 4), "b": (-4, 0)},
    ),
    "El Niño": partial(
        _example,
        systems.el_nino,
        history=1.0,
        end=40,
        lr=0.05,
        truth={"alpha": 0.75, "tau": 6},
        start={"alpha": 1.1, "tau": 7},
        ranges={"tau": (0, 16), "alpha": (0.3, 1.5)},
    ),
    "Mackey-Glass": partial(
        _example,
        systems.mackey_glass,
        history=0.5,
        end=12,
        lr=0.02,
        truth={"beta": 2, "gamma": 1, "n": 9.65, "tau": 2},
        start={"beta": 1.5, "tau": 2.4},
        ranges={"tau": (0, 6), "beta": (1, 3)},
    ),
    "planar tanh": partial(
        _example,
        systems.planar_tanh,
        history=[1.0, 2.0],
        end=12,
        lr=0.05,
        truth={"a12": 1, "tau": 1.5},
        start={"a12": 2, "tau": 2},
        ranges={"tau": (0, 5), "a12": (0, 3)},
    ),
}
