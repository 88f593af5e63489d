"""From an equation's parameters, inputs and past, with their batch axes, to a flat `Problem`."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nddekit.checks import check_output
from nddekit.engine.mesh import COLUMNS, IMPULSE, OPENING
from nddekit.engine.problem import Array, Problem
from nddekit.engine.settings import Settings
from nddekit.models.equation import Equation
from nddekit.models.impulses import Impulses
from nddekit.models.lowering import CORNER, EVENT, INTEGRAL, JUMP, STAIRCASE
from nddekit.models.pieces import Past, tabulate
from nddekit.models.series import Series
from nddekit.models.shapes import split_inputs

EPS = float(np.finfo(np.float64).eps)
MAX_STEPS = 2_000_000
INPUT_TERMS = 4  # a Series is cubic at most
JOINS = "A Series joins its samples with straight lines, or holds each with kind='previous'."

Inputs = tuple[np.ndarray, Array]  # a table, and coefficients (piece, term, *batch)
NO_INPUTS: Inputs = np.empty((0, COLUMNS)), np.empty((0, 1))

# The sources that switches read. For each piece: where it begins, its level, and then its constant
# value and the amount of its impulse.
BUILT_IN = {
    JUMP: ([-1, 0], [OPENING, 0], [(0, 0), (1, 0)]),
    CORNER: ([-1, 0], [OPENING, 1], [(0, 0), (1, 0)]),
    STAIRCASE: ([0], [OPENING], [(1, 0)]),
    EVENT: ([-1, 0], [OPENING, IMPULSE], [(0, 0), (0, 1)]),
    INTEGRAL: ([0], [OPENING], [(0, 0)]),
}


class Mismatch(ValueError):
    """Batch shapes that do not broadcast."""


def broadcast(shapes: Sequence[Sequence[int]], columns: int) -> tuple[int, ...]:
    """The shape of the whole batch, each of whose members holds this many numbers."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise Mismatch(str(error)) from None
    check_output(math.prod(shape) * columns)
    return shape


def pack(
    settings: Settings,
    span: tuple[float, float],
    stops: np.ndarray,
    params: Array,
    inputs: Inputs,
    past: Past,
) -> tuple[Problem, tuple[int, ...]]:
    """The problem, and the shape of its batch.

    `params` is (*batch, p), and the past's states are (*batch, column). Each may lack batch axes.
    """
    table, coef = inputs
    coef = coef[..., None]
    if params.ndim == past.start.ndim == 1 and coef.ndim == past.coef.ndim == 3:  # no batch
        flat = params[None], table, coef[:, :, None], past.table, past.coef[:, :, None]
        return Problem(settings, *span, stops, *flat, past.start[None]), ()
    shapes = params.shape[:-1], coef.shape[2:-1], past.coef.shape[2:-1], past.start.shape[:-1]
    shape = broadcast(shapes, max(params.shape[-1], past.start.shape[-1]))
    problem = Problem(
        settings,
        *span,
        stops,
        _flat(params, 0, shape),
        table,
        _flat(coef, 2, shape),
        past.table,
        _flat(past.coef, 2, shape),
        _flat(past.start, 0, shape),
    )
    return problem, shape


def _flat(array: Array, lead: int, shape: Sequence[int]) -> Array:
    """(*lead, *batch, columns) with one batch axis, whose length is 1 if all members agree."""
    front = array.shape[:lead]
    batch = array.shape[lead:-1]
    columns = array.shape[-1]
    if math.prod(batch) == 1:
        return array.reshape(*front, 1, columns)
    if batch == tuple(shape) and not isinstance(array, Tensor):
        return np.ascontiguousarray(array).reshape(*front, math.prod(shape), columns)
    aligned = array.reshape(*front, *[1] * (len(shape) - len(batch)), *batch, columns)
    flat = (*front, math.prod(shape), columns)
    if isinstance(array, Tensor):
        return aligned.expand(*front, *shape, columns).reshape(flat)
    return np.ascontiguousarray(np.broadcast_to(aligned, (*front, *shape, columns)).reshape(flat))


def unpack(gradient: np.ndarray, shape: Sequence[int], wanted: Sequence[int]) -> Tensor:
    """Transpose `_flat` for pieces: from (piece, term, member, column) to the shape wanted."""
    if not shape and gradient.size == math.prod(wanted):
        return torch.from_numpy(gradient.reshape(wanted))
    whole = gradient.reshape(*gradient.shape[:2], *shape, gradient.shape[-1])
    summed = whole.sum(tuple(range(2, 2 + whole.ndim - len(wanted))))
    return torch.from_numpy(summed).sum_to_size(*wanted)


def input_pieces(equation: Equation, inputs: Mapping[str, Series | Impulses] | None) -> Inputs:
    """The pieces of every source but the state."""
    if not inputs and len(equation.lowered.sources) == 1:
        return NO_INPUTS
    inputs = split_inputs(inputs, equation.shapes) if inputs else {}
    if len(inputs) != len(equation.inputs) or not all(name in inputs for name in equation.inputs):
        raise ValueError(
            f"{equation.name} has the inputs {list(equation.inputs)}, but was given "
            f"{list(inputs)}. Pass each as inputs={{name: nk.Series(times, values)}}. {JOINS}"
        )
    switches = _built_in_pieces(tuple(equation.lowered.sources[len(inputs) : -1]))
    if not inputs:
        return switches
    tables = []
    parts = []
    for name in equation.inputs:
        if isinstance(inputs[name], Impulses):
            equation.lowered.require_linear(name)
        elif not isinstance(inputs[name], Series):
            raise TypeError(
                f"The input {name!r} must be an nk.Series(times, values), or for doses "
                f"nk.Impulses(times, amounts). {JOINS}"
            )
        table, coef = inputs[name].pieces()
        tables.append(table)
        parts.append(coef[..., 0] if coef.shape[2:] == (1,) else coef)
    parts.append(torch.from_numpy(switches[1]))
    return np.vstack([*tables, switches[0]]), _join(parts)


@functools.cache
def _built_in_pieces(sources: tuple[str, ...]) -> Inputs:
    tables = [tabulate(BUILT_IN[source][0], math.inf, BUILT_IN[source][1]) for source in sources]
    values = [value for source in sources for value in BUILT_IN[source][2]]
    return np.vstack([NO_INPUTS[0], *tables]), np.reshape(np.array(values, float), (-1, 2))


def _join(parts: Sequence[Tensor]) -> Tensor:
    """Coefficients (piece, term, *batch) one after another, with terms and batches matched."""
    batch = np.broadcast_shapes(*(part.shape[2:] for part in parts))
    padded = []
    for part in parts:
        last = part.cpu().double().movedim((0, 1), (-2, -1))
        last = torch.nn.functional.pad(last, (0, INPUT_TERMS - last.shape[-1]))
        padded.append(last.expand(*batch, -1, -1))
    return torch.cat(padded, -2).movedim((-2, -1), (0, 1))
