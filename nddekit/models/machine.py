"""A listing as machine code, by way of LLVM, the compiler inside Numba.

A listing is already in the form that LLVM reads, so this takes milliseconds where compiling the
same function from Python takes seconds. The code cannot raise: as in NumPy, what is undefined is
NaN or infinite, and the caller looks for that. None of the user's text gets into it.
"""

import struct
from collections.abc import Callable, Iterable, Iterator

import llvmlite.binding as llvm
import sympy

from .listing import LONGEST_PRODUCT, Listing
from .rewriting import SMOOTH

LONG = 3000  # lines, past which optimising takes longer than it saves in a few solves

# The functions of C's mathematical library, by their operations.
_LIBRARY = {name: name for name in (*SMOOTH, "floor", "pow")} | {
    "gamma": "tgamma",
    "loggamma": "lgamma",
    "sqrt": "llvm.sqrt.f64",
    "abs": "llvm.fabs.f64",
}
_DECLARATIONS = [
    f"declare double @{name}({'double, double' if name in ('pow', 'atan2') else 'double'})"
    for name in _LIBRARY.values()
]

# The other operations, where {r} is the result and {0}, {1} and {2} are the operands.
_TEMPLATES = {
    "add": ["{r} = fadd double {0}, {1}"],
    "mul": ["{r} = fmul double {0}, {1}"],
    "div": ["{r} = fdiv double {0}, {1}"],
    "Power": ["{r} = call double @power(double {0}, double {1})"],
    "step": ["{r}.on = fcmp ogt double {0}, 0.0", "{r} = uitofp i1 {r}.on to double"],
    "select": [
        "{r}.on = fcmp ogt double {0}, 0.5",
        "{r} = select i1 {r}.on, double {1}, double {2}",
    ],
    "larger": [
        "{r}.on = fcmp ogt double {1}, {2}",
        "{r}.max = select i1 {r}.on, double {1}, double {2}",
        "{r}.nan = fcmp uno double {1}, 0.0",
        "{r} = select i1 {r}.nan, double {1}, double {r}.max",
    ],
    "chain": [
        "{r}.first = fcmp oeq double {0}, 0.0",
        "{r}.second = fcmp oeq double {1}, 0.0",
        "{r}.zero = or i1 {r}.first, {r}.second",
        "{r}.product = fmul double {0}, {1}",
        "{r} = select i1 {r}.zero, double 0.0, double {r}.product",
    ],
}

# array[start:stop:step] = value. The n² slopes of a mean field hold only about n different values.
_FILL = """
define internal void @fill(double* %array, i64 %start, i64 %stop, i64 %step, double %value) {
begin:
  br label %loop
loop:
  %i = phi i64 [%start, %begin], [%next, %loop]
  %at = getelementptr double, double* %array, i64 %i
  store double %value, double* %at
  %next = add i64 %i, %step
  %more = icmp slt i64 %next, %stop
  br i1 %more, label %loop, label %end
end:
  ret void
}"""
SHORTEST_RUN = 8  # stores of one value that are worth a call to fill

# xⁿ. A parameter such as Hill's exponent is often a whole number, and then squaring is far quicker.
_POWER = f"""
define internal double @power(double %x, double %n) {{
begin:
  %positive = fcmp ogt double %n, 0.0
  %small = fcmp ole double %n, {LONGEST_PRODUCT}.0
  %in_range = and i1 %positive, %small
  %safe = select i1 %in_range, double %n, double 1.0
  %count = fptosi double %safe to i64
  %rounded = sitofp i64 %count to double
  %whole = fcmp oeq double %rounded, %n
  br i1 %whole, label %loop, label %general
loop:
  %bits = phi i64 [%count, %begin], [%higher, %loop]
  %square = phi double [%x, %begin], [%squared, %loop]
  %product = phi double [1.0, %begin], [%result, %loop]
  %odd = trunc i64 %bits to i1
  %factor = select i1 %odd, double %square, double 1.0
  %result = fmul double %product, %factor
  %squared = fmul double %square, %square
  %higher = lshr i64 %bits, 1
  %more = icmp ne i64 %higher, 0
  br i1 %more, label %loop, label %end
end:
  ret double %result
general:
  %value = call double @pow(double %x, double %n)
  ret double %value
}}"""
_HELPERS = {"@fill": _FILL, "@power": _POWER}

Reader = Callable[[str, sympy.Symbol], Iterable[str]]


def load(result: str, array: str, index: int | str) -> list[str]:
    """The lines for result = array[index]."""
    return [
        f"{result}.at = getelementptr double, double* {array}, i64 {index}",
        f"{result} = load double, double* {result}.at",
    ]


def _evenly_spaced(indices: list[int]) -> Iterator[range]:
    """The indices, as runs in which they rise by equal steps."""
    indices = sorted(indices)
    first = 0
    while first < len(indices):
        last = min(first + 1, len(indices) - 1)
        step = indices[last] - indices[first] or 1
        while last + 1 < len(indices) and indices[last + 1] - indices[last] == step:
            last += 1
        yield range(indices[first], indices[last] + 1, step)
        first = last + 1


class Assembler:
    """Writes one path through a function, computing each of the listing's results once.

    `prefix` keeps its names apart from other paths', and `read` gives the lines that set a name
    to a symbol's value.
    """

    def __init__(self, listing: Listing, prefix: str, read: Reader) -> None:
        self.listing = listing
        self.prefix = prefix
        self.read = read
        self._names: dict[int, str] = {}

    def store(self, array: str, results: Iterable[tuple[int, int]]) -> Iterator[str]:
        """The lines that compute results, and store each pair's second at the index first."""
        places: dict[int, list[int]] = {}
        for index, result in results:
            places.setdefault(result, []).append(index)
        for position in self.listing.needed(places):
            if position not in self._names:
                yield from self._compute(position)
            value = self._names[position]
            for run in _evenly_spaced(places.get(position, [])):
                if len(run) >= SHORTEST_RUN:
                    steps = f"i64 {run.start}, i64 {run.stop}, i64 {run.step}"
                    yield f"call void @fill(double* {array}, {steps}, double {value})"
                    continue
                for index in run:
                    address = f"{array}.{self.prefix}.{index}"
                    yield f"{address} = getelementptr double, double* {array}, i64 {index}"
                    yield f"store double {value}, double* {address}"

    def _compute(self, position: int) -> Iterable[str]:
        operation, operands, leaf = self.listing.instructions[position]
        if operation == "number":  # LLVM takes the bits of a double
            self._names[position] = "0x" + struct.pack(">d", leaf).hex()
            return []
        name = self._names[position] = f"%{self.prefix}.{position}"
        if operation == "symbol":
            return self.read(name, leaf)
        values = [self._names[operand] for operand in operands]
        if operation in _TEMPLATES:
            return [line.format(*values, r=name) for line in _TEMPLATES[operation]]
        return [f"{name} = call double @{_LIBRARY[operation]}(double {', double '.join(values)})"]


class MachineCode:
    """A C function that returns nothing. Its `address` is good while this object lives."""

    def __init__(self, arguments: str, body: list[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        helpers = [code for name, code in _HELPERS.items() if any(name in line for line in body)]
        lines = [*_DECLARATIONS, *helpers, f"define void @run({arguments}) {{", *body, "}"]
        module = llvm.parse_assembly("\n".join(lines))
        effort = 2 if len(body) < LONG else 0
        target = llvm.Target.from_default_triple().create_target_machine(opt=effort, jit=True)
        self._owner = llvm.create_mcjit_compiler(module, target)
        self._owner.finalize_object()
        self.address: int = self._owner.get_function_address("run")
