"""Finding the tensors that a user's function depends on, wherever it keeps them."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .torch_internals import has_hooks, leaf_of, version

_CORNERED = ["relu", "leaky_relu", "prelu", "relu6", "hardtanh", "abs", "where", "max", "min"]
_CORNERED += ["maximum", "minimum", "clamp", "clamp_min", "clamp_max", "clip"]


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
        self.given: dict[int, tuple[Tensor, int]] = {}

    def note(self, x: Tensor) -> Tensor:
        if id(x) not in self.made:
            self.given.setdefault(id(x), (x, version(x)))
        return x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", "").strip("_"))
        result = super().__torch_function__(func, types, args, kwargs)
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor) and id(x) not in self.given:
                self.made[id(x)] = x
        return result


def reads_first(function: Callable[..., Tensor], *args: Tensor) -> bool:
    """Whether a call does anything with its first argument."""
    with torch.no_grad(), _Survey() as survey:
        function(*args)
    return id(args[0]) in survey.given


def leaf_nodes(result: Tensor, args: Sequence[Tensor] = (), known: Container = ()) -> list[Any]:
    """The nodes of the leaves in the result's graph, but for those of `args` and known ones."""
    if not result.requires_grad:
        return []
    found, seen = [], {None}
    stack: list[Any] = [result.grad_fn or result.clone().grad_fn]
    for parent in stack:
        for node, _ in parent.next_functions:
            if node in known or node in seen:
                continue
            seen.add(node)
            if (leaf := leaf_of(node)) is None:
                stack.append(node)
            elif id(leaf) not in map(id, args):
                found.append(node)
    return found


class Watcher:
    """Calls a function with gradients on, and notes each tensor that its results depend on.

    Differentiate a result with respect to `leaves`, and hand the gradients to `originals`. The
    two differ where a tensor has a graph or hooks of its own: the function is then given a
    detached stand-in, so that the tensor's own backward pass runs only once.

    Attributes
    ----------
    random, stateful : bool
        Whether the function draws random numbers, and whether it writes to tensors that it keeps.
    cornered : bool
        Whether it uses an operation with a corner, such as ReLU.
    bytes : int
        About how much memory the graph of one call holds.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.leaves: list[Tensor] = []
        self.originals: list[Tensor] = []
        self.random = self.stateful = self.cornered = self._probed = False
        self.bytes = 0
        self._nodes: set[Any] = set()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, *args: Tensor) -> Tensor:
        if not self._probed:
            return self._probe(args)
        result = self._run(args)
        return self._probe(args) if leaf_nodes(result, args, self._nodes) else result

    @property
    def plain(self) -> bool:
        """Whether the function can be called again, and unwatched, with no other effect."""
        return not (self.random or self.stateful or self._stand_ins)

    def _run(self, args: Sequence[Tensor]) -> Tensor:
        if not self._stand_ins:
            return self.function(*args)
        stand_ins = self._stand_ins
        with _Substitute(lambda x: stand_ins[id(x)][1] if id(x) in stand_ins else x):
            return self.function(*args).clone()  # the result may itself be a kept tensor

    def _probe(self, args: Sequence[Tensor]) -> Tensor:
        """Call once for the result, and again without gradients to see what comes from outside."""
        self._probed = True
        device = args[-1].device
        before = _random_state(device)
        result = self._run(args)
        self.random |= not all(map(torch.equal, before, _random_state(device)))
        survey = _Survey()
        _rewind(before, device)
        with torch.no_grad(), survey:
            self.function(*args).clone()
        self.bytes = 2000 + sum(1000 + x.numel() * x.element_size() for x in survey.made.values())
        self.cornered |= not survey.names.isdisjoint(_CORNERED)
        self.stateful |= any(version(x) != old for x, old in survey.given.values())
        known = {*self._stand_ins, *map(id, self.originals), *map(id, args)}
        outside = [x for key, (x, _) in survey.given.items() if key not in known]
        new = [x for x in outside if x.grad_fn or has_hooks(x)]
        if new:
            self._stand_ins |= {id(x): (x, x.detach().requires_grad_()) for x in new}
            _rewind(before, device)
            result = self._run(args)
        originals = {id(stand_in): x for x, stand_in in self._stand_ins.values()}
        for node in leaf_nodes(result, args, self._nodes):
            self._nodes.add(node)
            self.leaves.append(node.variable)
            self.originals.append(originals.get(id(node.variable), node.variable))
        return result


def _random_state(device: torch.device) -> list[Tensor]:
    if device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def _rewind(state: Sequence[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)
