"""Quotients that jump where their divisor passes through 0.

One such as g / |g| or k * g * rsqrt(g²) is a sign, and is taken for that. As it is written, its
derivative near the jump is the difference of two huge numbers. Any other can only be suspected.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .operations import DIVISIONS, Operand

PRODUCTS = {"mul", "rmul", "multiply"}
EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "rdiv": -1, "rtruediv": -1}
POSITIVE = {"add", "radd", "exp", "sigmoid", "softplus", "cosh"}  # as in 1 + y², or variance + 1e-5
FLOORS = {"relu", "clamp", "clip", "clamp_min", "max", "maximum"}
FOLDS = {"abs", "absolute", "square", "norm", "linalg_vector_norm"}
PAIRED_FOLDS = {"min", "minimum", "max", "maximum", *PRODUCTS}  # if both operands hold the state
AFFINE = {"add", "radd", "sub", "rsub", "neg", *PRODUCTS, *DIVISIONS}
LINEAR = {"sum", "mean", "getitem", *AFFINE}
FOLD_DEPTH = 6  # linear operations that are searched for one
AGREEMENT = 1e-3  # between a quotient and the sign that it is taken for


class Quotients:
    """How the tensors of one call were made. The caller keeps them alive."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[str, Sequence[Any]]] = {}

    def note(self, result: Any, name: str, args: Sequence[Any]) -> None:
        """Take in one operation."""
        in_place = any(result is x for x in args)
        self._made[id(result)] = ("", ()) if in_place else (name, args)

    def pole(self, name: str, args: Sequence[Any]) -> Operand:
        """What the operation divides by, if that may be 0."""
        if name in DIVISIONS and len(args) == 2:
            divisor = args[1]
        elif name == "normalize" or exponent(name, args) < 0:
            divisor = args[0]
        else:
            return None
        return None if self._positive(divisor) else divisor

    def cut_off(self, x: Operand) -> bool:
        """Whether x has just been cut off from below, as by ReLU."""
        return self._maker(x)[0] in FLOORS

    def folded(self, x: Operand, moves: Callable[[Operand], bool], depth: int = FOLD_DEPTH) -> bool:
        """Whether x is like w - |y - c| or w² - (y - c)², which turn back as y moves on."""
        name, args = self._maker(x)
        moving = [*filter(moves, args)]
        if name in FOLDS or exponent(name, args) > 1 or (name in PAIRED_FOLDS and len(moving) == 2):
            return True
        linear = name in LINEAR and depth > 0
        return linear and any(self.folded(part, moves, depth - 1) for part in moving)

    def alike(self, a: Operand, b: Operand, moves: Callable[[Operand], bool]) -> bool:
        """Whether a and b are one quantity but for constants, as y + w and (y - c) / w are."""
        return self._same(self._root(a, moves), self._root(b, moves))

    def _root(self, x: Operand, moves: Callable[[Operand], bool]) -> Operand:
        name, args = self._maker(x)
        moving = [*filter(moves, args)]
        affine = name in AFFINE and len(moving) == 1
        return self._root(moving[0], moves) if affine else x

    def computed(self, x: Operand) -> bool:
        """Whether x comes from arithmetic, and is not just a part of the state."""
        return self._maker(x)[0] not in ("clone", "getitem", "unbind", "")

    def sign(self, name: str, args: Sequence[Any], value: Any) -> tuple[Operand, Tensor] | None:
        """k and g, if the operation with this value is k sign(g)."""
        if len(args) != 2:
            return None
        a, b = args
        tries = [(a, b, 1), (b, a, 1)] if name in DIVISIONS else [(a, b, -1), (b, a, -1)]
        for product, magnitude, wanted in tries:
            g, power = self._magnitude(magnitude)
            k = self._cofactor(product, g) if power == wanted else None
            if k is not None:
                k = 1 / k if name in DIVISIONS and product is b else k
                # A tensor may have been written to since it was used.
                differs = (value.abs() - abs(k)).abs() > AGREEMENT * abs(k)
                return None if (differs & value.isfinite()).any() else (k, g)
        return None

    def _maker(self, x: Operand) -> tuple[str, Sequence[Any]]:
        return self._made.get(id(x), ("", ()))

    def _positive(self, x: Operand) -> bool:
        name, args = self._maker(x)
        if exponent(name, args) or name in ("sum", "mean"):
            return self._positive(args[0])
        return name in POSITIVE

    def _same(self, a: Any, b: Any) -> bool:
        """Whether two operands were made in the same way, as by writing y - c twice."""
        if a is b or not (isinstance(a, Tensor) or isinstance(b, Tensor)):
            return a is b or (isinstance(a, int | float | slice | tuple) and repr(a) == repr(b))
        name, args = self._maker(a)
        other_name, other_args = self._maker(b)
        alike = bool(name) and name == other_name and len(args) == len(other_args)
        return alike and torch.equal(a, b) and all(map(self._same, args, other_args))

    def _magnitude(self, x: Operand) -> tuple[Any, float]:
        """g and n such that x = |g|ⁿ. If there are none, n is 0."""
        name, args = self._maker(x)
        n = exponent(name, args)
        if name in ("abs", "absolute") and args:
            return args[0], 1
        if n == 2 or (name in PRODUCTS and len(args) == 2 and self._same(*args)):
            return args[0], 2
        g, power = self._magnitude(args[0]) if n else (None, 0)
        return g, n * power

    def _cofactor(self, x: Operand, g: Tensor) -> Operand:
        """k such that x = k g, or None."""
        if self._same(x, g):
            return 1.0
        name, args = self._maker(x)
        if name == "neg":
            name, args = "mul", (*args, -1.0)
        if name in PRODUCTS and len(args) == 2:
            for part, other in (args, args[::-1]):
                if (k := self._cofactor(part, g)) is not None:
                    return k * other
        return None


def exponent(name: str, args: Sequence[Any]) -> float:
    """The constant power to which an operation raises its first argument, or else 0."""
    if name == "pow" and len(args) == 2 and isinstance(args[1], int | float):
        return args[1]
    return EXPONENTS.get(name, 0) if args else 0
