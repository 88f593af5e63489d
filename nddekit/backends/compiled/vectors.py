"""Arithmetic on long rows, in the processor's vectors.

The engine is compiled without vector loops, which would slow down its many short rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nddekit.engine.primitives import Bank, Weights

from .jit import inlined, shared
from .memory import WORD

WIDTH = 8  # numbers in a vector. LLVM splits one that is too long for the processor
LONG = 2 * WIDTH  # the least length of a row that gains from them
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


@intrinsic
def _on_one_vector(_: Any, out: Any, factor: Any, x: Any, adding: Any) -> Any:
    """`_scale`, for the vectors at two addresses."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        out, factor, x, adding = args
        target = builder.inttoptr(out, _VECTOR.as_pointer())
        source = builder.inttoptr(x, _VECTOR.as_pointer())
        factors = _VECTOR(None)
        for place in range(WIDTH):
            factors = builder.insert_element(factors, factor, ir.IntType(32)(place))
        nothing = _VECTOR([-0.0] * WIDTH)  # which changes no sum, not even the sign of a zero
        before = builder.select(adding, builder.load(target, align=WORD), nothing)
        term = builder.fmul(factors, builder.load(source, align=WORD), flags=["contract"])
        builder.store(builder.fadd(before, term, flags=["contract"]), target, align=WORD)
        return context.get_dummy_value()

    return types.void(types.int64, types.float64, types.int64, types.boolean), build


@inlined
def _scale(out: np.ndarray, factor: float, x: np.ndarray, adding: bool) -> None:
    """out = factor x, or if `adding` out += factor x, as far as the shorter row goes."""
    length = min(len(out), len(x))
    whole = length - length % WIDTH
    for start in range(0, whole, WIDTH):
        _on_one_vector(out[start:].ctypes.data, factor, x[start:].ctypes.data, adding)
    for column in range(whole, length):
        out[column] = (out[column] if adding else -0.0) + factor * x[column]


@shared
def mix(out: np.ndarray, weights: Weights, bank: Bank, n: int) -> None:
    """out = Σ weights[r] bank[r], over r < n. Of the bank's rows, out may be only the first."""
    for r in range(n):
        _scale(out, weights[r], bank[r], r > 0)


@shared
def unmix(bank: Bank, n: int, weights: Weights, given: np.ndarray) -> None:
    """Transpose `mix`."""
    for r in range(n):
        _scale(bank[r], weights[r], given, True)
