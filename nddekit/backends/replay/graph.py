"""A field as flat arrays, and the three kinds of operation between them.

A *gather* copies entries from anywhere, and so does all indexing, joining and broadcasting. A
*product* multiplies two matrices. The rest are the elementwise functions of `elementary`.

A tensor of the field is a `Value`: for each of its entries, the *place* at which that lies. So to
rearrange it is to rearrange the places, and nothing is copied until some arithmetic needs it.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.resolution import BUMP, RATIO

from ..tensor.switches.operations import LEVELLING, SCALES
from . import Refusal

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
WIDE = DTYPES[torch.float64]
NODE = 2**32  # a place is this times a node's number, plus a position in the node
TIME, STATE = 1, 2  # what a node depends on, as bits
FOLDS = {"abs": 1, "length": 1, "mul": 2, "maximum": 2}  # if so many operands hold the state
LINEAR = {"gather", "add", "sub", "mul", "div", "neg"}  # if one operand holds the state
MOST_ENTRIES = 4_000_000  # of all nodes together


class Number(NamedTuple):
    """One of the call's Python floats, whose value may differ in the next solve."""

    position: int
    value: float


class Route(NamedTuple):
    """One operand's part in a gather: result[to] = operand[origin]."""

    to: np.ndarray
    origin: np.ndarray


@dataclass(eq=False)
class Node:
    """A flat array: an "argument", a "constant", or the result of an operation.

    A product's operands are A, B, the transpose of B, and perhaps a row to add to each of A B's.
    """

    operation: str
    size: int
    dtype: np.dtype
    operands: Sequence["Node"] = ()
    routes: Sequence[Route] = ()
    columns: int = 0  # of a product
    depends: int = 0
    learned: bool = False  # whether it needs a gradient
    folded: bool = False  # whether it is like w - |y - c| or w² - (y - c)², which turn back
    layered: bool = False  # whether it comes from a layer of a network, and no `abs` since

    @property
    def fixed(self) -> bool:
        """Whether it is made once for the whole solve."""
        gathered = self.operation == "gather" and all(x.fixed for x in self.operands)
        return gathered or self.operation == "constant"


