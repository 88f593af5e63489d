"""The checks of lesson 3b, The small solver."""

from nddekit.exercises import Verdict, check


def exercise_1(y: object) -> Verdict:
    return check(
        y,
        2.6,
        {
            "That is a row itself. The place falls between two rows.": lambda y: y in (2, 3),
            "Count the delay in steps: it is τ / dt rows long.": 4.2,
            "That is x at the time τ. Go back by τ from the time 1.": 4.6,
            "The weights are the wrong way round. The nearer row counts for more.": 2.4,
        },
        hint="The time 1 is row 2. Go back τ / dt rows, and read along the straight line.",
    )


def exercise_2(slope_in_tau: object) -> Verdict:
    # For 1 < τ < 2 the method of steps gives x(2) = -1 + (2 - τ)² / 2.
    tau = 1.25
    return check(
        slope_in_tau,
        tau - 2,
        {
            "That is x(2) itself. Call backward() on it, and read the gradient of the delay.": (
                -1 + (2 - tau) ** 2 / 2
            ),
            "That is the slope of the sum of all the rows. Take the last alone.": (
                lambda slope: slope < -2
            ),
        },
        probe=lambda f: f(tau),
        hint="Make the delay a tensor with requires_grad=True, and solve up to T = 2.",
        tol=0.01,
        seconds=5,
    )


def exercise_3(fine_step: object) -> Verdict:
    return check(
        fine_step,
        0.001,
        {"That is what Euler's method would need. Ours is of second order.": 0.00001},
        hint="The error is proportional to dt², and must fall by a factor of 10,000.",
        tol=0.1,
    )
