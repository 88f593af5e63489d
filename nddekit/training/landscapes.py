"""The loss over a grid of one or two parameters."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from nddekit.checks import grid
from nddekit.errors import SolveError
from nddekit.models.equation import EquationModel
from nddekit.progress import progress
from nddekit.solver import solve

from . import parameters
from .objective import Loss, Objective
from .parameters import Model, Place
from .rest import check_start, warn_of_motion, was_moving

MAX_POINTS = 25_000_000
BATCH = 2**20  # numbers in the solutions of one batch


@dataclass(repr=False)
class Landscape:
    """`loss` has one axis for each item of `axes`, in order, and NaN where the solve failed."""

    axes: dict[str, np.ndarray]
    loss: np.ndarray

    @property
    def failed(self) -> int:
        """How many of the solves failed, as when the solution blows up."""
        return int(np.isnan(self.loss).sum())

    def minima(self) -> list[dict[str, float]]:
        """Inner grid points that are lower than all their neighbours, lowest first."""
        from scipy.ndimage import minimum_filter

        height = np.nan_to_num(self.loss, nan=np.inf, posinf=np.inf)
        ring = np.ones((3,) * height.ndim, bool)
        ring[(1,) * height.ndim] = False
        around = minimum_filter(height, footprint=ring, mode="nearest")
        pits = sorted(map(tuple, np.argwhere(height < around)), key=height.__getitem__)
        return [
            {name: float(self.axes[name][i]) for name, i in zip(self.axes, pit, strict=True)}
            for pit in pits
        ]

    def __repr__(self) -> str:
        size = " × ".join(f"{len(values)} of {name}" for name, values in self.axes.items())
        failures = f"; {self.failed:,} of the solves failed" if self.failed else ""
        return f"Landscape({size}{failures})"


def _batched(
    objective: Objective, points: dict[Place, np.ndarray], count: int, state: torch.Size
) -> np.ndarray:
    """One compiled call for all the points, on an axis in front of any batch that there is."""
    model = cast(EquationModel, objective.model)
    history = objective.history
    options: dict[str, Any] = objective.options | {"on_failure": "nan"}
    stacks: dict[str, torch.Tensor] = {}
    with torch.no_grad():
        for (name, index), column in points.items():
            tensor = objective.tensors[name]
            stack = stacks.setdefault(name, tensor.double()[..., None].repeat_interleave(count, -1))
            stack[index] = torch.from_numpy(column)
        values = {}
        for name, stack in stacks.items():
            if name in model.equation.defaults:
                shape = model.equation.shapes[name]
                values[name] = stack.expand(*state[:-1], *shape, count).movedim(-1, 0)
            else:
                history = stack.expand(*state, count).movedim(-1, 0)
        x = solve(model.replace(**values), history, objective.t, **options).x
        return objective.each(x).cpu().numpy()


def _one_by_one(objective: Objective, points: dict[Place, np.ndarray], count: int) -> np.ndarray:
    """The members of an `nk.DDE` batch share their delays, so each point is a solve of its own."""
    losses = np.full(count, np.nan)
    with parameters.borrowed(objective.tensors):
        for k in range(count):
            for (name, index), column in points.items():
                objective.tensors[name].data[index] = column[k]
            with contextlib.suppress(SolveError):
                losses[k] = objective(objective.solve().x).item()
    return losses


def scan(objective: Objective, land: Landscape, pause: float) -> Iterator[int]:
    """Fill in `land.loss`. About every `pause` seconds, yield the number of new points."""
    places = parameters.locate(objective.tensors, land.axes).values()
    in_module = any(name.startswith("history.") for name, _ in places)
    compiled = isinstance(objective.model, EquationModel) and not in_module
    losses: Callable[..., np.ndarray] = _one_by_one
    if compiled:
        with torch.no_grad():
            options: dict[str, Any] = objective.options | {"on_failure": "nan"}
            x = solve(objective.model, objective.history, objective.t, **options).x
        losses = functools.partial(_batched, state=x.shape[1:])
    largest = BATCH // objective.data.numel() + 1
    done = 0
    count = 16 if compiled else 1
    while done < land.loss.size:
        start = time.perf_counter()
        count = min(count, land.loss.size - done)
        indices = np.unravel_index(np.arange(done, done + count), land.loss.shape)
        columns = [axis[i] for axis, i in zip(land.axes.values(), indices, strict=True)]
        land.loss[indices] = losses(objective, dict(zip(places, columns, strict=True)), count)
        growth = min(pause / (time.perf_counter() - start), 8)  # later points may be slower
        yield count
        done += count
        count = min(math.ceil(count * growth), largest)


def landscape(
    model: Model,
    t: ArrayLike,
    data: ArrayLike,
    over: Mapping[str, ArrayLike],
    *,
    history: Any = None,
    loss: Loss = "integral",
    **options: Any,
) -> Landscape:
    """The loss over a grid of one or two parameters, with the others at the model's values.

    Parameters
    ----------
    model, t, data, history, loss, **options
        As for `nk.train`. The model is left unchanged.
    over
        Name to a 1-D array of values. "x0" is a constant history. An `nk.DDE` has PyTorch's names,
        such as "delays", "delays[1]" or "field.rate", and costs a solve for each point.

    Examples
    --------
    >>> import nddekit as nk
    >>> model, t = nk.systems.logistic(r=1.0, a=1.0, tau=1.0), np.linspace(0, 10, 101)
    >>> data = nk.solve(model, 2.0, t).x
    >>> land = landscape(model, t, data, {"tau": np.linspace(0.5, 2, 7), "r": [0.5, 1, 1.5]})
    >>> land.loss.shape, land.minima()[0]
    ((7, 3), {'tau': 1.0, 'r': 1.0})
    """
    axes = grid(over, 2, MAX_POINTS)
    if isinstance(history, int | float) and "x0" in axes:
        history = parameters.constant(model, history)
    land = Landscape(axes, np.full([len(axis) for axis in axes.values()], np.nan))
    objective = Objective(model, t, data, history, loss, options)
    check_start(objective)
    with progress(label="landscape", total=land.loss.size) as bar:
        for count in scan(objective, land, 0.2):
            bar.update(count)
    if was_moving(objective):
        warn_of_motion()
    return land
