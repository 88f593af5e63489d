"""Watching each step for what its stages may pass over: pulses, bumps and hidden jumps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nddekit.engine.control import SAFETY
from nddekit.engine.resolution import SHORTEST

from . import pulses
from .evidence import hidden_jump
from .locating import Trial, sliver
from .reading import Reading
from .register import HIDDEN, Register
from .squeeze import Squeeze

FIRST_LOOK = 8  # the step that is first searched for bumps. So are each double of it, and the last
BUMP_ROUNDING = 10  # units of the span: a shorter step towards a bump might not move the state

Reader = Callable[..., Reading]  # the field at (n, theta), a fraction of step n, and at a `pace`


class Lookout:
    """Asks for shorter steps, or for another solve, where no held switch would stop a step."""

    def __init__(self, w: Any, register: Register) -> None:
        self.w = w
        self.register = register
        self.spread = pulses.Spread()
        self.sampler = pulses.Sampler(w)
        self.squeeze = Squeeze(w)
        self.bumpy = False  # whether a function of the state may prove steep

    def survey(self, reading: Reading) -> bool:
        """Take in the field's first call. Say whether it has anything that limits the steps."""
        if not self.w.method.adaptive:
            return False
        self.bumpy = bool(reading.bumps)
        return bool(
            reading.gauges or reading.has_root or reading.blind_to_time or self.spread.wake(reading)
        )

    def crowding(self, stage: Reading) -> float:
        """How far the gauges have moved in this pass over the stages, over how far they may."""
        fresh = self.w.gauges.low[0] == math.inf
        mesh = self.w.mesh
        shortest = BUMP_ROUNDING * torch.finfo(self.w.rows.dtype).eps * (mesh.end - mesh.start)
        finest = mesh.width[mesh.count] / shortest
        return self.spread.widen(stage, fresh, self.register.rooted, finest)

    def step_to_surprise(self, n: int, trial: Trial, corners: Sequence[float]) -> float | None:
        """A shorter step to try, if f does something between the stages of step n."""
        w = self.w
        h = w.mesh.width[n]
        if self.register.blind_to_time:
            theta = pulses.first_surprise(w, n, trial, self.sampler.fractions(n))
            if theta:
                self.register.late |= self.sampler.refine(n, trial, theta)
                return max(min(theta, SAFETY) * h, SAFETY * self.sampler.spacing)
        theta = pulses.first_surprise(w, n, trial, corners) if corners else None
        return min(theta, SAFETY) * h if theta and theta * h > w.mesh.resolution else None

    def look_for_jump(self, n: int, read: Reader) -> None:
        """Look for a jump that no operation shows, in a step that is about to be accepted."""
        register = self.register
        if not (register.taped and self.w.method.adaptive) or register.lost:
            return
        on_root = register.rooted and self.w.mesh.width[n] < 2 * SHORTEST * self.w.mesh.resolution
        if self.squeeze.suspicious(n) and not on_root:
            # Time stands still, since a jump at a fixed time adds nothing to the gradient.
            trial = functools.cache(functools.partial(read, n, pace=0.0))
            register.noise.take_in(trial)
            # Rounding is magnified where f is steep, as it may be in so short a step.
            noise = register.noise.level / sliver(torch.finfo(self.w.rows.dtype).eps)
            if hidden_jump(trial, noise):
                register.lose(HIDDEN)

    def finds_bump(self, n: int, end: float, read: Reader) -> bool:
        """Whether a function of the state has newly levelled off, and may hide a narrow bump.

        A steep one is level nearly everywhere, so it is enough to look now and then.
        """
        steps = n + 1 - self.w.mesh.first
        due = (steps >= FIRST_LOOK and steps.bit_count() == 1) or end == self.w.mesh.last
        return due and self.bumpy and self.spread.wake(read(n, 1.0))
