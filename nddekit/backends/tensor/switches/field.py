"""The part of `engine.primitives.Field` that the adjoint's field and backprop's have in common."""

from nddekit.engine.primitives import Bank, Field, Floats
from nddekit.engine.resolution import PHASE_STEP

from .follower import Follower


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
        if not self.follower:
            return end
        time = self.follower.first_switch(n, end, accurate) if self.follower.active else end
        if accurate and time == end and not self.follower.due:
            self.follower.check_step(n, end)
        return time

    def read_gauges(self, t: float, z: Bank, values: Floats) -> None:
        """The engine sees one gauge, a phase that moves as far as the worst of the field's."""
        assert self.follower is not None
        values[0] = PHASE_STEP * self.follower.lookout.crowding(self.follower.latest)
