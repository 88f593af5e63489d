"""The one place where SymPy becomes code: a list of elementary instructions, and their slopes.

Each instruction works on the results of earlier ones, and none is listed twice. `machine.py` turns
a listing into machine code, and `codegen.py` runs one in PyTorch.
"""

import functools
import sys
from collections.abc import Container, Iterable
from typing import NamedTuple

import sympy

from .rewriting import SMOOTH, Floor, Larger, Power, SafeLog, Select, Sinc, UnitStep

LARGEST = sys.float_info.max
LONGEST_PRODUCT = 64  # whole powers up to this are multiplied out, which is quicker than pow
TINY = 1e-300  # stands in for 0 under a logarithm
ARGUMENTS = sympy.symbols("first second")  # those of a function, in its partial derivatives
SWITCHES = {UnitStep: "step", Floor: "floor", Select: "select", Larger: "larger"}


class Instruction(NamedTuple):
    """An operation on earlier results, or else a "number" or a "symbol" with its `leaf`."""

    operation: str
    operands: tuple[int, ...] = ()
    leaf: float | sympy.Symbol | None = None


class Listing:
    """Instructions in the order of their evaluation. A result is known by its position.

    Slopes are taken with respect to the symbols in `variables`. Some of those are `states`, which
    may rest at 0. There the infinite slope of a root counts as 0, since nothing moves them.
    """

    def __init__(
        self, variables: Container[sympy.Symbol] = (), states: Container[sympy.Symbol] = ()
    ) -> None:
        self.variables = variables
        self.states = states
        self.instructions: list[Instruction] = []
        self._positions: dict[Instruction, int] = {}
        self._recorded: dict[sympy.Expr, int] = {}
        self._slopes: dict[int, dict[sympy.Symbol, int]] = {}
        self.zero = self._number(0.0)
        self.one = self._number(1.0)

    def record(self, e: sympy.Expr) -> int:
        """List an expression that a `Rewriter` made, and return the position of its value."""
        return self._record(e, self._recorded)

    def needed(self, results: Iterable[int], done: Container[int] = ()) -> list[int]:
        """The instructions that the results depend on, in order, back to those that are `done`."""
        found = set(results)
        pending = list(found)
        while pending:
            for operand in self.instructions[pending.pop()].operands:
                if operand not in found and operand not in done:
                    found.add(operand)
                    pending.append(operand)
        return sorted(found)

    def slopes(self, result: int) -> dict[sympy.Symbol, int]:
        """List the result's derivative in each variable that it depends on."""
        for position in self.needed([result], done=self._slopes):
            if position not in self._slopes:
                self._slopes[position] = self._differentiate(position)
        return self._slopes[result]

    def _append(self, instruction: Instruction) -> int:
        if instruction not in self._positions:
            self._positions[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._positions[instruction]

    def _number(self, value: float) -> int:
        return self._append(Instruction("number", leaf=value))

    def _apply(self, operation: str, *operands: int) -> int:
        if operation in ("mul", "chain") and self.one in operands:
            return operands[1] if operands[0] == self.one else operands[0]
        return self._append(Instruction(operation, operands))

    def _combine(self, operation: str, operands: list[int]) -> int:
        """A sum or product of many, in pairs, so that no slope is carried through a long chain."""
        if len(operands) <= 1:
            return operands[0] if operands else self.one
        half = len(operands) // 2
        first = self._combine(operation, operands[:half])
        return self._apply(operation, first, self._combine(operation, operands[half:]))

    def _record(self, e: sympy.Expr, known: dict[sympy.Expr, int]) -> int:
        if e not in known:
            known[e] = self._translate(e, known)
        return known[e]

    def _translate(self, e: sympy.Expr, known: dict[sympy.Expr, int]) -> int:
        if e.is_Symbol:
            return self._append(Instruction("symbol", leaf=e))
        if e.is_Atom:
            return self._number(float(e))
        if e.is_Mul or e.is_Pow:
            return self._fraction(sympy.Mul.make_args(e), known)
        if isinstance(e, Sinc):
            return self._record(e.formula(), known)
        if isinstance(e, sympy.polygamma):
            return self._record(_digamma(e.args[1]), known)
        operands = [self._record(arg, known) for arg in e.args]
        if e.is_Add:
            return self._combine("add", operands)
        if isinstance(e, SafeLog):
            size = self._apply("add", self._apply("abs", *operands), self._number(TINY))
            return self._apply("log", size)
        return self._apply(SWITCHES.get(type(e), type(e).__name__), *operands)

    def _fraction(self, factors: Iterable[sympy.Expr], known: dict[sympy.Expr, int]) -> int:
        """A product with one division at most, since a * (1 / b) rounds twice."""
        above: list[int] = []
        below: list[int] = []
        for factor in factors:
            if factor.is_Pow:
                exponent = float(factor.exp)
                power = self._power(self._record(factor.base, known), abs(exponent))
                (above if exponent > 0 else below).append(power)
            elif factor.is_Rational and factor.q > 1:
                above.append(self._number(float(factor.p)))
                below.append(self._number(float(factor.q)))
            else:
                above.append(self._record(factor, known))
        product = self._combine("mul", above)
        return self._apply("div", product, self._combine("mul", below)) if below else product

    def _power(self, base: int, exponent: float) -> int:
        if exponent.is_integer() and exponent <= LONGEST_PRODUCT:
            return self._combine("mul", [base] * int(exponent))
        if exponent == 0.5:
            return self._apply("sqrt", base)
        return self._apply("Power", base, self._number(exponent))

    def _differentiate(self, position: int) -> dict[sympy.Symbol, int]:
        """The chain rule for one instruction, whose operands have their slopes."""
        operation, operands, leaf = self.instructions[position]
        if operation == "symbol":
            return {leaf: self.one} if leaf in self.variables else {}
        if operation in ("step", "floor"):
            return {}
        if operation in ("select", "larger"):
            switch = operands[0]
            on, off = (self._slopes[side] for side in operands[1:])
            return {
                x: self._apply("select", switch, on.get(x, self.zero), off.get(x, self.zero))
                for x in on | off
            }
        # A chain is a product in which 0 times infinity is 0. Without it, 1 / (1 + exp(u)) would
        # have no slope where exp overflows, and sqrt(Max(u, 0)) none where u is negative.
        product = "mul" if operation in ("add", "mul") else "chain"
        total: dict[sympy.Symbol, int] = {}
        for index, operand in enumerate(operands):
            if not self._slopes[operand]:
                continue
            partial = self._partial(position, index)
            at_rest = self._at_rest(position, partial) if index == 0 else partial
            for x, slope in self._slopes[operand].items():
                factor = at_rest if x in self.states else partial
                term = slope if factor == self.one else self._apply(product, factor, slope)
                total[x] = self._apply("add", total[x], term) if x in total else term
        return total

    def _at_rest(self, position: int, partial: int) -> int:
        """A root's derivative in its base, but 0 where that is infinite. Others stay the same."""
        if self.instructions[position].operation not in ("sqrt", "Power"):
            return partial
        infinite = self._apply("step", self._apply("add", partial, self._number(-LARGEST)))
        return self._apply("select", infinite, self.zero, partial)

    def _partial(self, position: int, index: int) -> int:
        """The derivative of an instruction in one of its operands."""
        operation, operands, _ = self.instructions[position]
        if operation == "add":
            return self.one
        if operation == "mul":
            return operands[1 - index]
        if operation == "div":
            inverse = self._apply("div", self.one, operands[1])
            if index == 0:
                return inverse
            return self._apply("mul", self._apply("mul", self._number(-1.0), position), inverse)
        if operation == "sqrt":
            return self._apply("div", self._number(0.5), position)
        formula = _partial_formula(operation, len(operands), index)
        return self._record(formula, dict(zip(ARGUMENTS, operands, strict=False)))


@functools.cache
def _partial_formula(name: str, count: int, index: int) -> sympy.Expr:
    function = Power if name == "Power" else SMOOTH[name]
    return function(*ARGUMENTS[:count]).fdiff(index + 1)


def _digamma(x: sympy.Expr) -> sympy.Expr:
    """The derivative of log Γ, which C's library lacks, to about 1e-14."""

    def for_positive(y: sympy.Expr) -> sympy.Expr:
        """The asymptotic series at y + 12, brought back by ψ(y) = ψ(y + 1) - 1 / y."""
        shift = 12
        far = y + shift
        series = sum(sympy.bernoulli(k) / k / far**k for k in range(2, shift, 2))
        return sympy.log(far) - 1 / (2 * far) - series - sum(1 / (y + k) for k in range(shift))

    reflected = for_positive(1 - x) - sympy.pi / sympy.tan(sympy.pi * x, evaluate=False)
    return Select(UnitStep(x), for_positive(x), reflected)
