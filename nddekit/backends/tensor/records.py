"""The engine's records as Python objects, whose arrays grow as they are used."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nddekit.engine.mesh import lay_out
from nddekit.engine.methods import METHODS, Method
from nddekit.engine.primitives import FIRST_SLOT, Bank, Field, PerState, declarations, in_numbers
from nddekit.engine.problem import Problem, Wiring
from nddekit.engine.tolerance import limits_of
from nddekit.engine.work import MEMORY, Work, sizes

from .banks import TensorRows

GIVEN = ("rows", "field", "method", "options")  # the records that are not made here


class Banks(dict[int, Bank]):
    """A bank for each piece, made when it is first used."""

    def __init__(self, make: Callable[[int], Bank]) -> None:
        self.make = make

    def __missing__(self, piece: int) -> Bank:
        bank = self[piece] = self.make(piece)
        return bank


def make_work(
    problem: Problem, wiring: Wiring, rows: TensorRows, field: Field, member: int = 0
) -> Work:
    """The state of a solve of one member of the problem, ready for `integrate`."""
    settings = problem.settings
    method = METHODS[settings.method]
    lookups = len(wiring.source)
    known = sizes(method, rows.states, 1, lookups, 0, 0, 1, True)
    known["sweep row"] = rows.states * (2 if method.adaptive else 1)

    w: Any = Work()
    w.rows = rows
    w.field = field
    w.method = _method(method, rows)
    w.options = settings.options
    for part, record, _ in declarations(Work):
        if part not in GIVEN:
            setattr(w, part, _record(record, rows, known))
    coef = w.mesh.coef = Banks(lambda _: rows.bank(len(w.method.dense), rows.states))
    w.sweep.advanced = Banks(lambda piece: rows.bank(len(coef[piece]), known["sweep row"]))

    w.mesh.start = problem.start
    w.mesh.end = problem.end
    w.mesh.room = settings.options.max_steps
    if rows.device.type == "cpu":
        w.mesh.room = int(MEMORY / (len(w.method.dense) * rows.dtype.itemsize * rows.states))
    w.stops.count = len(problem.stops)
    w.stops.time.update(enumerate(problem.stops.tolist()))
    w.lookups.count = lookups
    vars(w.lookups).update(wiring._asdict())
    w.lookups.any_neutral = w.jumps.lasting = any(wiring.neutral)
    w.jumps.first_slot = FIRST_SLOT
    vars(w.tolerance).update(limits_of(torch.finfo(rows.dtype)))
    if any(settings.atol):
        w.tolerance.atol[:] = rows.array(settings.atol)

    w.step.initial[0] = rows.row(problem.initial[min(member, len(problem.initial) - 1)])
    _give(w, problem.input_table, problem.input_coef, member)
    _give(w, problem.history_table, problem.history_coef, member)
    return w


def _give(w: Any, table: np.ndarray, coef: torch.Tensor, member: int) -> None:
    """Append given pieces."""
    if len(table):
        own = coef[:, :, min(member, coef.shape[2] - 1)].expand(-1, -1, w.rows.states)
        pieces = w.rows.row(own.clone()).reshape(own.shape)
        w.mesh.coef.update(enumerate(map(w.rows.piece, pieces), start=w.mesh.count))
        lay_out(w, table.tolist())


def _method(method: Method, rows: TensorRows) -> Method:
    """The method with its weights in the rows' own kind of array."""
    dense = rows.piece(method.dense)
    changed: dict[str, Any] = {
        "c": method.c.tolist(),
        "a": list(rows.array(method.a)),
        "b": rows.array(method.b),
        "e": rows.array(method.e),
        "dense": rows.array(dense),
        "dense_t": rows.array(dense.T.copy()),
    }
    return dataclasses.replace(method, **changed)


def _record(record: type, rows: TensorRows, known: Mapping[str, int]) -> SimpleNamespace:
    """A record of zeros. Only rows are real arrays, and other numbers are kept in dictionaries."""
    numbers, tables, banks = _sorted_members(record)
    members: dict[str, Any] = dict.fromkeys(numbers, 0)
    for name in tables:
        members[name] = defaultdict(int)
    for name, shape in banks.items():
        lengths = in_numbers(shape, known)
        members[name] = rows.bank(*lengths) if len(shape) == 2 else rows.zeros(*lengths)
    return SimpleNamespace(**members)


@functools.cache
def _sorted_members(record: type) -> tuple[list[str], list[str], dict[str, Any]]:
    """The names of a record's numbers, those of its tables, and the shapes of its rows."""
    numbers = []
    tables = []
    banks = {}
    for name, kind, shape in declarations(record):
        if not shape:
            numbers.append(name)
        elif kind in (Bank, PerState) and shape[0] not in ("pieces", "swept pieces"):
            banks[name] = shape
        else:
            tables.append(name)
    return numbers, tables, banks
