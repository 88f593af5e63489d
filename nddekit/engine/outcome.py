"""Why a solve stopped. `nddekit.errors` puts it into words."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .work import Work

OK = 0
FULL = 1  # the arrays have no room for another step
INTERRUPTED = 2
STEP_LIMIT = 3
CRAWLING = 4  # steps like the recent ones would pass the limit
STALLED = 5  # the step size fell to nothing
NOT_FINITE = 6
BLOWS_UP = 7
UNSETTLED = 8  # a fixed step that looks into itself did not converge
SLIDING = 9  # a lookup crosses one jump back and forth without end
BAD_DELAY = 10
FUTURE = 11  # a lookup reads a later time than t
OUTSIDE = 12  # a lookup reads beyond its source
UNRESOLVED = 13  # the gradient could not be confirmed to its tolerance
CHATTER = 14  # an event happens again and again in no time
DEEP = 15  # as STEP_LIMIT or CRAWLING, where most steps followed a state that is next to nothing
SINGULAR = 16  # the gradient's error is large, and finer meshes hardly lessen it

NO_LOOKUP = -1
# A solve that breaks down is said to blow up if x has grown by GROWN. From rest that says nothing,
# so x must also be near overflow, or have grown by STILL_GROWING over the last few steps.
OVERFLOW = 1e30
GROWN = 1e3
STILL_GROWING = 1.5
LAST_STEPS = 10


class Outcome:
    """How the solve went."""

    status: int
    culprit: int  # the lookup to blame, or NO_LOOKUP
    evaluations: int
    halt: int  # set from another thread, to interrupt


def fail(w: Work, status: int, culprit: int) -> None:
    """Stop the solve. The first cause is the one that is reported."""
    if w.outcome.status == OK:
        w.outcome.status = status
        w.outcome.culprit = culprit


def break_down(w: Work, status: int) -> None:
    """Stop because no step can be taken, and say if the reason is that x blows up."""
    initially = w.rows.largest(w.step.initial, 1)
    grown = w.rows.largest(w.step.k, 1) > GROWN * initially > 0
    fail(w, BLOWS_UP if grown or blowing_up(w) else status, NO_LOOKUP)


def blowing_up(w: Work) -> bool:
    """Whether x looks as if it were on its way to infinity."""
    mesh = w.mesh
    if mesh.count == mesh.first:
        return False
    now = w.rows.largest(w.step.k, 1)
    initially = w.rows.largest(w.step.initial, 1)
    lately = w.rows.largest(mesh.coef[max(mesh.count - LAST_STEPS, mesh.first)], 1)
    return now > GROWN * initially and (now > OVERFLOW or now > STILL_GROWING * lately > 0)
