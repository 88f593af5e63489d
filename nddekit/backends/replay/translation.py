"""From a recorded call to a graph."""

from typing import Any

import torch
from torch import Tensor

from nddekit.engine.resolution import PHASE

from ..tensor.switches.follower import FLOAT64_CORNERS
from ..tensor.switches.operations import FLAT_POWER
from . import Refusal
from . import operations as ops
from .continuity import require_continuous
from .graph import DTYPES, LINEAR, STATE, TIME, WIDE, Builder, Graph, Node, Number, Value
from .recording import Recording, Step

MOST_CORNERS = 1024  # that steps stop on. The errors of more cancel in part


class Translation:
    """Follows the steps with the places of each tensor's entries.

    The places have the strides of their tensor, and are views of each other where the tensors are.
    So an operation in place changes just those that it should.
    """

    def __init__(self, recording: Recording, adaptive: bool) -> None:
        self.adaptive = adaptive
        self.cornered = False
        self.ramps: set[tuple] = set()  # the quantity that each acts on; see `switches.reading`
        self.windowed = False
        self.sharpness = 1.0  # see `switches.reading`
        builder = self.builder = Builder(len(recording.numbers))
        time, *states = recording.arguments
        self.dtype = DTYPES[states[0].dtype]
        self.places = {id(time): builder.t.places}
        self.arguments = [builder.time]
        for x in states:
            node = Node("argument", x.numel(), WIDE, depends=STATE, learned=True)
            self.arguments.append(self._begin(x, node))
        self.constants = []
        for x in recording.constants:
            learned = recording.taped and x.requires_grad
            node = Node("constant", x.numel(), DTYPES.get(x.dtype, WIDE), learned=learned)
            self.constants.append(self._begin(x, node))
        for step in recording.steps:
            try:
                self._follow(step)
            except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):
                raise Refusal(f"uses `{step.name}` in an unusual way") from None
        self.result = self.places[id(recording.result)]
        require_continuous(builder, recording.numbers + builder.literals)

    def _begin(self, x: Tensor, node: Node) -> Node:
        self.places[id(x)] = self.builder.add(node, x.shape).places
        return node

    def _values(self, given: Any) -> Any:
        if type(given) in (tuple, list):
            return type(given)(map(self._values, given))
        return Value(self.builder, self.places[id(given)]) if isinstance(given, Tensor) else given

    def _follow(self, step: Step) -> None:
        name, function, args, kwargs, results, in_place = step
        self.builder.dtype = DTYPES[results[0].dtype]
        if name == "setitem":
            self.places[id(args[0])][args[1]] = self._places(args[2]).clone()
        elif ops.rearranges(name, args) and not in_place:
            many = not isinstance(args[0], Tensor)
            first = [*map(self._places, args[0])] if many else self._places(args[0])
            moved = function(first, *args[1:], **kwargs)
            parts = [moved] if isinstance(moved, Tensor) else moved
            self.places.update(zip(map(id, results), parts, strict=True))
        elif in_place:
            self.places[id(args[0])].copy_(self._computed(step).clone())
        elif id(results[0]) not in self.places:  # or else the operation returned its argument
            (x,) = results
            room = torch.empty_strided(x.shape, x.stride(), dtype=torch.int64, device="cpu")
            self.places[id(x)] = room.copy_(self._computed(step))

    def _places(self, given: Any) -> Tensor:
        return self.builder.value(self._values(given)).places

    def _computed(self, step: Step) -> Tensor:
        """The places of a result that is no view."""
        name = step.name
        if name in ops.FILLS:
            return self._places(ops.FILLS[name])
        if name in ops.COPIES or name == "copy":
            return self._places(step.args[name == "copy"])
        if name in ("where", "masked_fill"):  # whose mask is a constant, as it is no real tensor
            (mask,) = (x for x in step.args if isinstance(x, Tensor) and x.dtype is torch.bool)
            first, second = (self._places(x) for x in step.args if x is not mask)
            return first.where(mask if name == "where" else ~mask, second)
        args = self._values(step.args)
        kwargs = {key: self._values(x) for key, x in step.kwargs.items() if key != "inplace"}
        kwargs.pop("out", None)
        if step.in_place:  # a corner or a gauge keeps its argument, which is about to be written to
            args = (Value(self.builder, args[0].places.clone()), *args[1:])
        if self.adaptive and name in ("pow", "rpow", "square"):
            self._note_power(*((*args, 2)[:2] if name != "rpow" else args[::-1]))
        if name not in ops.CORNERED:
            return ops.SMOOTH.get(name, _unknown)(*args, **kwargs).places
        self.cornered = True
        result = ops.CORNERED[name](*args, **kwargs)
        if self.adaptive and _depends(result) & TIME:
            raise Refusal(f"has a corner in time, from `{name}`, on which steps must stop")
        if not any(node.layered for node in result.sources):
            self._note_ramp(args[0])
        return result.places

    def _note_ramp(self, x: Value) -> None:
        quantity = tuple(map(_root, x.sources))
        several = quantity in self.ramps or x.places.numel() > self.arguments[1].size
        self.windowed |= several or any(node.folded for node in x.sources)
        self.ramps.add(quantity)

    def _note_power(self, base: Any, exponent: Any) -> None:
        if isinstance(exponent, Value):
            if (_depends(exponent) | _depends(self.builder.value(base))) & TIME:
                raise Refusal("has a power of tensors that depends on the time")
            return
        n = exponent.value if isinstance(exponent, Number) else exponent
        if _depends(base) & TIME:
            self.sharpness = max(self.sharpness, (1 + n * n) ** 0.25)
        elif n >= FLAT_POWER and base.sources[0].operation != "argument":
            self.builder.watch_bump(base)

    def graph(self) -> Graph:
        """The graph, with the result and the gauges in float64 for the engine."""
        builder = self.builder
        builder.dtype = WIDE
        result = builder.flat(self.result, copy=True)
        watched = []
        kinds: list[int] = []
        for kind, x in builder.gauges if self.adaptive else ():
            watched.append((x * self.sharpness if kind == PHASE else x).places.reshape(-1))
            kinds += [kind] * x.places.numel()
        gauges = builder.flat(torch.cat(watched), copy=True) if watched else None
        corners = None
        most = FLOAT64_CORNERS if self.dtype == WIDE else MOST_CORNERS
        if self.adaptive and 0 < sum(x.numel() for x, _ in builder.corners) <= most:
            sides = [x.reshape(-1) for side in zip(*builder.corners, strict=True) for x in side]
            corners = builder.flat(torch.cat(sides), copy=True)
        # The root of a square has a corner too.
        self.cornered |= any(x.operation == "sqrt" and x.operands[0].folded for x in builder.nodes)
        constants = [*self.constants, builder.numbers]
        parts = self.arguments, constants, builder.literals, result, gauges, kinds
        windowed = self.windowed and corners is not None
        return Graph(builder.nodes, *parts, self.cornered, corners, self.dtype, windowed)


def _depends(x: Value) -> int:
    bits = 0
    for node in x.sources:
        bits |= node.depends
    return bits


def _root(node: Node) -> Node:
    """What a node is made from by constants alone, as (y - c) / w is from y."""
    moving = [x for x in node.operands if x.depends & STATE]
    return _root(moving[0]) if node.operation in LINEAR and len(moving) == 1 else node


def _unknown(*args: Any, **kwargs: Any) -> Value:
    raise TypeError
