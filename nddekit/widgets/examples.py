"""Ready-made problems for the dashboard. The first two are the experiments of Stephany et al."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from nddekit import systems
from nddekit.solver import solve
from nddekit.training.objective import Objective


class Example(NamedTuple):
    """Something to learn, and how to show it."""

    objective: Objective
    ranges: dict[str, tuple[float, float]]
    lr: float
    threshold: float
    truth: dict[str, float]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    fixed: Iterable[str] = ()


# equation, history, T, learning rate, truth, start, and the landscape's axes
_PLANS: dict[str, tuple] = {
    "delayed logistic": (
        *(systems.logistic, 2.0, 10, 0.05),
        {"r": 1, "a": 1, "tau": 1},
        {"r": 1.75, "a": 1.75, "tau": 1.75},
        {"tau": (0, 6), "r": (0, 2.5)},
    ),
    "delayed decay": (
        *(systems.decay, 2.0, 10, 0.1),
        {"a": -2, "b": -2, "tau": 1},
        {"a": -3, "b": -3, "tau": 2},
        {"tau": (0, 4), "b": (-4, 0)},
    ),
    "El Niño": (
        *(systems.el_nino, 1.0, 40, 0.05),
        {"alpha": 0.75, "tau": 6},
        {"alpha": 1.1, "tau": 7},
        {"tau": (0, 16), "alpha": (0.3, 1.5)},
    ),
    "Mackey-Glass": (
        *(systems.mackey_glass, 0.5, 12, 0.02),
        {"beta": 2, "gamma": 1, "n": 9.65, "tau": 2},
        {"beta": 1.5, "tau": 2.4},
        {"tau": (0, 6), "beta": (1, 3)},
    ),
    "planar tanh": (
        *(systems.planar_tanh, [1.0, 2.0], 12, 0.05),
        {"a12": 1, "tau": 1.5},
        {"a12": 2, "tau": 2},
        {"tau": (0, 5), "a12": (0, 3)},
    ),
}


def _example(name: str) -> Example:
    equation, history, end, lr, truth, start, ranges = _PLANS[name]
    t = np.linspace(0, end, 101)
    data = solve(equation(**truth), history, t).x
    objective = Objective(equation(**truth | start), t, data, history, "integral", {})
    fixed = [name for name in equation.parameters if name not in start]
    return Example(objective, ranges, lr, 1e-5, truth, fixed=fixed)


EXAMPLES: dict[str, Callable[[], Example]] = {name: partial(_example, name) for name in _PLANS}
