"""Numba beyond its documented, high-level interface; `linking` has the rest.

It teaches Numba to read and write the structs of `memory`, and to call a C function by its address.
"""

import functools
from typing import Any

import numba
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

from .memory import WORD, ArrayMember, CompiledWork, Struct, struct_for

# The engine allocates nothing, so it needs no reference counting, which would triple its time.
NO_ALLOCATION = {"_nrt": False}


class StructType(types.Type):
    """Numba's type for a pointer to a struct. It holds only a name, as Numba pickles it."""


_STRUCTS: dict[str, type[Struct]] = {}


def _type_of(kind: Any) -> types.Type:
    if isinstance(kind, ArrayMember):
        return types.Array(numba.from_dtype(kind.dtype), len(kind.shape), "C")
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    _STRUCTS[kind.__name__] = kind
    return StructType(kind.__name__)


def _member_type(struct: StructType, name: str) -> types.Type | None:
    kind = _STRUCTS[struct.name].members.get(name)
    return None if kind is None else _type_of(kind)


def _address(builder: Any, struct: StructType, pointer: Any, name: str, word: int = 0) -> Any:
    offset = getattr(_STRUCTS[struct.name], name).offset + WORD * word
    return builder.gep(pointer, [cgutils.intp_t(offset)], inbounds=True)


def _load(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    def read(kind: types.Type, word: int) -> Any:
        address = _address(builder, struct, pointer, name, word)
        return builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()))

    kind: Any = _member_type(struct, name)
    if isinstance(kind, StructType):
        return _address(builder, struct, pointer, name)
    if not isinstance(kind, types.Array):
        return read(kind, 0)

    def fixed(kind: types.Type, word: int) -> Any:
        """Only Python replaces an array, so compiled code may remember its address and shape."""
        value = read(kind, word)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    declared = _STRUCTS[struct.name].members[name].shape
    shape = [  # LLVM makes good use of a length that is known
        cgutils.intp_t(length) if isinstance(length, int) and length else fixed(types.int64, word)
        for word, length in enumerate(declared, start=1)
    ]
    strides = [cgutils.intp_t(WORD)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    members = {
        "data": fixed(types.CPointer(kind.dtype), 0),
        "nitems": functools.reduce(builder.mul, shape),
        "itemsize": cgutils.intp_t(WORD),
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }
    model = context.data_model_manager[kind]
    array = context.get_constant_null(kind)
    for member, value in members.items():
        array = model.set(builder, array, value, member)
    return array


def _store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, given = signature.args
    kind = _member_type(struct, name)
    address = _address(builder, struct, args[0], name)
    slot = builder.bitcast(address, context.get_value_type(kind).as_pointer())
    builder.store(context.cast(builder, args[1], given, kind), slot)


@functools.cache
def register_structs() -> None:
    """Let compiled code use a struct's members as attributes."""
    register_model(StructType)(models.OpaqueModel)
    lower_getattr_generic(StructType)(_load)
    lower_setattr_generic(StructType)(_store)

    @infer_getattr
    class Members(AttributeTemplate):
        key = StructType

        def generic_resolve(self, struct: StructType, name: str) -> types.Type | None:
            return _member_type(struct, name)


def reader_of(record: type) -> Any:
    """A compiled function from an address to the record that lies there."""

    @intrinsic
    def record_at(_: Any, address: Any) -> Any:
        record_type = _type_of(struct_for(record))

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(record_type))

        return record_type(types.int64), build

    return record_at


work_at = reader_of(CompiledWork)


@intrinsic
def call_routine(_: Any, address: Any, args: Any) -> Any:
    """Call a C function of plain numbers that returns nothing."""
    pointer = types.ExternalFunctionPointer(types.void(*args), get_pointer=int)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], context.get_function_pointer_type(pointer))
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(address, args), build


@intrinsic
def call_model(_: Any, address: Any, args: Any) -> Any:
    """Call a model's C function, which returns nothing. Arrays are passed as pointers."""
    doubles = types.CPointer(types.float64)
    model = types.void(*(doubles if isinstance(kind, types.Array) else kind for kind in args))

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(args, cgutils.unpack_tuple(builder, values[1]), strict=True)
        words = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in given
        ]
        pointer = types.ExternalFunctionPointer(model, get_pointer=int)
        function = builder.inttoptr(values[0], context.get_function_pointer_type(pointer))
        builder.call(function, words)
        return context.get_dummy_value()

    return types.void(address, args), build
