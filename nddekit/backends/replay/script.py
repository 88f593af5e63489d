"""A graph and its transpose, as instructions for `kernels`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ..compiled import jobs
from ..compiled.memory import WORD
from . import kernels
from .elementary import FUNCTIONS, needs
from .graph import Graph, Node, Route
from .kernels import (
    AREAS,
    CONSTANTS,
    CONTEXT,
    COTANGENTS,
    GIVEN,
    GRADIENTS,
    RECORD,
    RESULT,
    SCRATCH,
    TABLES,
)

# Requests beyond the engine's
PREPARE = len(jobs.REQUESTS)  # before a solve
GATHER_GRADIENTS = PREPARE + 1  # after a sweep
READ_CORNERS = PREPARE + 2  # evaluate, and give `Graph.corners` in place of the result
ALIGNMENT = 64  # bytes, so that a kernel which runs past the end of an array meets only padding
FEW = 4  # entries, below which they are taken one at a time
LONG_ROUTE = 128  # entries, below which a gather does not repay a kernel for vectors
WIDEST_RUN = 8
TILE_ROWS = 4
BUSY_REGISTERS = 8  # sums that a processor can have under way at once
LONG_SUM = 16  # terms
TILE_REGISTERS = {16: 8, 32: 8, 64: 16}  # half of those that there are, by their bytes

Instruction = tuple[int, ...]


def at(area: int, offset: int = 0) -> int:
    """The word that points so many bytes into an area."""
    return area + AREAS * offset


class Script:
    """The instructions of each request, and the memory that they need.

    `lanes` is that of the sweep, or 0 if there is to be none. Each constant is one of the engine's
    groups, after the lags.

    Attributes
    ----------
    sizes : Counter
        The bytes in each area.
    values, cotangents : dict
        Where each node lies, and by node and lane where its cotangent does.
    """

    def __init__(self, graph: Graph, lanes: int) -> None:
        self.graph = graph
        self.lanes = lanes
        self.states = graph.result.size
        self.lags = len(graph.arguments) - 2
        self.groups = self.lags + len(graph.constants)
        self.sizes: Counter[int] = Counter()
        self._tables: dict[bytes, int] = {}
        self.one = self._table(np.ones(1))
        self.h = at(CONTEXT, WORD * kernels.H)

        time, *rows = graph.arguments
        self.values = {time: at(CONTEXT, WORD * kernels.T)}
        outputs = [x for x in (graph.result, graph.corners, graph.gauges) if x]
        self.values |= dict.fromkeys(outputs, at(RESULT))
        self.cotangents: dict[tuple[Node, int], int] = {}
        for r, node in enumerate(rows):
            self.values[node] = at(GIVEN, WORD * self.states * r)
            for lane in range(lanes):
                self.cotangents[node, lane] = at(RESULT, WORD * self.states * (2 * r + lane))
        for lane in range(lanes):
            self.cotangents[graph.result, lane] = at(GIVEN, WORD * self.states * lane)

        # The transpose comes first, since what it reads must lie in the record.
        self._new_values = RECORD
        requests = {jobs.PULL: [step for lane in range(lanes) for step in self._pull(lane)]}
        self._new_values = SCRATCH
        inner = [x for x in graph.nodes if x.operands and x not in outputs]
        moving = [*self._evaluate(x for x in inner if not x.fixed)]
        requests[jobs.EVALUATE] = [*moving, *self._gather(graph.result)]
        requests[READ_CORNERS] = [*moving, *self._gather(graph.corners)] if graph.corners else []
        requests[PREPARE] = [*self._evaluate(x for x in inner if x.fixed)]
        requests[PREPARE] += self._measure_constants()
        requests[GATHER_GRADIENTS] = [*self._gather_gradients()]
        requests[jobs.MEASURE] = [*requests[GATHER_GRADIENTS], *self._measure_gradients()]
        requests[jobs.RESTART] = [(kernels.clear(), self.sizes[GRADIENTS], at(GRADIENTS))]
        requests[jobs.READ_GAUGES] = [*self._gather(graph.gauges)] if graph.gauges else []

        listed = [step for _, steps in sorted(requests.items()) for step in steps]
        self.code = np.array([step + (0,) * (kernels.WORDS - len(step)) for step in listed])
        starts = np.cumsum([0, *(len(steps) for _, steps in sorted(requests.items()))])
        self.entries = self.code.ctypes.data + self.code.strides[0] * starts
        padded = (table.ljust(aligned(len(table)), b"\0") for table in self._tables)
        self.tables = np.frombuffer(b"".join(padded), np.uint8)

    def _allocate(self, area: int, size: int) -> int:
        word = at(area, self.sizes[area])
        self.sizes[area] += aligned(size)
        return word

    def _table(self, numbers: np.ndarray) -> int:
        key = numbers.tobytes()
        if key not in self._tables:
            self._tables[key] = self._allocate(TABLES, len(key))
        return self._tables[key]

    def value(self, node: Node) -> int:
        """Where a node lies."""
        if node not in self.values:
            area = CONSTANTS if node.fixed else self._new_values
            self.values[node] = self._allocate(area, node.size * node.dtype.itemsize)
        return self.values[node]

    def cotangent(self, node: Node, lane: int) -> int:
        """Where its cotangent does. That of a fixed node adds up over the sweep."""
        if (node, lane) not in self.cotangents:
            area = GRADIENTS if node.fixed else COTANGENTS
            self.cotangents[node, lane] = self._allocate(area, node.size * node.dtype.itemsize)
        return self.cotangents[node, lane]

    def _evaluate(self, nodes: Iterable[Node]) -> Iterator[Instruction]:
        for node in nodes:
            if node.operation == "gather":
                yield from self._gather(node)
            elif node.operation == "product":
                yield from self._product(node)
            else:
                yield self._elementwise(node)

    def _pull(self, lane: int) -> list[Instruction]:
        """Transpose `_evaluate`."""
        self.sizes[COTANGENTS] = 0  # the lanes take turns there
        steps: list[Instruction] = []
        for node in reversed(self.graph.nodes):
            varies = node is self.graph.result or not node.fixed
            if not (varies and node.operands and (node, lane) in self.cotangents):
                continue
            if node.operation == "gather":
                steps += self._ungather(node, lane)
            elif node.operation == "product":
                steps += self._unproduct(node, lane)
            else:
                for i, x in enumerate(node.operands):
                    if x.learned and kernels.formula(node.operation, i):
                        steps.append(self._elementwise(node, i, lane))
        return [(kernels.clear(), self.sizes[COTANGENTS], at(COTANGENTS)), *steps]

    def _elementwise(self, node: Node, operand: int | None = None, lane: int = 0) -> Instruction:
        """A node's value, or what it adds to the cotangent of one operand."""
        formula = kernels.formula(node.operation, operand)
        assert formula is not None
        named = dict(zip("yab", [node, *node.operands], strict=False))
        arrays = [
            self.cotangent(node, lane) if name == "g" else self.value(named[name])
            for name in needs(formula)
        ]
        out = self.value(node) if operand is None else self.cotangent(node.operands[operand], lane)
        singly = FUNCTIONS[node.operation].scalar or node.size < FEW
        width = 1 if singly else ALIGNMENT // node.dtype.itemsize
        kernel = kernels.elementwise(node.operation, operand, node.dtype, width)
        return kernel, node.size, out, *arrays

    def _gather(self, node: Node) -> Iterator[Instruction]:
        for x, route in zip(node.operands, node.routes, strict=True):
            for width, count, to, origin, factor in self._legs(node, route):
                kernel = kernels.gather(node.dtype, x.dtype, False, width)
                yield kernel, count, self.value(node), to, self.value(x), origin, factor

    def _ungather(self, node: Node, lane: int) -> Iterator[Instruction]:
        g = self.cotangent(node, lane)
        for x, route in zip(node.operands, node.routes, strict=True):
            for width, count, to, origin, factor in self._legs(node, route) if x.learned else ():
                kernel = kernels.gather(x.dtype, node.dtype, True, width)
                yield kernel, count, self.cotangent(x, lane), origin, g, to, factor

    def _legs(self, node: Node, route: Route) -> Iterator[tuple[int, ...]]:
        """A route as runs of neighbouring entries, and then those that are left over.

        For each, the runs' width and number, two tables, and a factor: the engine wants h f.
        """
        factor = self.h if node is self.graph.result else self.one
        width = _run_width(route)
        whole = len(route.to) // width * width
        for part in slice(0, whole, width), slice(whole, None, 1):
            if count := len(route.to[part]):
                to, origin = (self._table(index[part].astype(np.int32)) for index in route)
                yield part.step, count, to, origin, factor

    def _product(self, node: Node) -> Iterator[Instruction]:
        a, b, _, *bias = node.operands
        m, n, k = _dimensions(node)
        start = self.value(*bias) if bias else self._table(np.zeros(n, node.dtype))
        arrays = self.value(node), start, self.value(a), self.value(b)
        return _tiles(node.dtype, (m, n, k), arrays, (0, k, 1))

    def _unproduct(self, node: Node, lane: int) -> Iterator[Instruction]:
        """With G for the cotangent of A B, that of A is G Bᵀ, and that of B is Aᵀ G."""
        a, b, transpose, *bias = node.operands
        m, n, k = _dimensions(node)
        g = self.cotangent(node, lane)

        def add(x: Node, shape: tuple[int, int, int], *factors: int) -> Iterator[Instruction]:
            out = self.cotangent(x, lane)
            return _tiles(node.dtype, shape, (out, out, *factors[:2]), (shape[1], *factors[2:]))

        if a.learned:
            yield from add(a, (m, k, n), g, self.value(transpose), n, 1)
        if transpose.learned and transpose.operation == "constant":  # as in a linear layer
            yield from add(transpose, (n, k, m), g, self.value(a), 1, n)
        elif b.learned:
            yield from add(b, (k, n, m), self.value(a), g, 1, k)
        if bias and bias[0].learned:
            yield from add(bias[0], (1, n, m), self._table(np.ones(1, node.dtype)), g, 0, 0)

    def _gather_gradients(self) -> Iterator[Instruction]:
        """Move the cotangents of the fixed gathers to the constants that they came from."""
        for node in reversed(self.graph.nodes):
            for lane in range(self.lanes):
                gathered = node.fixed and node.operands and node is not self.graph.result
                if gathered and (node, lane) in self.cotangents:
                    yield from self._ungather(node, lane)
                    size = node.size * node.dtype.itemsize
                    yield kernels.clear(), size, self.cotangent(node, lane)

    def _measure_constants(self) -> Iterator[Instruction]:
        for group, node in enumerate(self.graph.constants, self.lags):
            if node.size:
                out = at(RESULT, WORD * group)
                yield kernels.largest(node.dtype), node.size, out, self.value(node)

    def _measure_gradients(self) -> Iterator[Instruction]:
        for group, node in enumerate(self.graph.constants, self.lags):
            for lane in range(self.lanes):
                if (node, lane) in self.cotangents:
                    out = at(RESULT, WORD * (lane * self.groups + group))
                    yield kernels.largest(node.dtype), node.size, out, self.cotangent(node, lane)


