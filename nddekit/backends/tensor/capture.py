"""Finding the tensors that a user's function depends on, wherever it keeps them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .surroundings import Dice, uncompiled
from .switches.operations import CORNERS
from .torch_internals import inside_transform, leaf_of, muted

_CORNERED = {*CORNERS, "where", "selu", "rrelu", "hardswish", "hardsigmoid", "softshrink"}
_CORNERED |= {"norm", "linalg_norm", "linalg_vector_norm", "std", "sqrt", "hypot", "dist", "cdist"}
_CORNERED |= {"amax", "amin", "median", "sort", "topk", "max_pool1d", "max_pool2d", "l1_loss"}
# About how much memory a call's graph takes, and each tensor in it, apart from their numbers.
CALL_BYTES = 2000
TENSOR_BYTES = 1000
CACHE_NODES = 64  # the graph of a parametrized weight has fewer


class _Substitute(TorchFunctionMode):
    """Pass every tensor argument of every torch operation through `change`."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self.change = change

    def map(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.map, value))
        return self.change(value) if isinstance(value, Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self.map(args), **{k: self.map(v) for k, v in (kwargs or {}).items()})


class _Survey(_Substitute):
    """Sort the tensors of a call into those that it makes and those that it is given."""

    def __init__(self) -> None:
        super().__init__(self.note)
        self.names: set[str] = set()
        self.made: dict[int, Tensor] = {}
        self.given: dict[int, Tensor] = {}
        self.plain: list[Tensor] = []  # the given ones that are dense, and no transform's
        self.copies: list[tuple[Tensor, Tensor]] = []  # of those that may be written to

    def note(self, x: Tensor) -> Tensor:
        if id(x) not in self.made and id(x) not in self.given:
            self.given[id(x)] = x
            if x.layout is torch.strided and not inside_transform():
                self.plain.append(x)
                if not x.requires_grad:
                    self.copies.append((x, x.clone()))
        return x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", "").strip("_"))
        result = super().__torch_function__(func, types, args, kwargs)
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor) and id(x) not in self.given:
                self.made[id(x)] = x
        return result


def _stop(cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else torch.zeros_like(x) for x in cotangents)


def _graph(result: Tensor, known: Container = (), most: int | None = None) -> list[Any]:
    """The nodes of the result's graph, up to the known ones, or about the `most` nearest."""
    if not result.requires_grad:
        return []
    found: list[Any] = [result.grad_fn or result.clone().grad_fn]
    seen = {None}
    for parent in itertools.islice(found, most):
        for node, _ in parent.next_functions:
            if node not in known and node not in seen:
                seen.add(node)
                found.append(node)
    return found


@functools.cache
@torch.inference_mode(False)
def _leaf_type() -> type:
    return type(get_gradient_edge(torch.zeros((), device="cpu", requires_grad=True)).node)


def leaf_nodes(result: Tensor, args: Sequence[Tensor] = (), known: Container = ()) -> list[Any]:
    """The nodes of the leaves in the result's graph, but for those of `args` and known ones."""
    found = []
    leaf = _leaf_type()
    for node in _graph(result, known):
        if type(node) is leaf and id(leaf_of(node)) not in map(id, args):
            found.append(node)
    return found


class Watcher:
    """Calls a function with gradients on, and notes each tensor that its results depend on.

    Differentiate a result with respect to `leaves`, and hand the gradients to `originals`. The
    two differ where a tensor has a graph of its own: the function is then given a
    detached stand-in, so that the tensor's own backward pass runs only once.

    Attributes
    ----------
    random, stateful : bool
        Whether the function draws random numbers, and whether it writes to tensors that it keeps.
    cornered : bool
        Whether it uses an operation with a corner, such as ReLU.
    used : list
        The tensors from outside that it reads, whether or not they need a gradient.
    bytes : int
        About how much memory the graph of one call holds.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.leaves: list[Tensor] = []
        self.originals: list[Tensor] = []
        self.random = self.stateful = self.cornered = self._probed = False
        self.bytes = 0
        self.used: list[Tensor] = []
        self._nodes: set[Any] = set()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, *args: Tensor) -> Tensor:
        if not self._probed:
            return self._probe(args)
        result = self._run(args)
        return self._probe(args) if leaf_nodes(result, args, self._nodes) else result

    def _run(self, args: Sequence[Tensor]) -> Tensor:
        if not self._stand_ins:
            return self.function(*args)
        stand_ins = self._stand_ins
        with uncompiled(), _Substitute(lambda x: stand_ins[id(x)][1] if id(x) in stand_ins else x):
            return self.function(*args).clone()  # the result may itself be a kept tensor

    def _probe(self, args: Sequence[Tensor]) -> Tensor:
        """Call once for the result, and again without gradients to see what comes from outside."""
        self._probed = True
        dice = Dice(args[-1].device)
        result = self._run(args)
        self.random |= dice.thrown()
        dice.rewind()
        with torch.no_grad(), uncompiled(), _Survey() as survey:
            self.function(*args).clone()
        sizes = [TENSOR_BYTES + x.numel() * x.element_size() for x in survey.made.values()]
        self.bytes = CALL_BYTES + sum(sizes)
        self.cornered |= not survey.names.isdisjoint(_CORNERED)
        self.stateful |= not all(torch.equal(x, copy) for x, copy in survey.copies)

        self.used += [x for x in survey.plain if id(x) not in map(id, args)]
        known = {*self._stand_ins, *map(id, self.originals), *map(id, args)}
        computed = [x for key, x in survey.given.items() if key not in known and x.grad_fn]
        if computed:
            self._stand_ins |= {id(x): (x, x.detach().requires_grad_()) for x in computed}
            dice.rewind()
            result = self._run(args)
        graph = set(_graph(result, self._nodes))
        if any(node.name() == "CheckpointFunctionBackward" for node in graph):
            raise ValueError(
                "The function uses a reentrant checkpoint, which hides its parameters from "
                "autograd. Call checkpoint with use_reentrant=False."
            )
        # The `apply` of an autograd.Function is no operation, so it is given the tensor itself.
        for x in computed:
            if x.grad_fn in graph:
                self._nodes.add(x.grad_fn)
                self.leaves.append(x)
                self.originals.append(x)
        self._add_leaves(leaf_nodes(result, args, self._nodes))
        return result

    def look_behind_caches(self) -> None:
        """Also watch the leaves of each stand-in that is quick to compute, as it may be a cache.

        Under `parametrize.cached()`, a call that comes after the cache has expired uses them.
        """
        for x, _ in self._stand_ins.values():
            if x.grad_fn not in self._nodes and len(_graph(x, most=CACHE_NODES)) < CACHE_NODES:
                self._add_leaves(leaf_nodes(x, (), self._nodes))

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Let gradients stop at the leaves and run none of their hooks, as they are only parts."""
        with muted(self.leaves), contextlib.ExitStack() as stack:
            for node in {x.grad_fn for x in self.leaves if x.grad_fn}:
                stack.enter_context(node.register_prehook(_stop))
            yield

    def _add_leaves(self, nodes: Sequence[Any]) -> None:
        originals = {id(stand_in): x for x, stand_in in self._stand_ins.values()}
        for node in nodes:
            self._nodes.add(node)
            leaf = leaf_of(node)
            self.leaves.append(leaf)
            self.originals.append(originals.get(id(leaf), leaf))
