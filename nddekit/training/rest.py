"""Whether a record began from rest, as the default history of `train` assumes."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.errors import SolveError
from nddekit.models.impulses import Impulses
from nddekit.models.series import Series
from nddekit.solver import solve

from .objective import Objective

FEWEST = 5  # samples in a forecast
LATER = 4  # forecasts with which the first is compared
# A miss is a share of how much the data move.
VISIBLE = 0.05
GOOD = 0.35  # the later forecasts must do better, or the model is too poor to tell anything
STANDS_OUT = 3.0  # the first miss counts when it is so many times the later ones
ABOVE_NOISE = 2.5  # and so many times the noise
ROUNDING = 1e-5  # of the data's size

ADVICE = (
    "Give history=nk.Series(t, data) and train on the rows from one longest delay on, or use "
    'nk.fit with history="data".'
)


@torch.no_grad()
def check_start(objective: Objective) -> None:
    """Question a constant history that an input, at or before the first sample, contradicts."""
    t0 = float(objective.t[0])
    inputs = (objective.options.get("inputs") or {}).values()
    changes = (u.first_change for u in inputs if isinstance(u, Series | Impulses))
    earliest = min(changes, default=np.inf)
    if callable(objective.history) or earliest > t0:
        return
    options: dict[str, Any] = objective.options | {"on_failure": "nan", "gradient": "adjoint"}
    start = solve(objective.model, objective.history, objective.t[:2], **options).x[0]
    first = objective.data[0]
    data = objective.data[_whole_rows(objective)]
    if start.numel() != first.numel() or len(data) < FEWEST:
        return
    miss = _rms((start.reshape(first.shape).to(first) - first).nan_to_num())
    if objective.assumes_rest and miss > ROUNDING * _rms(data):
        raise ValueError(
            f"a dose falls on the first time, {t0:g}, so the first row of data cannot be both the "
            "history and the value after that dose. Give the history, as in history=0"
        )
    if earliest < t0 and miss > VISIBLE * _spread(data) + ABOVE_NOISE * _noise(data):
        warnings.warn(
            f"An input acts from t = {earliest:g}, but the history is held until the first sample "
            f"at {t0:g}, which it does not match. That biases the delay. Begin t at {earliest:g}, "
            "with a row of NaN in the data.",
            RuntimeWarning,
            stacklevel=3,
        )


@torch.no_grad()
def was_moving(objective: Objective) -> bool:
    """Whether the default history spoils the model's forecast of the first delay's worth of data.

    Later stretches are forecast from the data before them. A poor model misses all of them alike,
    and a wrong history spoils only the first.
    """
    if not objective.assumes_rest:
        return False
    whole = _whole_rows(objective)
    t = objective.t[whole].numpy()
    data = objective.data[whole]
    delay = max(objective.model.delays.reshape(-1).tolist(), default=0.0)
    size = max(FEWEST, int(np.searchsorted(t, t[0] + delay)))
    stretches = [slice(k, k + size + 1) for k in range(0, len(t) - size, size)][: 1 + LATER]
    if not delay or len(stretches) < 2 or not _spread(data):
        return False

    past = Series(t, data.to(objective.history))
    misses = []
    for rows in stretches:
        try:
            x = solve(objective.model, past, t[rows], **objective.options).x
        except SolveError:
            return False
        miss = _rms(x.reshape(data[rows].shape).to(data) - data[rows])
        misses.append(miss / (_spread(data[rows]) + _spread(data) / 10))
        if rows.start == 0 and (misses[0] < VISIBLE or miss < ABOVE_NOISE * _noise(data)):
            return False
    return float(np.median(misses[1:])) < min(GOOD, misses[0] / STANDS_OUT)


def warn_of_motion() -> None:
    """Tell the caller of a public function that the default history does not suit the record."""
    warnings.warn(
        "This record was moving already when it began, but the default history holds its first "
        f"row constant, which biases the delay. {ADVICE}",
        RuntimeWarning,
        stacklevel=3,
    )


def doubts(objective: Objective, x: Tensor, losses: list[float]) -> list[str]:
    """A note, if a run from the default history has stalled at `x`, far from the data."""
    stalled = len(losses) > 30 and min(losses) > 0.9 * min(losses[: 2 * len(losses) // 3])
    if not (objective.assumes_rest and stalled and x.numel() == objective.data.numel()):
        return []
    whole = _whole_rows(objective)
    data = objective.data[whole]
    miss = _rms(x.detach().to(data).reshape(objective.data.shape)[whole] - data)
    if len(data) < FEWEST or miss <= 1.5 * _noise(data) + 0.05 * _spread(data):
        return []
    return [
        "The run has stalled far from the data. This may be a false minimum, or the record may "
        f"have been moving already when it began, which the default history denies. {ADVICE}"
    ]


def _whole_rows(objective: Objective) -> Tensor:
    return ~objective.data.reshape(len(objective.t), -1).isnan().any(1)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _spread(data: Tensor) -> float:
    return _rms(data - data.mean(0))


def _noise(data: Tensor) -> float:
    """For normal noise, the median size of a second difference is 0.675 √6 deviations."""
    return float(data.diff(n=2, dim=0).abs().median()) / 1.65
