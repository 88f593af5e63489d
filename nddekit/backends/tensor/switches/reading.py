"""One call of a field, watched for its switches and its functions of time."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nddekit.engine.resolution import RATIO, TRANSITION

from ..surroundings import NOTHING, outside_checkpoints, uncompiled
from ..torch_internals import scripts_as_operations
from . import operations as ops
from .gates import Gates
from .quotients import PRODUCTS, Quotients, exponent

# What a tensor depends on, as bits. A choice is a jump with no argument, such as that of argmax.
TIME = 1
STATE = 2
CHOICE = 4
LAYER = 8  # the state, through a layer of a network and no `abs` since
FEW_ROOTS = 8  # of the state. To close in on the zero of one takes some hundred steps.

Key = tuple[Any, ...]  # an operation's place in the user's code, and how often the call had met it
Levels = Mapping[Key, Tensor]


class Switch(NamedTuple):
    """A switch as one call met it."""

    name: str
    form: ops.Form
    level: Tensor  # that the call used, which is the form's own unless it was held
    clock: bool  # whether its argument depends on time and not on the state


class Reading(TorchFunctionMode):
    """Call the field with some of its switches held, and note what it does.

    Parameters
    ----------
    held
        The levels to use.
    corners
        Whether corners in the state count as switches, as those in time always do.
    checkpointed
        Whether the field uses a checkpoint. If that is None, this reading finds out.
    whole
        Whether to note every switch, and not just those that are held.
    before
        A reading at the same time. An entry whose argument differs from that one's is let go.
    keep
        From a switch's form and its held levels, which entries to hold. The others are let go.
    cut
        Results for `detach` to give, in place of its own.

    Attributes
    ----------
    value : Tensor
    switches : dict
    gates : Gates
    gauges, root_gauges : dict
        The kind and the argument of each function of time, and of each root.
    bumps : dict
        The argument of each function that can make a bump in the state.
    ramps : dict
        The argument of each corner or comparison in the state that is no hidden unit.
    windowed : bool
        Whether those may make a narrow window, as several of one quantity do, or a folded one.
    bends : dict
        The argument of each corner that depends on both time and the state, and is no switch.
    has_pole, has_root : bool
        Whether it divides by something that may reach 0, and whether it takes a root of such.
    on_root : bool
        Whether it takes a root of 0 itself.
    overwrites : bool
        Whether one assignment writes twice to an entry.
    blind_to_time, blind_to_jumps : bool
        Whether t, and whether something that gradients depend on, was used out of sight.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        arguments: Sequence[Tensor],
        held: Levels,
        corners: bool = False,
        checkpointed: bool | None = None,
        whole: bool = True,
        before: "Reading | None" = None,
        keep: Callable[[ops.Form, Tensor], Tensor] | None = None,
        cut: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self.arguments = arguments
        self.held = held
        self.corners = corners
        self.checkpointed = checkpointed
        self.whole = whole
        self.earlier = None if before is None else before.switches
        self.keep = keep
        self.cut = cut or {}
        self.switches: dict[Key, Switch] = {}
        self.gates: Gates[Key] = Gates()
        self.gauges: dict[Key, tuple[int, Tensor]] = {}
        self.root_gauges: dict[Key, tuple[int, Tensor]] = {}
        self.bumps: dict[Key, Tensor] = {}
        self.bends: dict[Key, Tensor] = {}
        self.ramps: dict[Key, Tensor] = {}
        self.windowed = False
        self.has_pole = False
        self.has_root = False
        self.on_root = False
        self.overwrites = False
        self.detached: dict[Key, Tensor] = {}
        self.sharpness = 1.0
        self.blind_to_time = False
        self.blind_to_jumps = False
        self._quotients = Quotients()
        self._met: Counter[Key] = Counter()
        # Each tensor is kept beside its bits, so that no other can take its id.
        self._marks = {id(x): (x, STATE) for x in arguments[1:]}
        self._marks[id(arguments[0])] = arguments[0], TIME
        with uncompiled(), scripts_as_operations(), self:
            self.value = function(*arguments)
        self.blind_to_jumps |= bool(self._bits(self.value) & CHOICE)
        self._marks.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint would run the operation again later, when no switch is held.
        guard = NOTHING if self.checkpointed is False else outside_checkpoints()
        if guard is not NOTHING:
            self.checkpointed = True
        with guard if self.held else NOTHING:
            return self._watch(func, args, kwargs or {}, inspect.currentframe())

    def _watch(self, func: Any, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        full_name = getattr(func, "__name__", "")
        name = full_name.strip("_")
        sources = _sources(name, args, kwargs)
        bits = self._bits(sources)
        if not bits:
            if self.blind_to_time and name in ops.SWITCHES:  # as in float(t) > c
                self.blind_to_jumps |= any(x.requires_grad for x in _tensors(sources))
            return func(*args, **kwargs)

        caller = frame.f_back if frame else None
        place = name, caller and (caller.f_code, caller.f_lasti)
        self._met[place] += 1
        key = place, self._met[place]
        if full_name in ops.ESCAPES:
            self.blind_to_time |= bool(bits & TIME)
            learned = args[0].requires_grad and not self.arguments[0].requires_grad
            self.blind_to_jumps |= bits != TIME or learned
            if args[0] is not self.arguments[0]:  # it may be on its way to math.exp
                self._note_gauge(key, TRANSITION, args[0])
            return func(args[0].detach(), *args[1:], **kwargs)
        if name == "setitem":
            args = *args[:2], self._written(*args)
        if name in ops.LAYERS and bits & STATE:
            bits |= LAYER
        elif name in ("abs", "absolute"):
            bits &= ~LAYER
        if name == "torchscript":
            self._script(*args)
        if bits & TIME:
            self._gauge(key, name, args)
        elif bits & STATE and args and isinstance(args[0], Tensor):
            self._note_bump(key, name, bits, args, kwargs)
        result: Any = self._switch(key, name, bits, args, kwargs)
        n = _root_exponent(full_name, args) if result is None else None
        if n is not None and "out" not in kwargs:
            result = self._root(key, args[0], n)
        elif result is None:
            result = func(*args, **kwargs)
            if sign := self._sign(name, args, result):
                name = ops.SIGN
                sources = sign[1]
                result = self._hold(key, name, self._bits(sources), ops.times_sign(*sign))
        elif full_name == "__int__":
            return int(result)
        elif full_name in (f"{name}_", "__imod__", "__ifloordiv__") or kwargs.get("inplace"):
            result = args[0].copy_(result)
        if name == "detach":
            result = self.detached[key] = self.cut.get(key, result)
        written = args[0] if name == "setitem" else result
        self._mark(written, name, bits, sources)
        self._quotients.note(written, name, args)
        if self.whole:
            self.has_pole |= name != ops.SIGN and self._moves(self._quotients.pole(name, args))
            switch = key in self.switches and not self.switches[key].form.corner
            self.gates.note(key, name, [*_tensors(sources)], [*_tensors(written)], switch)
        return result

    def _bits(self, value: Any) -> int:
        bits = 0
        for x in _tensors(value):
            if id(x) in self._marks:
                bits |= self._marks[id(x)][1]
        return bits

    def _moves(self, x: Any) -> bool:
        """Whether a jump that x sets off would have a part in the gradient."""
        bits = self._bits(x)
        return bool(bits & STATE or (bits and x.requires_grad))

    def _written(self, target: Tensor, index: Any, value: Any) -> Any:
        """The value to assign. Autograd would give a gradient also to a write that is lost."""
        lasting = ops.lasting_writes(target, index)
        if lasting is None or not isinstance(value, Tensor):
            return value
        self.overwrites = True
        return value.where(lasting, value.detach())

    def _script(self, script: Any, *args: Any) -> None:
        """Nothing can be watched inside TorchScript, but its code says what may happen there."""
        jumps, used = ops.inside_script(script)
        self.blind_to_jumps |= jumps
        self.blind_to_time |= bool(self._bits([*itertools.compress(args, used)]) & TIME)

    def _root(self, key: Key, g: Tensor, n: ops.Operand) -> Tensor:
        """gⁿ. Its slope is infinite at 0, so steps close in on that time, and leave it out."""
        is_root = (n > 0) & (n < 1)
        resting = (g == 0) & is_root
        clock = bool(self._bits(g) & TIME)
        self.on_root |= bool(resting.any())
        self.has_root |= clock or self.on_root or self._quotients.cut_off(g)
        if g is not self.arguments[0] and (clock or g.numel() <= FEW_ROOTS):
            self.root_gauges[key] = RATIO, g.detach().where(torch.as_tensor(is_root), 1)
        return g.where(~resting, 1).pow(n).where(~resting, 0) if self.has_root else g.pow(n)

    def _sign(self, name: str, args: Any, value: Any) -> tuple[ops.Operand, Tensor] | None:
        candidate = name in PRODUCTS or name in ops.DIVISIONS
        if not candidate or value is args[0]:
            return None
        return self._quotients.sign(name, args, value)

    def _mark(self, result: Any, name: str, bits: int, sources: Any) -> None:
        """Pass what the sources depend on to the result."""
        unexplained = name not in ops.SWITCHES and name not in ops.STEADY
        for x in _tensors(result):
            own = bits
            if name in ops.BRANCH_CUTS or (unexplained and not x.is_floating_point()):
                moving = any(s.is_floating_point() and self._moves(s) for s in _tensors(sources))
                own |= CHOICE if moving else 0
            self._marks[id(x)] = x, own
        if bits & CHOICE and name in ("bool", "int", "index"):
            self.blind_to_jumps = True

    def _gauge(self, key: Key, name: str, args: Sequence[Any]) -> None:
        """Note the argument of a function of time."""
        if name in ops.SCALES and args:
            self._note_gauge(key, ops.SCALES[name], args[0])
        elif name in ops.DIVISIONS and len(args) == 2:
            self._note_gauge(key, RATIO, args[1])
        elif name in ops.POWERS and len(args) == 2:
            base, n = args[::-1] if name == "rpow" else args
            if self._bits(n) & TIME:
                self.gauges[key] = TRANSITION, n * torch.as_tensor(base).log()
                return
            exponents = numbers(torch.as_tensor(n))
            # The peaks of cos(u)ⁿ are about √n times as narrow as those of cos(u).
            self.sharpness = max(self.sharpness, (1 + (exponents**2).max()) ** 0.25)
            if exponents.min() < 0:
                self._note_gauge(key, RATIO, base)

    def _note_bump(self, key: Key, name: str, bits: int, args: Any, kwargs: Any) -> None:
        """Note the argument of a function that can make a narrow bump in the state."""
        x = args[0]
        flat = exponent(name, args) >= ops.FLAT_POWER and self._quotients.computed(x)
        if flat or name in ops.LEVELLING:
            self.bumps[key] = x.detach().clone()
        if not (name in ops.CORNERS or name in ops.COMPARISONS) or "out" in kwargs:
            return
        folded = self._quotients.folded(x, self._moves)
        if self.whole and not bits & LAYER:
            spread = x.numel() > self.arguments[1].numel()
            again = (self._quotients.alike(x, other, self._moves) for other in self.ramps.values())
            self.windowed = self.windowed or folded or spread or any(again)
            self.ramps[key] = x
        if folded and name in ops.CORNERS and (form := ops.CORNERS[name](*args, **kwargs)):
            self.bumps[key] = form.argument.detach()

    def _note_gauge(self, key: Key, kind: int, x: Any) -> None:
        if self._bits(x) & TIME and not (kind == RATIO and x is self.arguments[0]):
            self.gauges[key] = kind, x.detach().clone()

    def _switch(self, key: Key, name: str, bits: int, args: Any, kwargs: Any) -> Tensor | None:
        """Note a switch. Return its result, if holding it makes that differ from PyTorch's."""
        cornering = bits == TIME or self.corners or key in self.held
        bending = bits & TIME and self.whole
        rule = ops.SWITCHES.get(name) or (ops.CORNERS.get(name) if cornering or bending else None)
        replaced = name in ops.UNDIFFERENTIABLE
        elsewhere = kwargs.get("out") is not None
        if rule is None or elsewhere or not (self.whole or replaced or key in self.held):
            return None
        if not any(x.is_floating_point() and self._bits(x) for x in _tensors((args, kwargs))):
            return None
        form = rule(*args, **kwargs)
        if form is None:
            return None
        if form.corner and bits != TIME and bits & TIME:
            self.bends[key] = form.argument.detach()
        return self._hold(key, name, bits, form) if cornering or not form.corner else None

    def _hold(self, key: Key, name: str, bits: int, form: ops.Form) -> Tensor | None:
        level = self._level(key, form)
        self.switches[key] = Switch(name, form, level, not bits & STATE)
        unchanged = level is form.level or torch.equal(level, form.level)
        return form.result(level) if name in ops.UNDIFFERENTIABLE or not unchanged else None

    def _level(self, key: Key, form: ops.Form) -> Tensor:
        level = self.held.get(key)
        if level is None or level.shape != form.level.shape:
            return form.level
        if self.keep:
            return level.where(self.keep(form, level), form.level)
        if self.earlier is None:
            return level
        if key not in self.earlier:
            return form.level
        return level.where(form.argument == self.earlier[key].form.argument, form.level)


def numbers(x: Tensor) -> np.ndarray:
    """A tensor's entries on the host, flat and in float64."""
    return x.detach().cpu().double().numpy().ravel()


def _root_exponent(name: str, args: Sequence[Any]) -> ops.Operand:
    """The exponent, if the operation may be a root. Otherwise None."""
    if name in ("pow", "__pow__") and len(args) == 2 and isinstance(args[0], Tensor):
        n = args[1]
        return n if torch.as_tensor((n > 0) & (n < 1)).any() else None
    return 0.5 if name == "sqrt" and args else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _sources(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments whose values matter, and not just their shape or dtype."""
    if name.endswith("_like") or name.startswith("new_"):
        return args[1:], kwargs
    if name == "to" or name.endswith("_as"):
        return args[0]
    return (args, kwargs) if kwargs else args
