"""The checks of lesson 6, Learning the delay."""

from torch import Tensor

from nddekit.exercises import Verdict, check
from nddekit.training.descent import TrainingRecord


def exercise_1(tau_after_one_step: object, record: TrainingRecord) -> Verdict:
    before, after = record.params["tau"][:2]
    return check(
        tau_after_one_step,
        after,
        {"That is a step uphill. Adam moves against the slope.": 2 * before - after},
        hint="What is m/√v when m = G and v = G²? You do not need the size of G.",
    )


def exercise_2(unbiased: object, true_tau: float) -> Verdict:
    return check(
        unbiased,
        lambda tau: abs(tau - true_tau) < 0.002,
        {
            "Both errors have the same sign, so an average keeps them.": (
                lambda tau: 0.035 < tau - true_tau < 0.05
            ),
            "You have gone the wrong way, towards larger steps.": (
                lambda tau: 0.07 < tau - true_tau < 0.1
            ),
        },
        hint="Write fitted(h) = τ + c h for both steps, and eliminate c.",
    )


def exercise_3(recover: object, late: Tensor) -> Verdict:
    return check(
        recover,
        lambda final: abs(final["x0"] - 2) < 0.02 and abs(final["tau"] - 1) < 0.005,
        {
            "The history did not move. Give it requires_grad=True.": lambda final: (
                "x0" not in final
            ),
            "τ did not move. Hold only a and b.": lambda final: "tau" not in final,
            "a or b moved too. Hold them at -2.": lambda final: "a" in final or "b" in final,
        },
        probe=lambda f: f(late).final,
        hint="Try a smaller learning rate, or more epochs.",
        seconds=8,
    )
