"""The checks of lesson 15, Several and varying delays."""

import sympy

from nddekit.exercises import Verdict, check
from nddekit.models.definition import equation
from nddekit.models.equation import Equation
from nddekit.models.model import EquationModel

BELT_TAU = 1.1
BELT_DRIFT = 0.035


def exercise_1(echoes: object) -> Verdict:
    return check(
        echoes,
        [2, 6, 14],
        {
            "The first is right, but the delay keeps growing after it.": list(range(2, 20, 2)),
            "That adds the delay as it was at b. Use the delay when the echo arrives.": (
                lambda found: found[0] == 1
            ),
        },
        hint="Solve t/2 - 1 = b for t, starting from b = 0.",
    )


def exercise_2(ordered: object) -> Verdict:
    t, r, w, tau1, gap = sympy.symbols("t r w tau1 gap")
    x = sympy.Function("x")

    def field(second: sympy.Expr) -> sympy.Expr:
        return r * x(t) * (1 - w * x(t - tau1) - (1 - w) * x(t - second))

    return check(
        ordered,
        field(tau1 + gap),
        {
            "The second delay is tau1 + gap, and not gap alone.": field(gap),
            "Both parts of the delay are subtracted from t.": field(tau1 - gap),
        },
        # The answer may be the bare function, or what @nk.equation makes of it.
        probe=lambda f: f.rhs[0] if isinstance(f, Equation) else f(t, x, r, w, tau1, gap),
        hint="Copy the right-hand side of two_ages, and replace tau2.",
    )


def worn_belt() -> EquationModel:
    """The model behind the measurements of exercise 3."""
    return equation(lambda t, x: -x(t - BELT_TAU - BELT_DRIFT * t))()


def exercise_3(drift: object) -> Verdict:
    return check(
        drift,
        BELT_DRIFT,
        {"That is τ. The drift is the other parameter.": BELT_TAU},
        hint="Give nk.fit history=1.0, and bounds for tau and d.",
        tol=0.1,
    )
