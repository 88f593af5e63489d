"""Printing a lowered equation as code: one C function for the engine, and PyTorch functions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import sympy
import torch
from sympy.printing.pycode import PythonCodePrinter
from torch import Tensor

from nddekit.engine.layout import MODEL_SIGNATURE
from nddekit.engine.work import JIT

from .lowering import FUNCTIONS, Lowered, T

_SCALAR = {
    "Step": "(1.0 if {0} > 0 else 0.0)",
    "Select": "(({1}) if {0} > 0.5 else ({2}))",
    "Larger": "max({1}, {2})",
    "SafeLog": "log(max(abs({0}), 1e-300))",
    "Power": "(({0}) ** ({1}))",
}
_TENSOR = _SCALAR | {
    "Step": "({0} > 0).double()",
    "Select": "select({0}, {1}, {2})",
    "Larger": "select({0}, {1}, {2})",
}


class _Printer(PythonCodePrinter):
    def __init__(self, templates: dict[str, str]) -> None:
        super().__init__({"fully_qualified_modules": False})
        self.templates = templates

    def _print(self, e: Any, **options: Any) -> str:
        if isinstance(e, sympy.Function):
            name, args = type(e).__name__, [self._print(arg) for arg in e.args]
            template = self.templates.get(name)
            return template.format(*args) if template else f"{name}({', '.join(args)})"
        if isinstance(e, sympy.Number) and not (e.is_Integer and abs(e) < 2**31):
            return repr(float(e))
        return super()._print(e, **options)


def _define(source: str, library: Any, **names: Any) -> Callable[..., Any]:
    """Run source that was printed from a `Lowered`, and so holds none of the user's text."""
    scope = {name: getattr(library, name) for name in [*FUNCTIONS.split(), "sqrt"]} | names
    exec(source, scope)
    return scope["model"]


class Compiled(NamedTuple):
    """The C function, and the pattern of its Jacobians; see `engine.layout.Model`."""

    function: Any
    job_start: np.ndarray
    entries: np.ndarray


def compile_model(lowered: Lowered) -> Compiled:
    """One function whose job 0 is f and whose job 1 + j is α_j, each with its sparse Jacobian."""
    lines = ["def model(job, linearise, t, z, stride, p, out, jacobian):"]
    entries: list[tuple[int, int, int]] = []
    job_start = [0]
    for job, outputs in enumerate([lowered.rhs, *([j.time] for j in lowered.lookups)]):
        slopes = []
        for row, output in enumerate(outputs):
            for place in sorted(output.free_symbols - {T}, key=lowered.places.__getitem__):
                if (slope := output.diff(place)) != 0:
                    slopes.append(slope)
                    entries.append((row, *lowered.places[place]))
        lines.append(f"    if job == {job}:")
        lines += ["        " + line for line in _job(lowered, outputs, slopes, job_start[-1])]
        job_start.append(len(entries))
    pattern = np.array(entries, dtype=np.int64).reshape(-1, 3)
    return Compiled(_cfunc("\n".join(lines)), np.array(job_start), pattern)


def _job(
    lowered: Lowered, outputs: Sequence[sympy.Expr], slopes: Sequence[sympy.Expr], offset: int
) -> Iterator[str]:
    code = _Printer(_SCALAR).doprint
    used = set().union(*(output.free_symbols for output in outputs))
    for place, (row, column) in lowered.places.items():
        if place in used:
            yield f"{place} = " + (f"p[{column}]" if row < 0 else f"z[{row} * stride + {column}]")
    common, reduced = sympy.cse([*outputs, *slopes], sympy.numbered_symbols("c"), order="none")
    early = set().union(*(output.free_symbols for output in reduced[: len(outputs)]))
    for name, value in reversed(common):
        if name in early:
            early |= value.free_symbols
    yield from (f"{name} = {code(value)}" for name, value in common if name in early)
    yield from (f"out[{i}] = {code(value)}" for i, value in enumerate(reduced[: len(outputs)]))
    if slopes:
        yield "if linearise:"
        yield from (f"    {name} = {code(value)}" for name, value in common if name not in early)
        for i, value in enumerate(reduced[len(outputs) :], start=offset):
            yield f"    jacobian[{i}] = {code(value)}"
    yield "return"


@functools.cache
def _cfunc(source: str) -> Any:
    return numba.cfunc(MODEL_SIGNATURE, **JIT)(_define(source, math))


def _select(switch: Tensor, a: Any, b: Any) -> Tensor:
    a, b = (x if isinstance(x, Tensor) else switch.new_tensor(x) for x in (a, b))
    if switch.ndim == 0:  # torch.where would let a NaN in the other branch spoil the gradient
        return a if switch > 0.5 else b
    return torch.where(switch > 0.5, a, b)


def torch_function(lowered: Lowered, outputs: Sequence[sympy.Expr]) -> Callable[..., Tensor]:
    """The function (p, t, *z) -> the outputs stacked on a last axis, which is z's state axis."""
    lines = ["def model(p, t, *z):"]
    used = set().union(*(output.free_symbols for output in outputs))
    for place, (row, column) in lowered.places.items():
        if place in used:
            value = f"p[{column}]" if row < 0 else f"z[{row}][..., {column}]"
            lines.append(f"    {place} = {value}")
    lines.append(f"    return stack(t, {', '.join(map(_Printer(_TENSOR).doprint, outputs))})")
    return _define("\n".join(lines), torch, select=_select, stack=_stack)


def _stack(t: Tensor, *parts: Any) -> Tensor:
    tensors = [part if isinstance(part, Tensor) else t.new_tensor(part) for part in parts]
    return torch.stack(torch.broadcast_tensors(*tensors), -1) if parts else t.new_zeros(0)
