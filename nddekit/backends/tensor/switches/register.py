"""What is known of a field's switches: which are held, which are on trial, and which are lost."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .evidence import SMALL, Noise, Suspect, hidden_jump
from .locating import Exit, Trial, sliver
from .operations import UNDIFFERENTIABLE
from .reading import Key, Levels, Reading, Switch, numbers
from .rests import Rests

CHATTER = 4  # returns across one edge, each within a few slivers of a step, that mean sliding
SLIVERS = 4
FEW_GATES = 256  # entries; a larger gate is held only once f has been seen to jump behind it

SLIDING = "`{}` goes back and forth across its jump without end. Smooth it, as with tanh."
GRAZING = "the argument of `{}` is not moving when it switches. Smooth it, as with tanh."
UNTRACKED = "breakpoints=False lets steps pass over `{}`. Leave that option out."
RANDOM = "the field is random, so `{}` switches at no definite time. Call eval() on it."
HIDDEN = (
    "it comes from no comparison that the solver can see. It may be a quotient such as "
    "g / g.norm(), a cast by bool(), the branch cut of atan2 or angle, argmax or "
    "the like, TorchScript, or a number that has left PyTorch, as by item(). Write it with "
    "comparisons of tensors, as in torch.where(y > c, a, b)."
)


class Register:
    """A switch of time alone is held from the first. One of the state starts as a suspect."""

    def __init__(self, w: Any, corners: bool, continued: bool) -> None:
        self.w = w
        self.continued = continued  # whether the solve goes on from an earlier one
        self.taped = torch.is_grad_enabled()
        self.noise = Noise(w.mesh.end - w.mesh.start)
        self.suspects: dict[Key, Suspect] = {}
        self.jumpy: set[Key] = set()  # switches of the state that are to be held
        self.loose: set[Key] = set()  # and those that jump but cannot be
        self.gated = False  # whether some corner is a gate
        self.gates: set[Key] = set()  # those that are to be held
        # For each entry: when it last left a level, which one, and its quick returns so far
        self.returns: dict[tuple[Key, int], tuple[float, float, int]] = {}
        self.rests = Rests()

        self.lost: tuple[float, str] | None = None  # when a jump could not be located, and why
        self.late = False  # whether a jump was found after crossings that had gone untested
        self.corners = corners  # whether to hold every switch of the state, jump or not
        self.sliding = False
        self.random = False
        self.blind_to_jumps = False  # see `Reading`
        self.blind_to_time = False
        self.bent = False  # whether hidden units may make a narrow window
        self.hidden_units: set[Key] = set()  # gates that are too many to hold
        self.rooted = False  # whether a root may meet 0
        self.replacing = False  # whether some operation needs its form for a derivative

    def meet(self, reading: Reading) -> None:
        """Take note of what has not been seen before."""
        self.blind_to_jumps |= self.taped and reading.blind_to_jumps
        self.blind_to_time |= self.w.method.adaptive and reading.blind_to_time
        self.bent |= self.w.method.adaptive and bool(reading.bends)
        self.rooted |= reading.has_root
        self.replacing |= self.taped and (reading.has_root or reading.overwrites)
        self._meet_gates(reading)
        followed = self.to_hold(reading)
        for key, switch in reading.switches.items():
            self.replacing |= switch.name in UNDIFFERENTIABLE
            known = key in followed or key in self.loose or key in self.suspects
            if not (switch.form.corner or known):
                self.suspects[key] = Suspect(key, switch.level.numel())
        self._meet_feeders(reading)

    def _meet_feeders(self, reading: Reading) -> None:
        """Hold what feeds a held switch or gate, whose argument would else jump within a step."""
        feeders = reading.gates.feeders | reading.gates.corner_feeders
        for key in (self.jumpy | self.gates) & feeders.keys() & reading.switches.keys():
            most = _most_beside(reading.switches[key])
            for feeder in feeders[key] & self.suspects.keys():
                if reading.switches[feeder].level.numel() <= most:
                    del self.suspects[feeder]
                    self.jumpy.add(feeder)
                    self.late |= self.w.mesh.count > self.w.mesh.first

    def _meet_gates(self, reading: Reading) -> None:
        """Choose the gates to hold. Where none can be, f's values must show the jump."""
        if reading.windowed and self.w.method.adaptive:
            self.gated = True
            for key in reading.ramps.keys() & reading.switches.keys():
                is_ramp = reading.switches[key].form.corner
                if is_ramp and not self._hold_gate(key, reading, FEW_GATES):
                    self._sample(key)
        self.gated |= bool(reading.gates.before)
        unexplained = reading.has_pole and not self.w.method.adaptive
        for key, corners in reading.gates.before.items():
            switch = reading.switches.get(key)
            most = FEW_GATES
            if switch:
                most = _most_beside(switch)
                most = most if key in self.jumpy else min(most, FEW_GATES)
            for corner in corners & reading.switches.keys():
                if self._hold_gate(corner, reading, most):
                    continue
                if not switch:
                    unexplained = True
                elif self.w.method.adaptive:
                    self._sample(corner)
        self.blind_to_jumps |= self.taped and unexplained

    def _hold_gate(self, corner: Key, reading: Reading, most: int) -> bool:
        """Hold a corner from now on, if it has at most so many entries. Say whether it is held."""
        few = reading.switches[corner].level.numel() <= most
        if not (few and self.w.options.tracking) or self.random:
            return False
        self.late |= corner not in self.gates and self.w.mesh.count > self.w.mesh.first
        self.gates.add(corner)
        return True

    def _sample(self, corner: Key) -> None:
        """Have f checked where a corner that is not held is passed."""
        self.hidden_units.add(corner)
        self.bent = True

    def to_hold(self, reading: Reading) -> Levels:
        """The levels that a reading used, for those switches that are to be held."""

        def wanted(key: Key, switch: Switch) -> bool:
            if key in self.gates and key not in self.loose:
                return True
            if not switch.clock:
                return key in self.jumpy or (self.corners and key not in self.loose)
            return self.w.options.tracking and (self.w.method.adaptive or not switch.form.corner)

        return {key: s.level for key, s in reading.switches.items() if wanted(key, s)}

    def test(self, suspect: Suspect, trial: Trial, at_end: Callable[[Levels], Tensor]) -> None:
        """Test a switch, and hold it from now on if f jumps there."""
        if suspect.key in self.jumpy or not suspect.jumps(trial, at_end, self.noise.level):
            return
        del self.suspects[suspect.key]
        switch = trial(0.0).switches[suspect.key]
        if self.w.options.tracking and not self.random:
            self.jumpy.add(suspect.key)
            self.late |= suspect.tests > 0
            return
        self.loose.add(suspect.key)
        if switch.form.argument.requires_grad or not switch.clock:
            self.lose((RANDOM if self.w.options.tracking else UNTRACKED).format(switch.name))

    def hold_thrown(self, before: Reading, after: Reading) -> None:
        """Hold the suspects that have jumped with a throw, or their jump might count again."""
        for key in self.suspects.keys() & before.switches.keys() & after.switches.keys():
            if not torch.equal(before.switches[key].level, after.switches[key].level):
                self.late |= self.suspects.pop(key).tests > 0
                self.jumpy.add(key)

    def hold_late(self, keys: Iterable[Key]) -> None:
        """Hold suspects at which f has just jumped unseen, and solve again."""
        if self.w.options.tracking and not self.random:
            for key in keys:
                del self.suspects[key]
                self.jumpy.add(key)
                self.late = True

    def due(self, accurate: bool) -> list[Suspect]:
        """The suspects to test on this trial step."""
        return [] if self.corners else [s for s in self.suspects.values() if s.due(accurate)]

    def inspect(self, trial: Trial) -> None:
        """Look for a jump that shows in no switch."""
        if self.blind_to_jumps and not self.lost and hidden_jump(trial, self.noise.level):
            self.lose(HIDDEN)

    def watch_rests(self, trial: Trial, keys: Iterable[Key], end: float) -> None:
        """Look for a crossing of these switches that had no speed, though it seemed to."""
        if not self.taped or self.lost:
            return
        mesh = self.w.mesh
        self.rests.note(trial, keys, mesh.time, self.continued and mesh.count == mesh.first)
        if left := self.rests.false_start(trial, end):
            self.lost = left.time, GRAZING.format(trial(1.0).switches[left.key].name)

    def begin_march(self) -> None:
        """Forget the crossings of the last march."""
        self.returns.clear()
        self.rests = Rests()

    def begin_again(self) -> None:
        """Prepare for a new solve, in which a jump that was hidden may be held."""
        self.late = False
        if self.lost and self.lost[1] == HIDDEN:
            self.lost = None

    def lose(self, cause: str) -> None:
        """Note that a jump in the present step cannot be located."""
        self.lost = self.lost or (self.w.mesh.time, cause)

    def slides(self, crossing: Exit, trial: Trial) -> bool:
        """Let go of a switch with an entry that keeps returning at once. Say if there is one."""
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
                    if key in self.jumpy:
                        self.sliding = True
                        self.lose(SLIDING.format(switch.name))
                    self.jumpy.discard(key)
                    self.loose.add(key)
                    return True
        return False


def _most_beside(switch: Switch) -> int:
    """Entries to hold on the way to it. A clamp has two for each, and a hidden layer many more."""
    return max(2 * switch.level.numel(), SMALL)