@dataclass
class Graph:
    """The nodes in order, and those that have a part to play."""

    nodes: list[Node]
    arguments: list[Node]  # t, and each row of z
    constants: list[Node]  # the call's tensors, and last its numbers followed by the `literals`
    literals: list[float]
    result: Node
    gauges: Node | None  # see `engine.resolution`
    gauge_kinds: list[int]
    cornered: bool
    corners: Node | None  # if they are few: the one operand of each, and then the other
    dtype: np.dtype  # of the state
    windowed: bool  # whether the corners may make a narrow window; see `switches.reading`

    def __post_init__(self) -> None:
        """Drop the nodes that nothing needs."""
        needed = {self.result, self.gauges, self.corners, *self.arguments, *self.constants}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.operands)
        self.nodes = [node for node in self.nodes if node in needed]

    def block(self, members: int, kept: int) -> "Graph | None":
        """The graph of a batch's first few members; None unless all are alike and independent."""
        moving = [node for node in self.nodes if node.depends & STATE]
        if self.result not in moving or not all(_by_member(node, members) for node in moving):
            return None
        nodes = [node for node in self.nodes if not node.depends & STATE]
        cut: dict[Node, Node] = {}

        def first_rows(node: Node) -> Node:
            if node not in cut:
                broadcast = node.operation not in ("gather", "product")  # and so cut down too
                operands = [
                    first_rows(x) if x.depends & STATE or broadcast else x for x in node.operands
                ]
                routes = [
                    Route(*(index[: len(index) // members * kept] for index in route))
                    for route in node.routes
                ]
                size = node.size // members * kept
                cut[node] = dataclasses.replace(node, size=size, operands=operands, routes=routes)
                nodes.append(cut[node])
            return cut[node]

        for node in moving:
            first_rows(node)
        arguments = [cut.get(x, x) for x in self.arguments]
        return dataclasses.replace(self, nodes=nodes, arguments=arguments, result=cut[self.result])


def _by_member(node: Node, members: int) -> bool:
    """Whether a node is a row for each member, made in one way from that member's own rows."""

    def repeats(index: np.ndarray, row: int) -> bool:
        if len(index) % members:
            return False
        own = index.reshape(members, -1) - row * np.arange(members)[:, None]
        return bool((own == own[0]).all() and own.max() < (row or math.inf))

    if node.size % (members * (node.columns or 1)):
        return False
    if node.operation == "gather":
        return all(
            repeats(route.to, node.size // members)
            and repeats(route.origin, x.size // members if x.depends & STATE else 0)
            for route, x in zip(node.routes, node.operands, strict=True)
        )
    if node.operation == "product":
        return not any(x.depends & STATE for x in node.operands[1:])
    shared = [x for x in node.operands if not x.depends & STATE]
    return all(x.operation == "gather" and _by_member(x, members) for x in shared)


def _is_folded(node: Node) -> bool:
    """Whether a node folds the state, or else adds to or scales something that does."""
    moving = [x for x in node.operands if x.depends & STATE]
    if len(moving) == FOLDS.get(node.operation):
        return True
    linear = node.operation in LINEAR or node.columns == 1
    return linear and any(x.folded for x in moving)


class Builder:
    """Makes a graph. Arithmetic is done in the present `dtype`."""

    def __init__(self, numbers: int) -> None:
        self.nodes: list[Node] = []
        self.dtype = WIDE
        self.literals: list[float] = []
        self.gauges: list[tuple[int, Value]] = []
        self.corners: list[Sequence[Tensor]] = []  # the places of the two that are compared
        self.numbers = Node("constant", numbers, WIDE)
        self.time = Node("argument", 1, WIDE, depends=TIME)
        self._entries = 0
        self._gathers: dict[tuple[bytes, np.dtype], Node] = {}
        self.add(self.numbers, [numbers])
        self.t = self.add(self.time, [])

    def add(self, node: Node, shape: Sequence[int]) -> "Value":
        """Append a node."""
        self._count(node.size)
        for x in node.operands:
            node.depends |= x.depends
            node.learned |= x.learned
            node.layered |= x.layered and node.operation != "abs"
        node.layered |= node.columns > 1
        node.folded = _is_folded(node)
        first = NODE * len(self.nodes)
        self.nodes.append(node)
        return Value(self, torch.from_numpy(np.arange(first, first + node.size).reshape(shape)))

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > MOST_ENTRIES:
            raise Refusal("is too large to gain from compiling")

    def value(self, x: Any) -> "Value":
        """A number as a value. One that the call did not give joins the literals."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Number):
            return Value(self, torch.from_numpy(np.array(x.position)))
        self.literals.append(float(x))
        self.numbers.size += 1
        return Value(self, torch.from_numpy(np.array(self.numbers.size - 1)))

    def flat(self, places: Tensor, copy: bool = False) -> Node:
        """A node that holds the entries at these places, and no others."""
        if not 0 < places.numel() <= MOST_ENTRIES:
            raise Refusal("makes a tensor that is empty or very large")
        number, position = np.divmod(places.numpy().ravel(), NODE)
        first = self.nodes[number[0]]
        usable = first.operation != "argument" and first is not self.numbers and not copy
        in_order = (number == number[0]).all() and (position == np.arange(len(position))).all()
        if usable and in_order and (first.size, first.dtype) == (len(position), self.dtype):
            return first
        key = places.numpy().tobytes(), self.dtype
        if copy or key not in self._gathers:
            sources = np.flatnonzero(np.bincount(number))
            targets = [np.flatnonzero(number == source) for source in sources]
            routes = [Route(to, position[to]) for to in targets]
            operands = [self.nodes[source] for source in sources]
            node = Node("gather", len(position), self.dtype, operands, routes)
            self.add(node, [node.size])
            if copy:
                return node
            self._gathers[key] = node
        return self._gathers[key]

    def apply(self, operation: str, *operands: Any) -> "Value":
        """An elementwise function, with broadcasting."""
        values = [self.value(x) for x in operands]
        places = torch.broadcast_tensors(*(x.places for x in values))
        nodes = [self.flat(x) for x in places]
        if operation in SCALES:
            self.gauge(SCALES[operation], values[0])
        elif operation == "div":
            self.gauge(RATIO, values[1])
        if operation in LEVELLING:
            self.watch_bump(values[0])
        return self.add(Node(operation, nodes[0].size, self.dtype, nodes), places[0].shape)

    def product(self, a: "Value", b: "Value", bias: "Value | None" = None) -> "Value":
        """a @ b + bias, for the shapes (..., k), (k, n) and (n,)."""
        columns = b.shape[1]
        operands = [a.places, b.places, b.places.T]
        if bias is not None:
            operands.append(bias.places.expand(columns))
        shape = (*a.shape[:-1], columns)
        nodes = [self.flat(x) for x in operands]
        return self.add(Node("product", math.prod(shape), self.dtype, nodes, (), columns), shape)

    def corner(self, operation: str, x: "Value", *other: Any) -> "Value":
        """A function with a corner where x meets its other operand, or else 0."""
        edge = self.value(*other or [0])
        self.corners.append(torch.broadcast_tensors(x.places, edge.places))
        if any(node.folded for node in x.sources):
            self.watch_bump(x - edge)
        return self.apply(operation, x, *other)

    def watch_bump(self, x: "Value") -> None:
        """Watch the argument of a function that can make a bump, if it depends on the state."""
        if any(node.depends == STATE for node in x.sources):
            self.gauges.append((BUMP, x))

    def gauge(self, kind: int, x: "Value") -> None:
        """Watch the argument of a function, if it depends on the time."""
        sources = x.sources
        if any(node.depends & TIME for node in sources) and (kind, sources) != (RATIO, [self.time]):
            self.gauges.append((kind, x))


class Value:
    """A tensor of the field, with as much of PyTorch's arithmetic as `operations` needs."""

    def __init__(self, builder: Builder, places: Tensor) -> None:
        self.builder = builder
        self.places = places
        self.shape = places.shape

    @property
    def sources(self) -> list[Node]:
        """The nodes in which its entries lie."""
        counts = np.bincount(self.places.numpy().ravel() // NODE)
        return [self.builder.nodes[number] for number in np.flatnonzero(counts)]

    def moved(self, method: str, *args: Any) -> "Value":
        """The result of one of a tensor's methods that only rearranges entries."""
        return Value(self.builder, getattr(self.places, method)(*args))

    def apply(self, operation: str, *others: Any) -> "Value":
        return self.builder.apply(operation, self, *others)

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.builder.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    __radd__ = __add__
    __rmul__ = __mul__
