"""Array arguments, and the flat list of single numbers that the rest of the kit sees."""

import itertools
import math
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from nddekit.arrays import as_tensor
from nddekit.checks import require_known

from .impulses import Impulses
from .series import Series

Shape = tuple[int, ...]


def read_shapes(given: Mapping[str, int | Shape], arguments: Collection[str]) -> dict[str, Shape]:
    """The shape of each argument, which is () for a single number."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"shapes is {given!r:.60}. Give names with shapes: {{'x': 3, 'W': (3, 3)}}."
        )
    shapes: dict[str, Shape] = dict.fromkeys(arguments, ())
    for name, shape in given.items():
        require_known(name, arguments, "state, input or parameter")
        lengths = shape if isinstance(shape, tuple | list) else [shape]
        if not all(isinstance(length, Integral) and length > 0 for length in lengths):
            raise ValueError(
                f"The shape of {name} is {shape!r}, but must be a positive whole number or a tuple "
                "of them."
            )
        shapes[name] = tuple(map(int, lengths))
    return shapes


def count(names: Collection[str], shapes: Mapping[str, Shape]) -> int:
    """How many single numbers those arguments hold."""
    return sum(math.prod(shapes[name]) for name in names)


def entry_name(name: str, index: Shape) -> str:
    """The name of one number in an argument.

    >>> entry_name("W", (0, 1)), entry_name("tau", ())
    ('W[0, 1]', 'tau')
    """
    return f"{name}{list(index)}" if index else name


def entries(names: Collection[str], shapes: Mapping[str, Shape]) -> dict[str, tuple[str, Shape]]:
    """Each single number's argument and index, by its name, in the order of the flat list."""
    return {
        entry_name(name, index): (name, index)
        for name in names
        for index in np.ndindex(shapes[name])
    }


def names_in(name: str, shape: Shape) -> np.ndarray:
    """The names of an argument's entries, in an array of its shape."""
    return np.array(list(entries([name], {name: shape})), dtype=object).reshape(shape)


def layout(names: Collection[str], shapes: Mapping[str, Shape]) -> list[tuple[slice, Shape]]:
    """For each argument, its stretch of the flat list and its shape."""
    ends = itertools.accumulate((math.prod(shapes[name]) for name in names), initial=0)
    stretches = itertools.starmap(slice, itertools.pairwise(ends))
    return [(stretch, shapes[name]) for stretch, name in zip(stretches, names, strict=True)]


def flattened(value: Tensor, shape: Shape) -> Tensor:
    """An array (*batch, *shape) as (*batch, entries)."""
    return value.flatten(-len(shape)) if shape else value[..., None]


def filled(name: str, value: ArrayLike | Tensor, shape: Shape) -> ArrayLike | Tensor:
    """A parameter's value, which must end in its shape. One plain number fills an array."""
    if not shape:
        return value
    given = as_tensor(value, name).shape
    if not given and not isinstance(value, Tensor):
        return np.full(shape, value)
    if given[-len(shape) :] != shape:
        raise ValueError(
            f"{name} has the shape {tuple(given)}, but shapes= gives it {shape}. Its last axes "
            "must be those, and any before them are a batch."
        )
    return value


def with_entries(
    name: str, value: ArrayLike | Tensor, shape: Shape, changes: Mapping[Shape, ArrayLike | Tensor]
) -> ArrayLike | Tensor:
    """An array with new values at some indices. Each of them may be a batch."""
    whole = as_tensor(filled(name, value, shape), name)
    parts = {index: as_tensor(part, entry_name(name, index)) for index, part in changes.items()}
    batch = np.broadcast_shapes(whole.shape[: -len(shape)], *{p.shape for p in parts.values()})
    whole = whole.expand(*batch, *shape).clone()
    for index, part in parts.items():
        whole[(slice(None),) * len(batch) + index] = part
    given_tensors = any(isinstance(part, Tensor) for part in (value, *changes.values()))
    return whole if given_tensors else whole.numpy()


def split_inputs(inputs: Any, shapes: Mapping[str, Shape]) -> Any:
    """The inputs, with what is given for an array taken apart into one for each entry."""
    if not isinstance(inputs, Mapping):
        return inputs
    flat = {}
    for name, given in inputs.items():
        shape = shapes.get(name)
        if not shape:
            flat[name] = given
            continue
        if isinstance(given, list | tuple) and any(isinstance(g, Series | Impulses) for g in given):
            raise TypeError(
                f"The input {name} is a list. Give one nk.Series or nk.Impulses whose values have "
                f"an axis of times and then {shape}, or one for each entry, by names such as "
                f"{names_in(name, shape).flat[0]!r}."
            )
        timed = isinstance(given, Series | Impulses)
        values = given.values if timed else as_tensor(given, f"The input {name}")
        if isinstance(given, Impulses) and not values.ndim:
            values = values.expand(len(given.times), *shape)
        if values.shape[1:][-len(shape) :] != shape:
            raise ValueError(
                f"The input {name} has values of the shape {tuple(values.shape)}, but needs an "
                f"axis of times and then {shape}."
            )
        parts = flattened(values, shape).unbind(-1)
        for entry, part in zip(names_in(name, shape).flat, parts, strict=True):
            if isinstance(given, Series):
                flat[entry] = Series(given.times, part, given.kind)
            else:
                flat[entry] = Impulses(given.times, part) if timed else part
    return flat
