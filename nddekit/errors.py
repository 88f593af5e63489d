"""Why a solve stopped, in words."""

from collections.abc import Sequence

from nddekit.engine import outcome


class SolveError(RuntimeError):
    """A solve could not finish. `time` is how far it got."""

    def __init__(self, message: str, time: float = float("nan")) -> None:
        super().__init__(message)
        self.time = time


UNRESOLVED = (
    "The gradient could not be confirmed to the tolerance, even on a finer mesh. The field may "
    "have many corners, an infinite derivative, or a spike so brief that the rounding of t "
    "matters, which is better written as an impulse. A larger rtol or fixed steps avoid the check."
)
STIFF_FIELD = " A stiff model needs implicit steps: write it as an nk.equation."
SINGULAR = (
    "The gradient would be wrong, since finer steps hardly lessen its error. The right-hand side "
    "seems to have an infinite slope, as abs(y)**0.5 has at y = 0. An nk.equation can "
    "differentiate a root whose base passes through zero. Or round it off, as (y**2 + 1e-8)**0.25. "
    "If an nk.DDE stays on a corner, as relu(1 - x.sum()) does at a total of 1, use compiled=False."
)
_MANY_STEPS = (
    "The span is very long for the solution's fastest changes, or for its samples. Check the "
    "parameters, shorten the span, or raise max_steps.{stiff}"
)
_CAUSES = {
    outcome.FULL: "its steps would need more than 8 GB of memory. Solve in shorter stretches.",
    outcome.STEP_LIMIT: f"it reached the limit of {{limit:,}} steps. {_MANY_STEPS}",
    outcome.CRAWLING: f"at this pace it would pass the limit of {{limit:,}} steps. {_MANY_STEPS}",
    outcome.DEEP: (
        "it needs more than the limit of {limit:,} steps. Most of them follow a state that has "
        "fallen to next to nothing, in case it recovers. If its tiny values do not matter, give "
        "atol: the size below which errors are ignored. Or raise max_steps.{stiff}"
    ),
    outcome.STALLED: "the step size fell to nothing. The equation is singular there.",
    outcome.NOT_FINITE: (
        "the right-hand side is not finite there. Look for a NaN parameter, a division by zero, "
        "or a logarithm, root or power of a negative number."
    ),
    outcome.BLOWS_UP: (
        "the solution blows up. Check the signs and sizes of the parameters. With fixed steps, "
        "dt may also be too large for a stiff equation."
    ),
    outcome.UNSETTLED: (
        "the step is longer than a delay and too long to converge. Use a smaller dt."
    ),
    outcome.SLIDING: (
        "{name} goes back and forth across a jump without end, so there is no ordinary solution. "
        "Smooth the jump, as with tanh."
    ),
    outcome.CHATTER: (
        "{name} happens again and again in no time, as a bouncing ball does when it comes to "
        "rest. End the solve before then, or let the jump take the state clear of the threshold."
    ),
    outcome.FUTURE: "{name} looks into the future. A delayed time must not be later than t.",
}


def failure(
    status: int,
    time: float,
    name: str,
    lag: float,
    limit: int,
    gap: str,
    stiff: str = STIFF_FIELD,
    member: Sequence[int] = (),
) -> Exception:
    """The exception for a status of the engine.

    `name` is the lookup to blame, if there is one, and `gap` says where the history is undefined.
    `stiff` is the advice for too many steps, in case stiffness is the cause.
    """
    where = f" in batch member {list(member)}" if member else ""
    if status == outcome.BAD_DELAY:
        return ValueError(
            f"The delay in {name} is {lag:g}{where}. A delay (tau) must be finite and not "
            "negative, as an equation cannot look into the future. While learning one, clamp it."
        )
    if status == outcome.OUTSIDE:
        return ValueError(
            f"{name} is needed beyond the end of its Series{where}. Give samples that cover the "
            "whole span, or solve to an earlier time."
        )
    if status == outcome.SINGULAR:
        return SolveError(SINGULAR)
    stopped = f"The solve stopped near t = {time:.6g}{where}"
    if gap and status in (outcome.NOT_FINITE, outcome.STALLED):
        return ValueError(f"{gap} {stopped}. Define the history wherever the equation reads it.")
    cause = _CAUSES[status].format(name=name, limit=limit, stiff=stiff)
    return SolveError(f"{stopped}: {cause}", time)
