"""The machine code that a script calls. Each kernel is compiled when it is first needed.

An *instruction* is WORDS whole numbers: the address of a kernel, and then its arguments. One that
points to memory is an area plus AREAS times an offset in bytes. The *context* says where each area
begins. A kernel takes the addresses of the instruction and of the context.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from ..compiled.jobs import READ_GAUGES
from .elementary import FUNCTIONS, Vector, declared, needs, vector_type

WORDS = 16
# The context's words. The first are the areas' addresses.
(
    CONTEXT,
    TABLES,  # what is the same in every solve
    CONSTANTS,
    SCRATCH,
    RECORD,  # what the transpose will need of this evaluation
    COTANGENTS,
    GRADIENTS,
    GIVEN,  # the engine's two arrays
    RESULT,
    T,
    H,
    TAPE,  # the address of the first record
    RECORD_BYTES,
    RECORDS,
    ENTRIES,  # from here on, the address of each request's first instruction
) = range(15)
AREAS = 16

INT = ir.IntType(64)
INDEX = ir.IntType(32)
BYTES = ir.IntType(8).as_pointer()
KERNEL = ir.FunctionType(ir.VoidType(), [INT.as_pointer(), INT.as_pointer()])
_OWNERS: list[Any] = []  # of the machine code, which lives as long as they do


@functools.cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def register_bytes() -> int:
    """The size of this processor's vectors."""
    features = _processor()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


class Writer:
    """Writes one function."""

    def __init__(self, kind: ir.FunctionType = KERNEL) -> None:
        self.function = ir.Function(ir.Module(), kind, "run")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._read = 0

    def word(self, words: Any, index: Any) -> Any:
        """The address of words[index]."""
        return self.builder.gep(words, [INT(index) if isinstance(index, int) else index])

    def number(self) -> Any:
        """The instruction's next argument."""
        self._read += 1
        return self.builder.load(self.word(self.function.args[0], self._read))

    def pointer(self, element: ir.Type) -> Any:
        """The same, for one that points to memory."""
        builder = self.builder
        word = self.number()
        area = builder.load(self.word(self.function.args[1], builder.urem(word, INT(AREAS))))
        address = builder.add(area, builder.udiv(word, INT(AREAS)))
        return builder.inttoptr(address, element.as_pointer())

    def load(self, pointer: Any, index: Any, dtype: np.dtype, width: int = 1) -> Vector:
        at = self.builder.bitcast(self.word(pointer, index), vector_type(dtype, width).as_pointer())
        return Vector(self.builder, self.builder.load(at, align=dtype.itemsize), dtype)

    def store(self, x: Vector, pointer: Any, index: Any) -> None:
        at = self.builder.bitcast(self.word(pointer, index), x.code.type.as_pointer())
        self.builder.store(x.code, at, align=x.dtype.itemsize)

    def spread(self, x: Vector, width: int) -> Vector:
        """One number, so many times."""
        everywhere = ir.Constant(ir.VectorType(INDEX, width), None)
        return x.like(self.builder.shuffle_vector(x.code, x.code, everywhere))

    def cast(self, x: Vector, dtype: np.dtype) -> Vector:
        change = self.builder.fpext if dtype.itemsize > x.dtype.itemsize else self.builder.fptrunc
        return Vector(self.builder, change(x.code, vector_type(dtype, x.code.type.count)), dtype)

    @contextlib.contextmanager
    def loop(self, stop: Any, step: int = 1, carried: list[Vector] | None = None) -> Iterator[Any]:
        """For i in range(0, stop, step), at least once. The body replaces what is `carried`."""
        builder = self.builder
        carried = [] if carried is None else carried
        before = builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        first = [INT(0), *(x.code for x in carried)]
        i, *others = variables = [builder.phi(x.type) for x in first]
        carried[:] = [x.like(code) for x, code in zip(carried, others, strict=True)]
        yield i
        following = [builder.add(i, INT(step)), *(x.code for x in carried)]
        for variable, start, value in zip(variables, first, following, strict=True):
            variable.add_incoming(start, before)
            variable.add_incoming(value, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following[0], stop), body, after)
        builder.position_at_end(after)

    def compiled(self) -> int:
        """End the function, and return its address."""
        self.builder.ret_void()
        name, features = _processor()
        target = llvm.Target.from_default_triple()
        machine = target.create_target_machine(name, features, opt=2, jit=True)
        owner = llvm.create_mcjit_compiler(llvm.parse_assembly(str(self.function.module)), machine)
        owner.finalize_object()
        _OWNERS.append(owner)
        return owner.get_function_address("run")


def _real(dtype: np.dtype) -> ir.Type:
    return vector_type(dtype, 1).element


