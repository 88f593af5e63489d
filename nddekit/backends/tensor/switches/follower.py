"""Following a field's switches through a solve."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.breakpoints import record_break
from nddekit.engine.lookups import hold, probe, probe_into, unprobe
from nddekit.engine.mesh import NO_JUMP, TERMS, locate
from nddekit.engine.outcome import CRAWLING, DEEP, NO_LOOKUP, SLIDING, STEP_LIMIT, fail
from nddekit.engine.primitives import FIRST_SLOT, LAG_SLOT, SCRATCH_SLOT
from nddekit.engine.work import Work

from ..loops import integrate
from ..surroundings import NOTHING, Dice
from . import halts, jump_terms, pulses, seams
from .evidence import largest
from .handover import still_near
from .locating import Search, Trial, sliver
from .lookout import Lookout
from .reading import Levels, Reading
from .register import Register
from .throw import Due, Throw

WITNESS_SLOT = LAG_SLOT  # a call in this slot holds no switch. A kick's slot is negative.
# Steps stop on a field's corners if it has this few. With more, to refine the mesh is much cheaper.
FEW_CORNERS = 256
FLOAT64_CORNERS = 4096  # or this few in float64, whose tolerance would take a far finer mesh
MOST_CORNER_STOPS = 2000  # after which they are let go, since some argument may be mere rounding
AT_ONCE = 100  # resolutions, in which a halted state that a throw sets going regains its edge
IDLE_RETRIES = 200  # beyond two for each entry, with no step between: then the solve cannot go on


class Follower:
    """A field with its switches held. Call it in place of the field, after setting `slot`.

    Attributes
    ----------
    active : bool
        Whether there is anything to watch.
    """

    w: Any  # the solve's `Work`, whose rows and field are this backend's

    def __init__(
        self,
        function: Callable[..., Tensor],
        handover: Levels | None,
        corners: bool = False,
    ) -> None:
        self.function = function
        self.handover = handover  # from the solve that this one continues, if there is one
        self.corners = corners  # whether to hold them from the start
        self.slot = WITNESS_SLOT
        self.active = True
        self.surveyed = False

        self.held: Levels = {}
        self.held_in: dict[int, Levels] = {}  # each step
        self.seen_in: dict[int, Levels] = {}  # those of other switches, where they were read
        self.opening: Levels = {}  # before any throw at the initial time

        self.step = -1
        self.retries = 0  # of the present step, in a row
        self.stale_plan = False  # whether the step's end was planned before its start was a break
        self.throws = 0  # in this march
        self.due: Due | None = None
        self.ending: seams.Ending | None = None  # of the trial step
        self.ended: seams.Ending | None = None  # of the step before
        self.shares: list[jump_terms.Share] = []  # of the kick that is being recorded
        self.kick_steps: list[int] = []
        self.before_jump: Reading | None = None

    def attach(self, w: Work) -> None:
        """Serve this solve."""
        self.w = w
        self.register = Register(w, self.corners, self.handover is not None)
        self.lookout = Lookout(w, self.register)
        w.field.gauges = int(w.method.adaptive)

    def integrate(self) -> None:
        """Solve, and again if a jump may have been stepped over before it was known of."""
        self.register.late = True
        while self.register.late:
            self.register.begin_again()
            integrate(self.w)
        if self.register.sliding and self.w.outcome.status in (CRAWLING, DEEP, STEP_LIMIT):
            self.w.outcome.status = SLIDING

    def levels_at(self, t: float) -> Levels:
        """The levels in the step that gives x(t), for a solve that continues from there."""
        mesh = self.w.mesh
        n = locate(mesh, t + mesh.resolution, mesh.first, mesh.count - 1, mesh.first)
        return {**self.seen_in.get(n, {}), **self.held_in.get(n, {})}

    def take_up_corners(self, arguments: Sequence[Tensor]) -> bool:
        """Hold the corners in later marches, if a call has some but few. Say whether it has."""
        reading = Reading(self.function, arguments, {}, corners=True)
        held = self.register.to_hold(reading)
        count = sum(s.level.numel() for key, s in reading.switches.items() if key not in held)
        few = FLOAT64_CORNERS if self.w.rows.dtype is torch.float64 else FEW_CORNERS
        if not 0 < count <= few:
            return False
        self.register.corners = True
        self.active = True
        return True

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not self.active:
            return self.function(*arguments)
        if not self.surveyed:
            return self._survey(arguments)
        if self.slot < 0:
            return jump_terms.kick(self._read(arguments, self.held), self.shares)
        if self.slot == SCRATCH_SLOT:
            return self._around_jump(arguments)
        w = self.w
        held = {} if self.slot == WITNESS_SLOT else self.held
        if w.lookups.replaying and self.slot != WITNESS_SLOT:
            held = self.held_in[w.mesh.first + (self.slot - FIRST_SLOT) // w.method.stages]
        opening = self.register.taped and self.slot in (WITNESS_SLOT, FIRST_SLOT)
        if not (held or opening or w.field.gauges or self.register.replacing):
            return self.function(*arguments)
        reading = self.latest = self._holding(arguments, held, whole=opening)
        return jump_terms.tied(reading) if opening else reading.value

    def _survey(self, arguments: Sequence[Tensor]) -> Tensor:
        """Make the first call, and stop watching if it shows nothing."""
        self.surveyed = True
        self.dice = Dice(self.w.rows.device)
        reading = self.latest = Reading(self.function, arguments, {}, self.register.corners)
        self.register.random = self.dice.thrown()
        self.checkpointed = bool(reading.checkpointed)
        self.register.meet(reading)
        forced = self.lookout.survey(reading)
        if not (forced or any(s.clock or s.level.numel() == 1 for s in reading.switches.values())):
            self.w.field.gauges = 0  # as no `if` can lead to a function of time later on
        self.active = bool(
            forced
            or self.register.bent
            or self.register.replacing
            or self.register.blind_to_jumps
            or self.register.suspects
            or self.register.gated
            or self.register.to_hold(reading)
        )
        return jump_terms.tied(reading)

    def _read(self, arguments: Sequence[Tensor], held: Levels, **options: Any) -> Reading:
        """A call that is no stage, and so must not use up random numbers."""
        with self.dice.loaded() if self.register.random else NOTHING:
            corners = self.register.corners or self.register.gated
            return self._holding(arguments, held, corners=corners, **options)

    def _holding(self, arguments: Sequence[Tensor], held: Levels, **options: Any) -> Reading:
        """A reading with the switches held, unless a branch is undefined past its edge."""
        options["checkpointed"] = self.checkpointed
        if held:
            with contextlib.suppress(Exception):  # a true fault is raised again below
                reading = Reading(self.function, arguments, held, **options)
                if reading.value.isfinite().all():
                    return reading
        return Reading(self.function, arguments, {}, **options)

    def _around_jump(self, arguments: Sequence[Tensor]) -> Tensor:
        """The engine asks for f before and after a lookup jumps, and switches jump with it."""
        before = self.before_jump
        if before is not None and before.arguments[0] != arguments[0]:
            before = None
        reading = self.before_jump = self._read(arguments, self.held, before=before)
        self.held = self.register.to_hold(reading)
        self.due = self.ending = self.ended = None
        return reading.value

    def first_switch(self, n: int, end: float, accurate: bool) -> float:
        """See `Field.first_switch`. The step's own start means that it must be tried again."""
        time = self._search(n, end, accurate)
        self.retries = self.retries + 1 if time == self.w.mesh.time else 0
        if self.retries > IDLE_RETRIES + 2 * sum(level.numel() for level in self.held.values()):
            fail(self.w, SLIDING, NO_LOOKUP)
        return time

    def _search(self, n: int, end: float, accurate: bool) -> float:
        mesh = self.w.mesh
        self.due = self.ending = None
        if self.stale_plan:
            self.stale_plan = False
            if mesh.time + self.w.lookups.shortest < end:
                return mesh.time
        suspects = self.register.due(accurate)
        blind = self.register.blind_to_jumps or self.register.blind_to_time or self.register.bent
        wanted = suspects or n == mesh.first or (accurate and (self.held or blind))
        if not (wanted and math.isfinite(self.w.rows.largest(mesh.coef[n], TERMS))):
            return end

        trial = functools.cache(functools.partial(self._read_at, n))
        self.register.meet(trial(0.0))
        self.register.noise.take_in(trial)
        if self.handover and n == mesh.first and self._take_over(self.handover, trial(0.0)):
            return mesh.time
        switches = trial(0.0).switches.items()
        self.seen_in[n] = {key: s.level for key, s in switches if not s.form.corner}
        if self.ended:
            self._hold_slipped(self.ended, trial)
        for suspect in suspects:
            self.register.test(suspect, trial, functools.partial(self._at_end, trial))
        followed = self.register.to_hold(trial(0.0))
        if followed.keys() != self.held.keys():
            self.held = followed
            return mesh.time
        if not accurate:
            return end
        corners = (
            pulses.corner_samples(trial, self.register.hidden_units) if self.register.bent else []
        )
        windowed = self.w.method.adaptive and trial(0.0).windowed
        flips = [theta for s in suspects if windowed for theta in s.corners]
        samples = sorted([*corners, *pulses.window_samples(flips)])
        if shorter := self.lookout.step_to_surprise(n, trial, samples):
            self.w.control.h = shorter
            return mesh.time
        self.register.inspect(trial)
        self.register.watch_rests(trial, [*self.held, *(s.key for s in suspects)], end)

        crossing = Search(trial, list(self.held)).first(corners) if self.held else None
        found_at_once = crossing is not None and crossing.low == 0
        if self.ended and not found_at_once:
            self.due = seams.overdue(self.ended, trial, list(self.held), mesh.time)
            if self.due:
                return mesh.time
        segments = self.w.lookups.segment.copy()
        if crossing is None:
            if self.held or suspects:
                self.ending = seams.Ending(trial(1.0), segments)
            return end
        if self.register.slides(crossing, trial):
            self.held = self.register.to_hold(trial(0.0))
            return mesh.time
        part = crossing.high * mesh.width[n]
        if crossing.low == 0 or part <= (AT_ONCE if mesh.rough[n] else 1) * mesh.resolution:
            end = mesh.time
        elif part < mesh.width[n] - mesh.resolution:
            end = mesh.time + part
        outside = trial(crossing.high)
        beyond = outside
        if self.register.gates:
            beyond = trial(crossing.high + sliver(torch.finfo(self.w.rows.dtype).eps))
        inside = trial(crossing.low)
        self.due = Due(end, crossing.entries, inside, outside, beyond.arguments, segments)
        self.ending = seams.Ending(outside, segments)
        return end

    def _hold_slipped(self, ended: seams.Ending, trial: Trial) -> None:
        """Hold the suspects at which f has jumped since the last step."""
        register = self.register
        if missed := seams.slipped(ended, trial, list(register.suspects)):
            before = self._read(ended.reading.arguments, self.held, whole=False)
            if largest(before.value - trial(0.0).value) > register.noise.level:
                register.hold_late(missed)

    def _take_over(self, handover: Levels, start: Reading) -> bool:
        """Hold the levels that the earlier solve left, where f depends on them. Say if any are."""
        self.handover = {}
        register = self.register
        if not (register.taped and self.w.options.tracking) or register.random:
            return False
        # All are read together, since one switch may feed another, as in t % 24 < 8.
        before = self._read(start.arguments, handover, keep=functools.partial(still_near, start))
        switches = before.switches.items()
        levels = {key: s.level for key, s in switches if not torch.equal(s.level, s.form.level)}
        for key in levels.keys() & register.suspects.keys():
            alone = self._read(start.arguments, {key: levels[key]}, whole=False)
            if max(largest(r.value - start.value) for r in (alone, before)) > register.noise.level:
                del register.suspects[key]
                register.jumpy.add(key)
        held = register.to_hold(before)
        if levels.keys().isdisjoint(held):
            return False
        self.held = held
        self.ended = seams.Ending(before, self.w.lookups.segment.copy(), earlier=True)
        return True

    def check_step(self, n: int, end: float) -> None:
        """Look over a step that is about to be accepted. If it shows a bump, solve again."""
        self.lookout.look_for_jump(n, self._read_at)
        if self.lookout.finds_bump(n, end, self._read_at):
            self.register.late = self.active = True
            self.w.field.gauges = 1

    def _read_at(self, n: int, theta: float, pace: float = 1.0) -> Reading:
        mesh = self.w.mesh
        with torch.no_grad():
            probe(self.w, n, theta)
        t = mesh.left[n] + pace * theta * mesh.width[n]
        return self._read(self.w.rows.arguments(t, self.w.step.z), self.held)

    def _at_end(self, trial: Trial, levels: Levels) -> Tensor:
        return self._read(trial(1.0).arguments, {**self.held, **levels}, whole=False).value

    def switch(self, n: int) -> None:
        """See `Field.switch`."""
        if n < self.step:  # the solve has begun again
            self.held = self.opening or self.held_in[n]
            self.throws = 0
            self.seen_in.clear()
            self.kick_steps.clear()
            self.register.begin_march()
            self.before_jump = self.ending = self.ended = None
        elif self.due and self.due.time == self.w.mesh.time:
            self._throw(n, self.due)
        if n > self.step:
            self.ended = self.ending
        self.step = n
        self.due = None
        self.held_in[n] = self.held

    def _throw(self, n: int, due: Due) -> None:
        """Give the crossing's entries their new levels, at the start of step n."""
        w = self.w
        if n == w.mesh.first:
            self.opening = self.opening or self.held
        slot = -1 - len(self.kick_steps)
        hold(w, n)
        segments = w.lookups.segment
        w.lookups.segment = due.segments
        probe_into(w, slot, n, 0.0)
        w.lookups.segment = segments
        throw = Throw(self.register, self._read, self.held, due, slot)
        if throw.shares:
            self.shares = throw.shares
            w.field.evaluate(slot, w.mesh.time, w.step.z, 1.0, w.step.spare, 0)
            w.rows.add(w.step.k, 0, 1.0, w.step.spare, 0)
            self.kick_steps.append(n)
        self.throws += 1
        if self.throws > MOST_CORNER_STOPS:
            self.register.corners = False
        if throw.jumped and self.register.gates & throw.due.entries.keys():
            self.register.hold_thrown(throw.first, throw.last)
        self.held = self.register.to_hold(throw.last)
        halts.land(w, n, throw, functools.partial(self._read_at, n))
        w.mesh.rough[n] = 1
        record_break(w, n, 1 if throw.jumped else 2, NO_JUMP)
        self.stale_plan = True

    def unswitch(self, n: int) -> None:
        """Transpose `switch`."""
        w = self.w
        first, last = np.searchsorted(self.kick_steps, [n, n + 1]).tolist()
        for number in range(last - 1, first - 1, -1):
            w.field.pull(-1 - number, 1.0, w.sweep.lam, 0, w.sweep.lam_z)
            unprobe(w, -1 - number, n)
