"""Following a field's switches and its functions of time through a solve."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.breakpoints import record_break
from nddekit.engine.control import SAFETY
from nddekit.engine.lookups import hold, probe, probe_into, unprobe
from nddekit.engine.mesh import NO_JUMP, TERMS, position, rates
from nddekit.engine.primitives import FIRST_SLOT, LAG_SLOT, SCRATCH_SLOT, Bank, Field, Floats
from nddekit.engine.resolution import PHASE_STEP
from nddekit.engine.work import Work

from ..driver import integrate
from ..surroundings import NOTHING, Dice
from . import kicks
from .evidence import Noise, Suspect, hidden_jump, with_entries
from .gauges import Spread, first_surprise
from .operations import UNDIFFERENTIABLE
from .reading import Key, Levels, Reading, Switch, numbers
from .search import Crossing, Search, Trial, sliver

WITNESS_SLOT = LAG_SLOT  # a call in this slot holds no switch. A kick's slot is negative.
CHATTER = 4  # returns across one edge, each within a few slivers of a step, that mean sliding
SLIVERS = 4

SLIDING = "`{}` goes back and forth across its jump without end. Smooth it, as with tanh."
GRAZING = "the argument of `{}` is not moving when it switches. Smooth it, as with tanh."
UNTRACKED = "breakpoints=False lets steps pass over `{}`. Leave that option out."
RANDOM = "the field is random, so `{}` switches at no definite time. Call eval() on it."
HIDDEN = (
    "it comes from argmax or the like, or from a number that has left PyTorch, as by item(). "
    "Write it with comparisons of tensors, as in torch.where(y > c, a, b)."
)


class Follower:
    """A field with its switches held. Call it in place of the field, after setting `slot`.

    Attributes
    ----------
    active : bool
        Whether there is anything to watch.
    lost : (float, str) or None
        The time of a jump that could not be located, and why not.
    """

    w: Any  # the solve's `Work`, whose rows and field are this backend's

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.slot = WITNESS_SLOT
        self.active = True
        self.surveyed = False
        self.lost: tuple[float, str] | None = None
        self.late = False
        self.blind_to_jumps = False
        self.blind_to_time = False
        self.replacing = False  # whether some operation needs a form for its derivative

        self.held: Levels = {}
        self.held_in: dict[int, Levels] = {}  # each step
        self.suspects: dict[Key, Suspect] = {}
        self.jumpy: set[Key] = set()  # switches of the state that are to be held
        self.loose: set[Key] = set()  # and those that cannot be
        self.returns: dict[tuple[Key, int], tuple[float, float, int]] = {}  # see `_slides`

        self.step = -1
        self.due: tuple[float, Crossing, Reading] | None = None  # with a reading just after it
        self.shares: list[kicks.Share] = []  # of the kick that is being recorded
        self.kick_steps: list[int] = []
        self.before_jump: Reading | None = None

    def attach(self, w: Work) -> None:
        """Serve this solve."""
        self.w = w
        self.taped = torch.is_grad_enabled()
        self.noise = Noise(w.mesh.end - w.mesh.start)
        self.spread = Spread()
        w.field.gauges = int(w.method.adaptive)

    @property
    def altered(self) -> bool:
        """Whether some call's graph is not the one that the field alone would have made."""
        return self.replacing or any(self.held_in.values())

    def integrate(self) -> None:
        """Solve, and again if a jump may have been stepped over before it was known of."""
        self.late = True
        while self.late:
            self.late = False
            integrate(self.w)

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not self.active:
            return self.function(*arguments)
        if not self.surveyed:
            return self._survey(arguments)
        if self.slot < 0:
            return kicks.kick(self._read(arguments, self.held), self.shares)
        if self.slot == SCRATCH_SLOT:
            return self._around_jump(arguments)
        w = self.w
        held = {} if self.slot == WITNESS_SLOT else self.held
        if w.lookups.replaying and self.slot != WITNESS_SLOT:
            held = self.held_in[w.mesh.first + (self.slot - FIRST_SLOT) // w.method.stages]
        opening = self.taped and self.slot in (WITNESS_SLOT, FIRST_SLOT)
        if not (held or opening or w.field.gauges or self.replacing):
            return self.function(*arguments)
        reading = self.latest = Reading(self.function, arguments, held, whole=opening)
        if held and not reading.value.isfinite().all():  # a branch may be undefined past its edge
            reading = Reading(self.function, arguments, {}, whole=opening)
        return kicks.tied(reading) if opening else reading.value

    def _survey(self, arguments: Sequence[Tensor]) -> Tensor:
        """Make the first call, and stop watching if it shows nothing."""
        self.surveyed = True
        self.dice = Dice(self.w.rows.device)
        reading = self.latest = Reading(self.function, arguments, {})
        self.random = self.dice.thrown()
        self._meet(reading)
        forced = self.w.method.adaptive and (reading.gauges or reading.blind_to_time)
        if not (forced or any(s.clock or s.level.numel() == 1 for s in reading.switches.values())):
            self.w.field.gauges = 0  # as no `if` can lead to a function of time later on
        self.active = bool(forced or self.blind_to_jumps or self.suspects or self._to_hold(reading))
        return kicks.tied(reading)

    def _meet(self, reading: Reading) -> None:
        """Take note of what has not been seen before."""
        self.blind_to_jumps |= self.taped and reading.blind_to_jumps
        self.blind_to_time |= self.w.method.adaptive and reading.blind_to_time
        followed = self._to_hold(reading)
        for key, switch in reading.switches.items():
            self.replacing |= switch.name in UNDIFFERENTIABLE
            known = key in followed or key in self.loose or key in self.suspects
            if switch.form.result and not known:
                self.suspects[key] = Suspect(key, switch.level.numel())

    def _to_hold(self, reading: Reading) -> Levels:
        def wanted(key: Key, switch: Switch) -> bool:
            if not switch.clock:
                return key in self.jumpy
            return self.w.options.tracking and bool(switch.form.result or self.w.method.adaptive)

        return {key: s.level for key, s in reading.switches.items() if wanted(key, s)}

    def _read(self, arguments: Sequence[Tensor], held: Levels, **options: Any) -> Reading:
        """A call that is no stage, and so must not use up random numbers."""
        with self.dice.loaded() if self.random else NOTHING:
            return Reading(self.function, arguments, held, **options)

    def _arguments(self, t: float) -> list[Tensor]:
        rows = self.w.rows
        return [rows.time(t), *(rows.state(row).detach().clone() for row in self.w.step.z)]

    def _around_jump(self, arguments: Sequence[Tensor]) -> Tensor:
        """The engine asks for f before and after a lookup jumps, and switches jump with it."""
        before = self.before_jump
        if before is not None and before.arguments[0] != arguments[0]:
            before = None
        reading = self.before_jump = self._read(arguments, self.held, before=before)
        self.held = self._to_hold(reading)
        self.due = None
        return reading.value

    def crowding(self) -> float:
        """How far the gauges have moved in this pass over the stages, over how far they may."""
        fresh = self.w.gauges.low[0] == math.inf
        return self.spread.widen(self.latest, fresh)

    def first_switch(self, n: int, end: float, accurate: bool) -> float:
        """See `Field.first_switch`. The step's own start means that it must be tried again."""
        mesh = self.w.mesh
        self.due = None
        suspects = [suspect for suspect in self.suspects.values() if suspect.due(accurate)]
        blind = self.blind_to_jumps or self.blind_to_time
        wanted = suspects or n == mesh.first or (accurate and (self.held or blind))
        if not (wanted and math.isfinite(self.w.rows.largest(mesh.coef[n], TERMS))):
            return end

        trial = functools.cache(functools.partial(self._read_at, n))
        self._meet(trial(0.0))
        self.noise.take_in(trial)
        for suspect in suspects:
            self._try(suspect, trial)
        followed = self._to_hold(trial(0.0))
        if followed.keys() != self.held.keys():
            self.held = followed
            return mesh.time
        if not accurate:
            return end
        if self.blind_to_time and (theta := first_surprise(self.w, n, trial)) < 1:
            self.w.control.h = min(theta, SAFETY) * mesh.width[n]
            return mesh.time
        if self.blind_to_jumps and not self.lost and hidden_jump(trial, self.noise.level):
            self._lose(HIDDEN)

        crossing = Search(trial, list(self.held)).first() if self.held else None
        if crossing is None:
            return end
        if self._slides(crossing, trial):
            return mesh.time
        part = crossing.high * mesh.width[n]
        if crossing.low == 0 or part <= mesh.resolution:
            end = mesh.time
        elif part < mesh.width[n] - mesh.resolution:
            end = mesh.time + part
        self.due = end, crossing, trial(crossing.high)
        return end

    def _read_at(self, n: int, theta: float) -> Reading:
        mesh = self.w.mesh
        with torch.no_grad():
            probe(self.w, n, theta)
        return self._read(self._arguments(mesh.left[n] + theta * mesh.width[n]), self.held)

    def _try(self, suspect: Suspect, trial: Trial) -> None:
        """Test a switch, and hold it from now on if f jumps there."""

        def at_end(levels: Levels) -> Tensor:
            return self._read(trial(1.0).arguments, {**self.held, **levels}, whole=False).value

        if not suspect.jumps(trial, at_end, self.noise.level):
            return
        del self.suspects[suspect.key]
        switch = trial(0.0).switches[suspect.key]
        if self.w.options.tracking and not self.random:
            self.jumpy.add(suspect.key)
            self.late |= suspect.tests > 0
            return
        self.loose.add(suspect.key)
        if switch.form.argument.requires_grad or not switch.clock:
            self._lose((RANDOM if self.w.options.tracking else UNTRACKED).format(switch.name))

    def _lose(self, cause: str) -> None:
        self.lost = self.lost or (self.w.mesh.time, cause)

    def _slides(self, crossing: Crossing, trial: Trial) -> bool:
        """Let go of a switch with an entry that keeps returning at once. Say if there is one.

        `returns` has, for each entry, when it last left a level, which one, and the returns so far.
        """
        mesh = self.w.mesh
        width = mesh.width[mesh.count]
        time = mesh.time + crossing.high * width
        moment = SLIVERS * sliver(torch.finfo(self.w.rows.dtype).eps) * width
        for key, entries in crossing.entries.items():
            switch = trial(crossing.high).switches[key]
            old = numbers(switch.level)
            new = numbers(switch.form.level)
            for entry in [] if switch.clock else entries.tolist():
                last_time, last_level, count = self.returns.get((key, entry), (0.0, math.nan, 0))
                count = count + 1 if new[entry] == last_level and time - last_time < moment else 0
                self.returns[key, entry] = time, old[entry], count
                if count >= CHATTER:
                    self.jumpy.remove(key)
                    self.loose.add(key)
                    self.held = self._to_hold(trial(0.0))
                    self._lose(SLIDING.format(switch.name))
                    return True
        return False

    def switch(self, n: int) -> None:
        """See `Field.switch`."""
        if n < self.step:  # the solve has begun again
            self.held = self.held_in[n]
            self.kick_steps.clear()
            self.returns.clear()
            self.before_jump = None
        elif self.due and self.due[0] == self.w.mesh.time:
            self._throw(n, *self.due[1:])
        self.step = n
        self.due = None
        self.held_in[n] = self.held

    def _throw(self, n: int, crossing: Crossing, after: Reading) -> None:
        """Give the crossing's entries their new levels, at the start of step n."""
        w = self.w
        slot = -1 - len(self.kick_steps)
        hold(w, n)
        probe_into(w, slot, n, 0.0)
        arguments = self._arguments(w.mesh.time)
        # Only a switch that something can move needs a kick, and none moves before the start.
        switches = [after.switches[key] for key in crossing.entries]
        movable = any(s.form.argument.requires_grad or not s.clock for s in switches)
        kicking = self.taped and movable and n > w.mesh.first
        first = self._read([x.requires_grad_(kicking) for x in arguments], self.held)
        slopes = self._slopes(slot, first) if kicking else []

        self.shares = []
        last = first
        for key, entries in crossing.entries.items():
            # Entries that cross together go one by one, as each jump has its own δg.
            for group in entries[:, None] if kicking else [entries]:
                if key in last.switches:
                    held = dict(self._to_hold(last))
                    held[key] = with_entries(held[key], after.switches[key].form.level, group)
                    before = last
                    last = self._read(arguments, held, before=before)
                    if kicking:
                        self._share(first, before, last, after, key, group.item(), slopes)
        if self.shares:
            w.field.evaluate(slot, w.mesh.time, w.step.z, 1.0, w.step.spare, 0)
            w.rows.add(w.step.k, 0, 1.0, w.step.spare, 0)
            self.kick_steps.append(n)
        self.held = self._to_hold(last)
        w.mesh.rough[n] = 1
        jumped = (last.value - first.value).abs().max() > self.noise.level
        record_break(w, n, 1 if jumped else 2, NO_JUMP)

    def _slopes(self, slot: int, reading: Reading) -> list[Tensor]:
        """The slopes in time of t, x and each lookup, just before a jump."""
        w = self.w
        slopes = [torch.ones_like(reading.arguments[0]), reading.value.detach()]
        for j in range(w.lookups.count):
            piece = w.lookups.read[slot, j]
            theta = position(w.mesh, piece, w.lookups.at[slot, j])
            w.rows.mix(w.step.spare, 0, rates(w.mesh, piece, theta), w.mesh.coef[piece], TERMS)
            slope = w.rows.state(w.step.spare[0]).detach().clone()
            slopes.append(slope if piece < w.mesh.count else slopes[1])
        return slopes

    def _share(
        self,
        first: Reading,
        before: Reading,
        last: Reading,
        after: Reading,
        key: Key,
        entry: int,
        slopes: Sequence[Tensor],
    ) -> None:
        """Add to the kick the jump from one reading to the next."""
        switch = first.switches[key]
        if last.detached:  # the user has cut the gradient there, as for a straight-through estimate
            last = self._read(last.arguments, self._to_hold(last), cut=before.detached)
        jump = (last.value - before.value).detach().flatten()
        if not (switch.form.argument.requires_grad and jump.any()):
            return
        speed = kicks.speed(first, key, entry, slopes)
        rise = numbers(after.switches[key].form.level)[entry] - numbers(switch.level)[entry]
        if 0 < speed * rise < math.inf:
            states = jump.nonzero()[:, 0]
            self.shares.append(kicks.Share(key, entry, states, jump[states] / speed))
        elif jump.abs().max() > self.noise.level:
            self._lose(GRAZING.format(switch.name))

    def unswitch(self, n: int) -> None:
        """Transpose `switch`."""
        w = self.w
        first, last = np.searchsorted(self.kick_steps, [n, n + 1]).tolist()
        for number in range(last - 1, first - 1, -1):
            w.field.pull(-1 - number, 1.0, w.sweep.lam, 0, w.sweep.lam_z)
            unprobe(w, -1 - number, n)


class FollowedField(Field):
    """A field whose switches and gauges are left to a `Follower`, if it has one."""

    follower: Follower | None = None
    gauges = 0

    def switch(self, n: int) -> None:
        if self.follower and self.follower.active:
            self.follower.switch(n)

    def unswitch(self, n: int) -> None:
        if self.follower and self.follower.kick_steps:
            self.follower.unswitch(n)

    def first_switch(self, n: int, end: float, accurate: bool) -> float:
        if self.follower and self.follower.active:
            return self.follower.first_switch(n, end, accurate)
        return end

    def read_gauges(self, t: float, z: Bank, values: Floats) -> None:
        """The engine sees one gauge, a phase that moves as far as the worst of the field's."""
        assert self.follower is not None
        values[0] = PHASE_STEP * self.follower.crowding()
