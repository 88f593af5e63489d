"""Distributed delays. Only an equation that has one comes here, or waits for this to compile.

A distributed delay is a lookup whose value is an integral over the past. There are two methods:

`convolution` takes a gamma kernel's average of a smooth function of the past. It sums up each piece
of the past once, so it is quick, and its cost hardly grows with the steps that the kernel covers.

`quadrature` takes any other, as ∫ g(v) dv. The integrand g is a model in its own right. Its "time"
is v, its lookups read the solve's own pieces, and its parameters are all that it takes from the
equation: t, x(t), the kernel's mean and so on.

This file gives them memory.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..memory import Memory, bytes_of
from .records import NOTES, ConvolutionWork

TAIL_SLACK = 10.0  # a gamma kernel is cut where a bound on its tail is rtol over this


class Integral(NamedTuple):
    """A distributed delay for the quadrature."""

    lookup: int
    job: int  # of the model's function, which gives the integrand's parameters
    program: Any  # the integrand's
    endless: bool  # whether v is log(lag / mean) of a gamma kernel, and not in [0, 1]


class Average(NamedTuple):
    """A distributed delay that is a convolution. See `Body` for the members."""

    lookup: int
    job: int
    landmark: int
    source: int
    linear: bool
    columns: int

    def sizes(self, solve: Mapping[str, int]) -> dict[str, int]:
        """The sizes that its records name, from those of the solve."""
        columns = self.columns
        return {
            **solve,
            "columns": columns,
            "entries": columns * solve["lanes"],
            "entries and mass": columns * solve["lanes"] + 1,
            "any entries": columns * solve["any lanes"],
            "sweep entries": columns * 2,
            "cells": 2 * solve["pieces"],
            "swept cells": 2 * solve["swept pieces"],
        }

    def bytes(self, solve: Mapping[str, int]) -> int:
        """Of its memory."""
        return bytes_of(self.sizes(solve), ConvolutionWork)


class AverageSpace(Memory):
    """The memory of a convolution, which tells the solve where to find it."""

    record = ConvolutionWork

    def __init__(self, solve: Memory, average: Average, sizes: Mapping[str, int]) -> None:
        super().__init__(average.sizes(sizes))
        lanes = sizes["states"] * np.arange(sizes["any lanes"])
        members = average._asdict()
        self.write("convolution", solve=solve.address, lookup=members.pop("lookup"))
        self.write("body", place=np.add.outer(lanes, range(average.columns)).ravel(), **members)
        solve.arrays["field", "integrals"][average.lookup] = (
            compiled_convolution().address,
            self.address,
        )


def gamma_spread(shape: Any, rtol: float) -> Any:
    """The r for which all but a negligible part of a gamma kernel has exp(-r) < lag / mean < 1 + r.

    It comes from Chernoff's bound.
    """
    depth = math.log(TAIL_SLACK / rtol) / shape
    return depth + (2 * depth) ** 0.5


@functools.cache
def compiled_quadrature() -> Any:
    """`quadrature.run` as a C function."""
    from .quadrature import run
    from .routines import compile_routine

    return compile_routine(run, "its integrals")


@functools.cache
def compiled_convolution() -> Any:
    """`convolution.convolve` as a C function."""
    from .convolution import convolve
    from .routines import compile_routine

    return compile_routine(convolve, "its gamma kernels")


def nest(solve: Memory, integral: Integral, own: Memory) -> Memory:
    """Give an integrand's memory the solve's past, and tell the solve where to find it."""
    for part, name in solve.arrays:
        if part in ("mesh", "breaks") or (part, name) == ("sweep", "advanced"):
            own.hold(part, name, solve.arrays[part, name])
    slots = len(solve.arrays["field", "tape"])
    own.hold("quadrature", "kept", np.zeros((slots, NOTES + integral.program.parameters)))
    own.write("quadrature", solve=solve.address, lookup=integral.lookup, job=integral.job)
    own.write("quadrature", endless=integral.endless)
    own.write("quadrature", switching=not all(integral.program.wiring.causal))
    solve.arrays["field", "integrals"][integral.lookup] = compiled_quadrature().address, own.address
    return own
