"""`Work` as a C struct that compiled code reaches through one pointer.

Numba passes tuples of arrays word by word, and counts references to its own structs. A plain
pointer makes the engine several times quicker both to compile and to run. Python owns the arrays.
"""

import ctypes
from typing import Annotated, Any, get_args, get_type_hints

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)
from numba.np.arrayobj import populate_array

from .work import Bank, Floats, Ints, Work


class Model:
    """The fields that only the compiled primitives use."""

    function: int  # address of the model's cfunc; see `nddekit.models.codegen`
    states: int
    lanes: int
    linearising: int
    params: Floats
    seeds: Bank
    tangent_rtol: float
    lane_peak: Floats
    gradient: Bank
    values: Floats
    tape: Bank  # by slot: the nonzero entries of the Jacobians of f and of each α
    job_start: Ints
    entries: Annotated[Any, int, 2]  # (row of f, row of z or -1 for a parameter, column)


def _numba_type(hint: Any) -> Any:
    scalars = {int: types.int64, float: types.float64}
    if hint in scalars:
        return scalars[hint]
    _, scalar, ndim = get_args(hint)
    return types.Array(scalars[scalar], ndim, "C")


_HINTS = get_type_hints(Work, include_extras=True) | get_type_hints(Model, include_extras=True)
FIELDS = {name: _numba_type(hint) for name, hint in _HINTS.items()}
_C_TYPES: dict[Any, Any] = {types.int64: ctypes.c_int64, types.float64: ctypes.c_double}


class Struct(ctypes.Structure):
    """The memory. An array is stored as its address and its shape."""

    _fields_ = [(name, _C_TYPES.get(kind, ctypes.c_int64 * 4)) for name, kind in FIELDS.items()]

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, np.ndarray] = {}
        self.address = ctypes.addressof(self)

    def attach(self, **arrays: Any) -> None:
        """Point array fields at the given arrays, and keep those alive."""
        for name, value in arrays.items():
            array = self.arrays[name] = np.ascontiguousarray(value, dtype=str(FIELDS[name].dtype))
            setattr(self, name, (array.ctypes.data, *array.shape))

    def allocate(self, shape: int | tuple[int, ...], *names: str) -> None:
        """Give each named field its own zeros, which cost no memory until they are touched."""
        self.attach(**{name: np.zeros(shape, dtype=str(FIELDS[name].dtype)) for name in names})


class WorkType(types.Type):
    """Numba's type for a pointer to a `Struct`."""


work_type = WorkType("Work")
register_model(WorkType)(models.OpaqueModel)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = WorkType

    def generic_resolve(self, _: WorkType, name: str) -> Any:
        return FIELDS.get(name)


def _member(context: Any, builder: Any, w: Any, name: str, kind: Any, word: int = 0) -> Any:
    offset = getattr(Struct, name).offset + 8 * word
    pointer = builder.gep(w, [cgutils.intp_t(offset)], inbounds=True)
    return builder.bitcast(pointer, context.get_value_type(kind).as_pointer())


@lower_getattr_generic(WorkType)
def _load(context: Any, builder: Any, _: WorkType, w: Any, name: str) -> Any:
    kind = FIELDS[name]
    if not isinstance(kind, types.Array):
        return builder.load(_member(context, builder, w, name, kind))
    data = builder.load(_member(context, builder, w, name, types.CPointer(kind.dtype)))
    shape = [
        builder.load(_member(context, builder, w, name, types.int64, 1 + axis))
        for axis in range(kind.ndim)
    ]
    strides = [cgutils.intp_t(8)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, strides, itemsize=8, meminfo=None)
    return array._getvalue()


@lower_setattr_generic(WorkType)
def _store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    value = context.cast(builder, args[1], signature.args[1], FIELDS[name])
    builder.store(value, _member(context, builder, args[0], name, FIELDS[name]))


@intrinsic
def work_at(_: Any, address: Any) -> Any:
    """The `Work` at an address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(work_type))

    return work_type(types.int64), build


_doubles = types.CPointer(types.float64)
# job, whether to linearise, t, z, z's row length, parameters; outputs: values, Jacobian entries
MODEL_SIGNATURE = types.void(
    types.int64, types.int64, types.float64, _doubles, types.int64, _doubles, _doubles, _doubles
)


@intrinsic
def call_model(_: Any, address: Any, args: Any) -> Any:
    """Call the cfunc at an address. Arrays among the arguments are passed as pointers."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(args, cgutils.unpack_tuple(builder, values[1]), strict=True)
        words = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in given
        ]
        pointer = types.ExternalFunctionPointer(MODEL_SIGNATURE, get_pointer=int)
        function = builder.inttoptr(values[0], context.get_function_pointer_type(pointer))
        builder.call(function, words)
        return context.get_dummy_value()

    return types.void(address, args), build
