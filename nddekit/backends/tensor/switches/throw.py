"""Throwing switches: their new levels, and the size of each jump that f makes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.mesh import TERMS, position, rates

from . import jump_terms
from .evidence import with_entries
from .reading import Key, Levels, Reading, numbers
from .register import GRAZING, Register


class Due(NamedTuple):
    """Entries that leave their cells at one time, with the trial step's readings on each side."""

    time: float
    entries: dict[Key, np.ndarray]
    inside: Reading
    outside: Reading
    beyond: Sequence[Tensor]  # the field's arguments a little later still
    segments: Mapping[
        int, int
    ]  # that the lookups read, as one may pass a breakpoint at that very time


class Throw:
    """Throw the entries that are due. The slot has just been filled with the lookups at that time.

    Attributes
    ----------
    first, last : Reading
        The field with the old levels, and with the new.
    shares : list
        Of the kick.
    jumped : bool
        Whether f has jumped, and not just turned a corner.
    """

    def __init__(
        self, register: Register, read: Callable[..., Reading], held: Levels, due: Due, slot: int
    ) -> None:
        w = register.w
        self.register = register
        self.read = read
        self.due = due
        self.arguments: Sequence[Tensor] = w.rows.arguments(due.time, w.step.z)
        self.shares: list[jump_terms.Share] = []
        # Only a jump that something can move needs a kick, and none moves before the start.
        switches = [due.inside.switches.get(key) for key in due.entries]
        jumps = [s for s in switches if s and not s.form.corner]
        jumps += [due.inside.switches[key] for key in register.gates & due.entries.keys()]
        movable = any(s.form.argument.requires_grad or not s.clock for s in jumps)
        begun = register.continued or w.mesh.count > w.mesh.first
        self.kicking = register.taped and movable and begun

        if register.gates & due.entries.keys():
            self.arguments = self._past_gates(held)
        self.first = self._read(held, due.inside)
        self.last = self.first
        self.slopes = self._slopes(slot) if self.kicking else []
        if self.kicking and len(due.entries) > 1:
            due = self.due = due._replace(entries=self._driven() or due.entries)
        for key, entries in due.entries.items():
            self.outside = due.outside
            if self.last is not self.first:  # a switch just thrown may have changed its argument
                self.outside = read(due.outside.arguments, register.to_hold(self.last))
            # Entries that cross together go one by one, as each jump has its own δg.
            for group in entries[:, None] if self.kicking else [entries]:
                if key in self.last.switches and key in self.outside.switches:
                    self._flip(key, group)
        self.jumped = bool((self.last.value - self.first.value).abs().max() > register.noise.level)

    def _driven(self) -> dict[Key, np.ndarray]:
        """Those that the clock or the past throws. They go first, and may turn the others back."""

        def reads_state(key: Key) -> bool:
            switch = self.first.switches.get(key)
            if not (switch and switch.form.argument.requires_grad):
                return False
            g = switch.form.argument.flatten()[self.due.entries[key]].sum()
            x = self.first.arguments[1]
            (slope,) = torch.autograd.grad(g, x, retain_graph=True, allow_unused=True)
            return slope is not None and bool(slope.any())

        return {key: due for key, due in self.due.entries.items() if not reads_state(key)}

    def _past_gates(self, held: Levels) -> Sequence[Tensor]:
        """Arguments at which no gate is exactly on its edge, where its two branches would agree."""
        for arguments in (self.arguments, self.due.outside.arguments):
            switches = self.read(arguments, held).switches
            gates = self.register.gates & self.due.entries.keys() & switches.keys()
            if all(numbers(switches[k].form.argument)[self.due.entries[k]].all() for k in gates):
                return arguments
        return self.due.beyond

    def _read(self, held: Levels, nearby: Reading, before: Reading | None = None) -> Reading:
        """The field with these levels: here, or nearby if their branch is undefined here."""
        for arguments in (self.arguments, nearby.arguments):
            leaves = [x.detach().requires_grad_(self.kicking) for x in arguments]
            reading = self.read(leaves, held, before=before)
            if reading.held:
                break
        return reading

    def _slopes(self, slot: int) -> list[Tensor]:
        """The slopes in time of t, x and each lookup, just before the jump."""
        w = self.register.w
        f = self.first.value.detach()
        slopes = [torch.ones_like(self.arguments[0]), f]
        for j in range(w.lookups.count):
            piece = w.lookups.read[slot, j]
            theta = position(w.mesh, piece, w.lookups.at[slot, j])
            w.rows.mix(w.step.spare, 0, rates(w.mesh, piece, theta), w.mesh.coef[piece], TERMS)
            slope = w.rows.state(w.step.spare[0]).detach().clone()
            slopes.append(slope if piece < w.mesh.count else f)  # a delay of 0 reads x itself
        return slopes

    def _flip(self, key: Key, entries: np.ndarray) -> None:
        before = self.last
        held = dict(self.register.to_hold(before))
        held[key] = with_entries(held[key], self.outside.switches[key].form.level, entries)
        self.last = self._read(held, self.due.outside, before)
        if self.kicking:
            self._share(before, key, entries.item())

    def _share(self, before: Reading, key: Key, entry: int) -> None:
        """Add to the kick the jump from that reading to the last."""
        after = self.last
        if after.detached:  # the user has cut the gradient there, as in a straight-through estimate
            after = self.read(after.arguments, self.register.to_hold(after), cut=before.detached)
        jump = (after.value - before.value).detach().flatten()
        switch = self.first.switches[key]
        if not (switch.form.argument.requires_grad and jump.any()):
            return
        speed = jump_terms.speed(self.first, key, entry, self.slopes)
        new_level = self.outside.switches[key].form.level
        rise = numbers(new_level)[entry] - numbers(before.switches[key].level)[entry]
        real = jump.abs().max() > self.register.noise.level
        if 0 < speed * rise < math.inf:
            states = jump.nonzero()[:, 0]
            self.shares.append(jump_terms.Share(key, entry, states, jump[states] / speed))
            if real:
                g = numbers(switch.form.argument)[entry]
                self.register.rests.cross(key, entry, self.due.time, g, speed)
        elif real:
            self.register.lose(GRAZING.format(switch.name))
