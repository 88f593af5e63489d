"""When did the experiment begin? Not at the first sample, if something drove it before that.

A history that is held until the first sample would lose a dose that came earlier, and the fit
would invent a delay to make up for it. So where `t0` is not given, the data choose it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.errors import SolveError
from nddekit.models.lowering import T
from nddekit.models.rewriting import CORNER, JUMP
from nddekit.models.vectorised import Vectorised

from .data import Record
from .likelihood import Note
from .pose import delayed_states
from .result import Result
from .setup import Setup

DECISIVE = 2.0  # a lead in log-likelihood that settles which start is meant
DIFFERENT = 2.0  # standard errors between two estimates that make the choice matter


def with_best_start(
    fit: Callable[[list[Record]], Result], first: Result, open_: list[bool]
) -> Result:
    """The `first` result, or a refit from an earlier start that the data clearly prefer.

    `open_` says for each experiment whether the user left its initial time open.
    """
    setup = first.inference.setup
    results = [first]
    for starts in _earlier_starts(setup, open_):
        records = [replace(r, t0=t0) for r, t0 in zip(setup.records, starts, strict=True)]
        try:
            results.append(fit(records))
        except SolveError:  # nothing can be solved from that start, so it is not the one
            continue
    if len(results) == 1:
        return first

    most = max(result.log_likelihood for result in results)
    best, *others = [result for result in results if result.log_likelihood > most - DECISIVE]
    for other in others:
        for name, value in best.params.items():
            noise = DIFFERENT * max(best.stderr[name], other.stderr[name]) + 1e-4 * abs(value)
            if name in setup.equation.parameters and abs(other.params[name] - value) > noise:
                raise ValueError(
                    f"the system is driven before the first sample, and the data cannot tell when "
                    f"its history ends: {name} is {value:.4g} for t0 = {_start(best)}, but "
                    f"{other.params[name]:.4g} for t0 = {_start(other)}. Give t0"
                )
    text = (
        f"The system is driven before the first sample, so earlier starts were tried too. The "
        f"history was taken to end at t0 = {_start(best)}; give t0 if you know better."
    )
    return Result(best.inference, [*best.remarks, Note(text)])


def _start(result: Result) -> str:
    starts = [f"{record.t0:g}" for record in result.inference.setup.records]
    return ", ".join(dict.fromkeys(starts))


def _earlier_starts(setup: Setup, open_: list[bool]) -> list[tuple[float, ...]]:
    """Initial times for all the experiments, for each way in which they may have begun earlier."""
    columns = []
    for record, history, free in zip(setup.records, setup.histories, open_, strict=True):
        levels = history.levels(setup.equation.states) if history else []
        # Levels that are all fitted take up whatever came before, unless their past is read.
        stated = history and any(str(level) not in history.unnamed for _, level in levels)
        matters = levels and (stated or delayed_states(setup.equation, setup.observer))
        columns.append(_candidates(setup, record) if free and matters else [record.t0] * 3)
    given = tuple(record.t0 for record in setup.records)
    return [starts for starts in dict.fromkeys(zip(*columns, strict=True)) if starts != given]


def _candidates(setup: Setup, record: Record) -> list[float]:
    """The time zero or one before a switch, an input's first change, and its first sample."""
    inputs = record.inputs.values()
    change = min([record.t0, *(series.first_change for series in inputs)])
    opening = min([record.t0, *(float(series.times.min(initial=np.inf)) for series in inputs)])
    from_zero = 0 < record.t0 < record.span and (opening < record.t0 or _has_term_in_t(setup))
    by_clock = 0.0 if from_zero else min([record.t0, *_before_switches(setup, record.t0)])
    return [by_clock, change, opening]


def _has_term_in_t(setup: Setup) -> bool:
    rhs = sympy.Tuple(*setup.equation.rhs)
    hidden = {call: sympy.Dummy() for call in rhs.atoms(AppliedUndef)}
    return rhs.xreplace(hidden).has(setup.equation.t)


def _before_switches(setup: Setup, t0: float) -> Iterator[float]:
    """A time well before each switch that the clock alone throws, since a fit may move it."""
    lowered = setup.equation.lowered
    values = setup.parameters.values(setup.box.start[None], 0)[0, 0]
    start = {place: values[column] for place, (row, column) in lowered.places.items() if row < 0}
    switches = [lookup.time for lookup in lowered.lookups if lookup.source in (JUMP, CORNER)]
    clocks = [g for g in switches if g.free_symbols - start.keys() == {T}]
    lines = [g for g in clocks if not g.diff(T).has(T)]
    if not lines:
        return
    heights, slopes = Vectorised(lines, [T, *start], by=[T]).with_slopes([t0, *start.values()])
    for height, slope in zip(heights, slopes[:, 0], strict=True):
        if slope and np.isfinite([height, slope]).all():
            elapsed = float(height / slope)  # from the throw until t0
            yield t0 - 2 * elapsed
