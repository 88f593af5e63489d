"""The engine's records as nested C structs, which compiled code reaches through one pointer.

Numba passes tuples of arrays word by word, and counts references to its own structs. A plain
pointer makes the engine several times quicker both to compile and to run. Python owns the arrays.
"""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nddekit.engine.primitives import Bank, Field, Floats, Ints, declarations, in_numbers, sized
from nddekit.engine.work import Work

WORD = 8  # bytes in every number and address
MOST_AXES = 3


class ModelField(Field):
    """A field whose value and sparse Jacobian come from a C function; see `models.codegen`.

    A field may instead have a *delegate*, a C function that does the work of `evaluate` and `pull`
    itself and stores no Jacobian of f; see `backends.replay`. Its first parameters are the lags.
    """

    function: int  # its address
    delegate: int  # likewise, or 0
    context: int  # the address of what the delegate works on
    records: int  # how many slots the delegate has. Later ones overwrite earlier ones
    states: int
    differentiating: int  # whether there are tangents, or a sweep to come
    linearising: int  # whether the Jacobians are wanted
    gauge_job: int
    params: Floats = sized("parameters")
    values: Floats = sized("states")
    seeds: Floats = sized("lanes", "parameters")  # the parameters' tangent in each further lane
    gradient: Floats = sized(2, "parameters")  # and its error
    tape: Bank = sized("slots", "nonzeros")  # the entries of the Jacobians of f and of each α
    shifts: Floats = sized("pieces", "any lanes")  # of the jumps; in a sweep, their λ
    job_start: Ints = sized("jobs")  # where the entries of each begin
    entries: Ints = sized("nonzeros", 3)  # the output; the row of z, or -1 for p; and the column
    integrals: Ints = sized("lookups", 2)  # the addresses of each one's routine and of its work


class CompiledWork(Work):
    field: ModelField


class ArrayMember(NamedTuple):
    """An array in a struct. It is stored as its address and its shape."""

    dtype: type
    shape: tuple[str | int, ...]


class Struct(ctypes.Structure):
    """One record. `members` gives each one's kind: int, float, an array, or a further struct."""

    members: ClassVar[dict[str, Any]]


@functools.cache
def struct_for(record: type) -> type[Struct]:
    """The C struct of a record."""
    members: dict[str, Any] = {}
    layout: list[tuple[str, Any]] = []
    for name, kind, shape in declarations(record):
        if shape:
            members[name] = ArrayMember(np.int64 if kind is Ints else np.float64, shape)
            layout.append((name, ctypes.c_int64 * (1 + MOST_AXES)))
        elif kind in (int, float):
            members[name] = kind
            layout.append((name, ctypes.c_int64 if kind is int else ctypes.c_double))
        else:
            members[name] = struct_for(kind)
            layout.append((name, members[name]))
    return type(record.__name__, (Struct,), {"_fields_": layout, "members": members})


def array_shapes(
    sizes: Mapping[str, int], record: type = CompiledWork
) -> dict[tuple[str, str], tuple[type, list[int]]]:
    """The dtype and the shape in numbers of every array, by its record's name and its own."""
    return {
        (part, name): (kind.dtype, in_numbers(kind.shape, sizes))
        for part, struct in struct_for(record).members.items()
        for name, kind in struct.members.items()
        if isinstance(kind, ArrayMember)
    }


def bytes_of(sizes: Mapping[str, int], record: type = CompiledWork) -> int:
    """What a record's arrays take."""
    return WORD * sum(math.prod(shape) for _, shape in array_shapes(sizes, record).values())


class Memory:
    """A `CompiledWork`, with zeros for its arrays. They cost nothing until they are touched."""

    record: ClassVar[type] = CompiledWork

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.work: Any = struct_for(self.record)()
        self.address = ctypes.addressof(self.work)
        self.arrays: dict[tuple[str, str], np.ndarray] = {}
        for (part, name), (dtype, shape) in array_shapes(sizes, self.record).items():
            self.hold(part, name, np.zeros(shape, dtype))

    def hold(self, part: str, name: str, array: np.ndarray) -> None:
        """Make an array a member of one record."""
        self.arrays[part, name] = array
        setattr(getattr(self.work, part), name, (array.ctypes.data, *array.shape))

    def __reduce__(self) -> Any:
        raise TypeError("This holds raw addresses, so it cannot be copied.")

    def write(self, part: str, **values: Any) -> None:
        """Set members of one record. An array's values go at its start."""
        for name, value in values.items():
            if (part, name) in self.arrays:
                corner = tuple(map(slice, np.shape(value)))
                self.arrays[part, name][corner] = value
            else:
                setattr(getattr(self.work, part), name, value)
