"""Ready-made problems for the dashboard. The first two are the experiments of Stephany et al."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nddekit import systems
from nddekit.objective import Objective
from nddekit.solver import solve


class Example(NamedTuple):
    """Something to learn, and how to show it."""

    objective: Objective
    ranges: dict[str, tuple[float, float]]
    lr: float
    threshold: float
    truth: dict[str, float]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    fixed: Iterable[str] = ()


def _example(
    equation: Any, history: Any, end: float, lr: float, **plan: tuple[float, ...]
) -> Example:
    """`plan` gives each learned parameter (truth, start), and the landscape's also (low, high)."""
    t, truth = np.linspace(0, end, 101), {name: row[0] for name, row in plan.items()}
    data = solve(equation(**truth), history, t).x
    model = equation(**{name: row[1] for name, row in plan.items()})
    ranges = {name: (row[2], row[3]) for name, row in plan.items() if len(row) == 4}
    fixed = [name for name in equation.parameters if name not in plan]
    objective = Objective(model, t, data, history, "integral", {})
    return Example(objective, ranges, lr, 1e-5, truth, fixed=fixed)


EXAMPLES: dict[str, Callable[[], Example]] = {
    "delayed logistic": partial(
        _example,
        systems.logistic,
        2.0,
        10,
        0.05,
        tau=(1, 1.75, 0, 6),
        r=(1, 1.75, 0, 2.5),
        a=(1, 1.75),
    ),
    "delayed decay": partial(
        _example, systems.decay, 2.0, 10, 0.1, tau=(1, 2, 0, 6), b=(-2, -3, -4, 0), a=(-2, -3)
    ),
}
