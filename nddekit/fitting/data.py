"""Measurements as they come, turned into checked arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nddekit.arrays import as_array
from nddekit.checks import require_known
from nddekit.models.series import Series

SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
SECONDS |= {"weeks": 7 * 86400, "years": 31557600}
DATES = ("date", "datetime", "datetime64")
SPANS = ("timedelta", "timedelta64")


def _kind(t: Any) -> str:
    return "floating" if torch.is_tensor(t) else pd.api.types.infer_dtype(np.ravel(t)[:50])


@dataclass(frozen=True)
class Clock:
    """Turns dates into the number of `unit` since `origin`. Numbers pass through."""

    unit: str | None
    origin: pd.Timestamp | None = None

    @classmethod
    def of(cls, t: Any, unit: str | None) -> "Clock":
        """The clock that starts at the first of these times, in a unit near their spacing."""
        if _kind(t) not in DATES + SPANS:
            return cls(unit)
        origin = pd.DatetimeIndex(t).min() if _kind(t) in DATES else None
        if unit is None:
            step = np.nanmedian(np.diff(np.unique(cls("seconds", origin)(t))))
            fitting = [u for u in SECONDS if u != "weeks" and SECONDS[u] <= 1.1 * step]
            unit = fitting[-1] if fitting else "seconds"
        return cls(unit, origin)

    def __call__(self, t: Any) -> np.ndarray:
        kind = _kind(t)
        if kind not in DATES + SPANS:
            return as_array(t, "t (unless it holds dates; see pandas.to_datetime)")
        if kind in DATES and self.origin is None:
            raise ValueError("these times are dates, but those of the fit are not; give numbers")
        require_known(self.unit, SECONDS, "unit for dates")
        flat = np.ravel(t)
        spans = pd.to_timedelta(flat) if kind in SPANS else pd.to_datetime(flat) - self.origin
        return np.reshape(
            np.array(spans / pd.Timedelta(seconds=SECONDS[str(self.unit)])), np.shape(t)
        )


@dataclass(frozen=True)
class Record:
    """The n rows of one experiment that hold a measurement, in order of time."""

    BY_ROW = ("t", "y", "weights", "rows")

    t: np.ndarray  # (n,)
    y: np.ndarray  # (n, k), NaN where missing
    weights: np.ndarray  # (n, k), multiplying the residuals
    t0: float
    inputs: dict[str, Series]
    rows: np.ndarray  # (n,), where each row stood in the user's data
    shape: tuple[int, ...]  # of the user's data
    clock: Clock


def record(t: Any, data: Any, weights: Any, inputs: Any, t0: Any, clock: Clock) -> Record:
    """Check one experiment, and drop what is missing."""
    t, y = clock(t), as_array(data, "data")
    if t.ndim != 1 or y.ndim not in (1, 2) or len(t) != len(y):
        raise ValueError(
            f"t has shape {t.shape} and data has shape {y.shape}, but data needs one row for each "
            "time: give t as (n,), and data of the same length as (n,) or (n, columns)"
        )
    w = np.ones(len(t)) if weights is None else as_array(weights, "weights")
    if w.shape not in (y.shape, t.shape):
        raise ValueError(f"weights has shape {w.shape}, but needs that of t or data, {y.shape}")
    shape, y, w = y.shape, np.column_stack([y]), np.column_stack([w])
    if np.isinf(y).any():
        raise ValueError(f"data is infinite in row {np.isinf(y).any(1).argmax()}; write NaN there")
    w = np.where(np.isnan(y), 0, w)
    if not np.all(np.isfinite(w) & (w >= 0)):
        raise ValueError("weights must be finite and not negative; 0 leaves a measurement out")
    y[w == 0] = np.nan
    rows = np.flatnonzero(w.any(axis=1))
    if not len(rows):
        raise ValueError("all of the data are missing (empty, NaN or weight 0): nothing to fit")
    if len(lost := rows[~np.isfinite(t[rows])]):
        raise ValueError(f"row {lost[0]} has data, but its time is {t[lost[0]]}; drop the row")
    rows = rows[np.argsort(t[rows], kind="stable")]
    start = t[np.isfinite(t)].min() if t0 is None else float(clock(t0))
    if not start < t[rows[-1]]:
        raise ValueError(f"the data end at t = {t[rows[-1]]:g}, but must go on after {start:g}")
    series = {name: _input(name, values, t) for name, values in (inputs or {}).items()}
    for name, u in series.items():
        if u.times[-1] < t[rows[-1]]:
            raise ValueError(
                f"the input {name} ends at t = {u.times[-1]:g}, before the data at "
                f"{t[rows[-1]]:g}; add a sample there"
            )
    return Record(t[rows], y[rows], np.sqrt(w[rows]), start, series, rows, shape, clock)


def _input(name: str, values: Any, t: np.ndarray) -> Series:
    """A column beside t becomes a series that holds each value until the next."""
    if isinstance(values, Series):
        return values
    values = as_array(values, f"the input {name}")
    if values.shape != t.shape:
        raise ValueError(
            f"the input {name} has shape {values.shape}, but needs one value for each of the "
            f"{len(t)} times; if it has times of its own, give nk.Series(times, values)"
        )
    column = pd.Series(values, t)[np.isfinite(t)].groupby(level=0).last().ffill().bfill()
    return Series(column.index.to_numpy(copy=True), column.to_numpy(copy=True), kind="previous")


def pace(records: list[Record]) -> float:
    """The time in which the data change appreciably: a sixth of the period, for a sine."""
    paces = []
    for r in records:
        for y in r.y.T:
            t, y = r.t[~np.isnan(y)], y[~np.isnan(y)]
            if len(t) > 5 and np.ptp(y) > 0 and np.ptp(t) > 0:
                even = np.interp(np.linspace(t[0], t[-1], len(t)), t, y)
                power = np.abs(np.fft.rfft(even - even.mean(), 2 * len(t))) ** 2
                echo = np.fft.irfft(power)[1 : len(t)]  # from lag 1, which white noise spares
                paces.append((np.argmax(echo < echo[0] / 2) + 1) * np.ptp(t) / len(t))
    return float(min(paces, default=min(r.t[-1] - r.t0 for r in records) / 5))
