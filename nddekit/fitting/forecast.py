"""Predictions from a fit, under its own conditions or under new ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nddekit.arrays import as_array
from nddekit.checks import require_known
from nddekit.errors import SolveError
from nddekit.models.impulses import Impulses
from nddekit.models.series import Series
from nddekit.models.shapes import split_inputs

from .data import Record, checked_inputs, require_inputs_until
from .inference import Inference
from .likelihood import Query
from .opening import interpret
from .pasts import HistoryRule, JumpingHistory
from .pose import delayed_states
from .setup import Setup

LONGEST_JOIN = 1.5  # sampling steps of an input, between its end and the one that carries it on


class Conditions(NamedTuple):
    """What differs from the fitted experiment. None keeps what that had."""

    inputs: Mapping[str, Any] | None = None
    history: object = None
    x0: object = None
    t0: ArrayLike | None = None


class Forecast:
    """The prediction `x` (n, k) at the user's times, and the bands around it."""

    def __init__(
        self, fit: Inference, t: ArrayLike, experiment: int, observed: bool, new: Conditions
    ) -> None:
        self.fit = fit
        records = fit.setup.records
        if not -len(records) <= experiment < len(records):
            raise ValueError(f"experiment is {experiment}, but must be 0 to {len(records) - 1}")
        given = np.atleast_1d(records[experiment].clock(t))
        if given.ndim != 1 or not len(given) or not np.isfinite(given).all():
            raise ValueError(f"t must be a 1-D array of finite times, but is {given}")
        self.query = _query(fit.setup, given, experiment % len(records), observed, new)
        self.order = np.searchsorted(self.query.times, given)

        self.prediction = fit.likelihood.predict(fit.best, self.query)
        failed = ~np.isfinite(self.prediction.x).all(axis=1)
        if failed.any():
            require_inputs_until(self.query.record.inputs, given.max())
            when = self.query.times[failed.argmax()]
            raise SolveError(f"the fit blows up or runs out of steps before t = {when:g}", when)
        self.x = self.prediction.x[self.order]

    def band(self, level: float, noise: bool) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), to first order in the parameters; with `noise`, for new measurements."""
        fit = self.fit
        x, slopes, variance = self.prediction
        variance = variance + np.sum(slopes * (fit.errors.covariance @ slopes), axis=1)
        reach = fit.errors.quantile(level).max()
        band = fit.likelihood.noise_band if noise else fit.likelihood.band
        low, high = band(fit.best, self.query, x, np.maximum(variance, 0), reach)
        return low[self.order], high[self.order]


def _query(setup: Setup, t: np.ndarray, experiment: int, observed: bool, new: Conditions) -> Query:
    record = setup.records[experiment]
    inputs = checked_inputs(split_inputs(new.inputs, setup.equation.shapes), t)
    for name in inputs:
        require_known(name, setup.equation.inputs, "input")
    if new.history is None and new.x0 is None and new.t0 is None:
        inputs = {name: _carried_on(record, name, given) for name, given in inputs.items()}
    record = replace(record, inputs=record.inputs | inputs)
    history = _new_history(setup, experiment, new)
    if new.t0 is not None:
        if history is None and setup.histories[experiment] is None:
            raise ValueError("the data were this fit's history, so a new t0 needs a new history")
        record = replace(record, t0=float(record.clock(new.t0)))
    changed = any(part is not None for part in new)
    return Query(np.unique(t), experiment, observed, record, history, changed)


def _carried_on(record: Record, name: str, new: Series | Impulses) -> Series | Impulses:
    """An input that begins after the record does takes over from the record's own at that time."""
    old = record.inputs[name]
    if isinstance(old, Impulses) and isinstance(new, Impulses) and len(new.times):
        return _further_doses(old, new)
    if not len(new.times) or new.times.min() <= record.t[0]:
        return new
    begins = f"the input {name} begins at t = {new.times.min():g}"
    afresh = "or give t0 to start a new experiment there"
    if not (isinstance(old, Series) and isinstance(new, Series)):
        raise ValueError(
            f"{begins} and so carries on the record's, which is of another kind; give an "
            f"nk.{type(old).__name__}, {afresh}"
        )
    if new.times[0] > old.times[-1] + LONGEST_JOIN * np.diff(old.times[-2:]).sum():
        raise ValueError(
            f"{begins}, but the record's ends at {old.times[-1]:g}; fill the gap, {afresh}"
        )
    if new.kind != old.kind:
        raise ValueError(
            f"{begins} and so carries on the record's, which is of another kind; give "
            f"nk.Series(times, values, kind={old.kind!r}), {afresh}"
        )
    before = old.times < new.times[0]
    values = np.append(as_array(old.values)[before], as_array(new.values))
    return Series(np.append(old.times[before], new.times), values, old.kind)


def _further_doses(old: Impulses, new: Impulses) -> Impulses:
    """The old doses that come before the first new one, and then the new."""
    kept = old.times < new.times.min()
    amounts = [np.broadcast_to(as_array(d.values).squeeze(), d.times.shape) for d in (old, new)]
    return Impulses(np.append(old.times[kept], new.times), np.append(amounts[0][kept], amounts[1]))


def _new_history(setup: Setup, experiment: int, new: Conditions) -> HistoryRule | None:
    """Its names stand for fitted parameters."""
    if new.history is None and new.x0 is None:
        return None
    equation, fitted = setup.equation, setup.histories[experiment]
    delayed = delayed_states(equation, setup.observer)
    taken = [*equation.parameters, *setup.observer.defaults]
    history = interpret(new.history, new.x0, equation, taken, delayed)
    if history is None or (new.history is None and fitted is None):
        raise ValueError("a prediction cannot start from the data; give numbers or an nk.Series")
    if new.history is None and isinstance(history, JumpingHistory) and fitted is not None:
        history.before = fitted
        history.sampled = fitted.sampled
    known = [p.symbol for p in setup.parameters if p.experiment in (None, experiment)]
    for _, level in history.levels(equation.states):
        for name in sorted(s.name for s in level.free_symbols):
            require_known(name, known, "parameter of this fit")
    return history