def aligned(size: int) -> int:
    """So many bytes, with their padding."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def _run_width(route: Route) -> int:
    """The widest vector that a route can be taken in: it jumps only at multiples of that."""
    if len(route.to) < LONG_ROUTE:
        return 1
    jumps = 1 + np.flatnonzero((np.diff(route.to) != 1) | (np.diff(route.origin) != 1))
    return int(np.gcd.reduce(jumps, initial=WIDEST_RUN))


def _dimensions(product: Node) -> tuple[int, int, int]:
    n = product.columns
    return product.size // n, n, product.operands[1].size // n


def _runs(length: int, tile: int) -> Iterator[tuple[int, int, int]]:
    """Cover a length with the largest tiles that fit: each run's start, length and tile."""
    start = 0
    while start < length:
        run = (length - start) // tile * tile
        if run:
            yield start, run, tile
        start += run
        tile //= 2


def _tiles(
    dtype: np.dtype, shape: tuple[int, int, int], arrays: tuple[int, ...], strides: tuple[int, ...]
) -> Iterator[Instruction]:
    """The instructions for C = S + A B; see `kernels.product`."""
    m, n, k = shape
    c, s, a, b = arrays
    s_row, a_row, _ = strides
    register = kernels.register_bytes() // dtype.itemsize
    entry = AREAS * dtype.itemsize
    registers = TILE_REGISTERS[kernels.register_bytes()]
    tallest = TILE_ROWS if n > register else BUSY_REGISTERS
    for i, rows, height in _runs(m, tallest):
        for j, columns, width in _runs(n, register * registers // height):
            starts = c + entry * (i * n + j), s + entry * (i * s_row + j), a + entry * i * a_row
            wanted = max(BUSY_REGISTERS // (height * math.ceil(width / register)), 1)
            chains = math.gcd(k, wanted) if k >= LONG_SUM else 1
            kernel = kernels.product(dtype, height, width, chains)
            yield kernel, rows, columns, k, *starts, b + entry * j, n, *strides