@functools.cache
def dispatcher() -> int:
    """The delegate of a `compiled.memory.ModelField`, which runs a request's instructions."""
    real = ir.DoubleType()
    w = Writer(ir.FunctionType(ir.VoidType(), [INT, INT, INT, real, real, BYTES, BYTES]))
    builder = w.builder
    address, request, slot, t, h, given, result = w.function.args
    context = builder.inttoptr(address, INT.as_pointer())

    def read(index: Any) -> Any:
        return builder.load(w.word(context, index))

    offset = builder.mul(builder.urem(slot, read(RECORDS)), read(RECORD_BYTES))
    words = {T: builder.bitcast(t, INT), H: builder.bitcast(h, INT)}
    words |= {GIVEN: builder.ptrtoint(given, INT), RESULT: builder.ptrtoint(result, INT)}
    same_stage = builder.icmp_signed("==", request, INT(READ_GAUGES))  # as was last evaluated
    words[RECORD] = builder.select(same_stage, read(RECORD), builder.add(read(TAPE), offset))
    for index, word in words.items():
        builder.store(word, w.word(context, index))
    entry = builder.add(request, INT(ENTRIES))
    first = builder.inttoptr(read(entry), INT.as_pointer())
    length = builder.sub(read(builder.add(entry, INT(1))), read(entry))
    words_to_run = builder.udiv(length, INT(INT.width // 8))
    with (
        builder.if_then(builder.icmp_signed(">", length, INT(0))),
        w.loop(words_to_run, WORDS) as i,
    ):
        instruction = w.word(first, i)
        kernel = builder.inttoptr(builder.load(instruction), KERNEL.as_pointer())
        builder.call(kernel, [instruction, context])
    return w.compiled()


def formula(operation: str, operand: int | None) -> Callable[..., Vector] | None:
    """A function's value, or its slope in one operand."""
    function = FUNCTIONS[operation]
    return function.value if operand is None else function.slopes[operand]


@functools.cache
def elementwise(operation: str, operand: int | None, dtype: np.dtype, width: int) -> int:
    """(n, out, *what the formula needs): out = a value, or out += a slope. It may run past n."""
    chosen = formula(operation, operand)
    assert chosen is not None
    w = Writer()
    n = w.number()
    out, *arrays = [w.pointer(_real(dtype)) for _ in range(1 + len(needs(chosen)))]
    with w.loop(n, width) as i:
        value = chosen(*(w.load(x, i, dtype, width) for x in arrays))
        w.store(value if operand is None else w.load(out, i, dtype, width) + value, out, i)
    return w.compiled()


@functools.cache
def gather(target: np.dtype, source: np.dtype, adding: bool, width: int) -> int:
    """(n, out, to, x, origin, factor): out[to] = factor x[origin], or else +=.

    Each of the n pairs of indices begins a run of `width` entries.
    """
    wide = np.dtype(np.float64)
    w = Writer()
    n = w.number()
    out, to, x, origin = map(w.pointer, (_real(target), INDEX, _real(source), INDEX))
    factor = w.spread(w.load(w.pointer(_real(wide)), 0, wide), width)
    with w.loop(n) as i:
        here, there = (w.builder.load(w.word(index, i)) for index in (to, origin))
        value = w.cast(factor * w.cast(w.load(x, there, source, width), wide), target)
        w.store(w.load(out, here, target, width) + value if adding else value, out, here)
    return w.compiled()


@functools.cache
def product(dtype: np.dtype, height: int, width: int, chains: int) -> int:
    """C = S + A B for m rows and n columns, in tiles that stay in the processor's registers.

    The arguments are m, n, k; C, S, A, B; the length of a row of C and of B; the distance between
    the rows of S; and those between the rows and between the columns of A.

    Each addition waits for the one before. So a small tile is summed in several `chains`, whose
    number must divide k.
    """
    w = Writer()
    builder = w.builder
    m, n, k = (w.number() for _ in range(3))
    c, s, a, b = (w.pointer(_real(dtype)) for _ in range(4))
    length, s_row, a_row, a_column = (w.number() for _ in range(4))

    def at(row: Any, stride: Any, column: Any) -> Any:
        return builder.add(builder.mul(row, stride), column)

    with w.loop(n, width) as j, w.loop(m, height) as first:
        rows = [builder.add(first, INT(r)) for r in range(height)]
        tile = [w.load(s, at(i, s_row, j), dtype, width) for i in rows]
        a_rows = [w.word(a, builder.mul(i, a_row)) for i in rows]
        tile += [tile[0].like(0)] * (height * (chains - 1))
        with w.loop(k, chains, carried=tile) as first_term:
            for chain in range(chains):
                p = builder.add(first_term, INT(chain))
                b_row = w.load(b, at(p, length, j), dtype, width)
                column = builder.mul(p, a_column)
                for r, row in enumerate(a_rows, height * chain):
                    tile[r] += b_row * w.spread(w.load(row, column, dtype), width)
        for r, i in enumerate(rows):
            w.store(functools.reduce(Vector.__add__, tile[r::height]), c, at(i, length, j))
    return w.compiled()


@functools.cache
def clear() -> int:
    """(n, out): zero n bytes."""
    w = Writer()
    n = w.number()
    args = [w.pointer(BYTES.pointee), BYTES.pointee(0), n, ir.IntType(1)(0)]
    declared(w.builder, "llvm.memset.p0.i64", ir.VoidType(), args)
    return w.compiled()


@functools.cache
def largest(dtype: np.dtype) -> int:
    """(n, out, x): out = max |x| in float64, which is NaN if an entry is."""
    wide = np.dtype(np.float64)
    w = Writer()
    n = w.number()
    out, x = map(w.pointer, (_real(wide), _real(dtype)))
    # Magnitudes are in the order of their bits, where NaN comes last.
    bits = ir.VectorType(ir.IntType(8 * dtype.itemsize), 1)
    most = [Vector(w.builder, ir.Constant(bits, None), dtype)]
    with w.loop(n, carried=most) as i:
        size = w.builder.bitcast(w.load(x, i, dtype).built_in("fabs").code, bits)
        larger = w.builder.icmp_signed(">", size, most[0].code)
        most[0] = most[0].like(w.builder.select(larger, size, most[0].code))
    found = most[0].like(w.builder.bitcast(most[0].code, vector_type(dtype, 1)))
    w.store(w.cast(found, wide), out, 0)
    return w.compiled()
