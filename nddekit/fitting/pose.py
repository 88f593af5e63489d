"""From the arguments of `fit` to a checked `Problem`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from nddekit.checks import held, require_known
from nddekit.models.equation import EquationModel

from .data import Record, pace
from .history import Constant, interpret
from .observe import Observer
from .problem import LOSSES, SCALES, Problem

MOST_PARAMETERS = 100


def labels(data: Any) -> list[str]:
    """The names of the columns, if they have any."""
    names = [data.name] if isinstance(data, pd.Series) else list(getattr(data, "columns", []))
    return names if all(isinstance(name, str) for name in names) else []


def pose(
    model: EquationModel,
    records: list[Record],
    columns: list[str],
    history: Any,
    observe: Any,
    fixed: Iterable[str],
    scale: str,
    loss: str,
    weighted: bool,
    segment: float | None,
) -> Problem:
    """Name all parameters, and measure the data's sizes."""
    values, equation = model.numbers(), model.equation
    require_known(scale, SCALES, "scale")
    require_known(loss, ["squares", *LOSSES], "loss")
    if len(widths := {record.y.shape[1] for record in records}) > 1:
        raise ValueError(f"the experiments have {widths} columns; pad them to one width with NaN")
    spacing = min(np.ptp(record.t) / len(record.t) for record in records)
    if segment is not None and not spacing < segment < np.inf:
        raise ValueError(
            f"segment is {segment}, but must be longer than the {spacing:.3g} between samples"
        )
    observer = Observer(equation, observe, columns, widths.pop())
    values = observer.parameters | values

    y = np.concatenate([record.y for record in records])
    weights = np.concatenate([record.weights for record in records])
    with np.errstate(all="ignore"):
        scaled = np.ma.masked_invalid(SCALES[scale][0](y))
    if (bad := scaled.mask & ~np.isnan(y)).any():
        raise ValueError(
            f"data holds {y[bad][0]:g}, which scale={scale!r} cannot take; for counts that "
            "include 0 use scale='log1p', and for negative values the default scale"
        )
    # Residuals are measured against each column's spread, so that units do not matter.
    spread = np.sqrt((((scaled - scaled.mean(0)) * weights) ** 2).mean(0)).filled(0)
    spread = np.where(spread > 0, spread, np.abs(scaled * weights).max(0).filled(0))
    spread = np.where(spread > 0, spread, spread.max() or 1.0)
    spread = np.full_like(spread, np.sqrt(np.mean(spread**2))) if weighted else spread
    size = np.sqrt((np.ma.masked_invalid(y) ** 2).mean(0)).filled(0)
    wobble = np.ma.min(np.ma.masked_invalid(y).std(0) / np.ma.masked_equal(size, 0))
    sizes = {
        equation.states[i]: s
        for i, s in zip(observer.direct, size, strict=True)
        if i is not None and s
    }
    for name, series in records[0].inputs.items():
        sizes[name] = float(series.values.abs().max().item()) or 1.0

    histories, ties, anchors = [], {}, {}
    for i, (record, given) in enumerate(zip(records, history, strict=True)):
        suffix = f"[{i}]" if len(records) > 1 else ""
        histories.append(made := interpret(given, equation.states, values, suffix))
        if made is not None and record.t0 > record.t[0]:
            raise ValueError(
                f"the data begin at {record.t[0]:g}, before t0 = {record.t0:g}; drop those rows, "
                "or make them the history with history='data'"
            )
        for k, entry in enumerate(made.entries if isinstance(made, Constant) else ()):
            state = equation.states[k]
            if isinstance(entry, str):
                ties[entry] = state
                seen = record.y[:, [j for j, d in enumerate(observer.direct) if d == k]]
                first = seen[~np.isnan(seen)][:1]
                if len(first):
                    anchors[entry] = first[0]
                values.setdefault(entry, first[0] if len(first) else size.max() or 1.0)
            elif entry:
                sizes.setdefault(state, abs(entry))

    fixed = held(fixed, values)
    names = [*equation.parameters, *(name for name in values if name not in equation.parameters)]
    free = np.flatnonzero([name not in fixed for name in names])
    if not 0 < len(free) <= MOST_PARAMETERS:
        raise ValueError(
            f"{len(free)} parameters are free, but fit takes 1 to {MOST_PARAMETERS}; change "
            "`fixed`, or for a large model use nk.train"
        )
    if scaled.count() < len(free):
        raise ValueError(
            f"{scaled.count()} data points are fewer than the {len(free)} parameters to fit "
            f"({', '.join(names[i] for i in free)}); give more data, or hold some with `fixed`"
        )
    return Problem(
        equation,
        observer,
        records,
        histories,
        names,
        np.array([values[name] for name in names], float),
        free,
        scale,
        loss,
        gains=np.tile(1 / spread, (len(records), 1)),
        balance=not weighted,
        pace=pace(records),
        sizes=sizes,
        ties=ties,
        anchors=anchors,
        rtol=1e-3 * float(np.clip(np.ma.filled(wobble, 1.0), 1e-4, 1)),
        segment=segment,
    )
