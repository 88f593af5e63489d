"""The checks of lesson 4, Checking gradients."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from nddekit.exercises import Verdict, check
from nddekit.training.gradcheck import check_gradient

Loss = Callable[[], Tensor]


def exercise_1(best_step: object) -> Verdict:
    return check(
        best_step,
        lambda step: 1e-3 <= step <= 2e-2,
        {
            "That suits a one-sided difference, whose other error is ε. Here it is ε².": (
                lambda step: 1e-4 <= step < 1e-3
            ),
            "That is on the left arm of the V, where δ/ε is large.": lambda step: 0 < step < 1e-4,
        },
        hint="Make ε² and δ/ε equal.",
    )


def exercise_2(taylor_order: object) -> Verdict:
    def loss(p: np.ndarray) -> float:
        return np.exp(p).sum()

    p = np.array([1.5, 0.8, 1.0])
    v = np.array([0.6, 0.5, -0.6])
    right = np.exp(p)
    return check(
        taylor_order,
        [2.0, 1.0],
        {
            "The slope is 1 even for the right gradient. Did you subtract ε G·v?": [1.0, 1.0],
            "That is the ratio of the remainders. Take its logarithm to base 2.": [4.0, 2.0],
            "The step is halved, so take the logarithm to base 2.": np.log([4.0, 2.0]),
            "The ratio is upside down.": [-2.0, -1.0],
        },
        probe=lambda order: [order(loss, G, p, v) for G in (right, -right)],
        hint="Compute R(eps) and R(eps / 2). What is their ratio if R is proportional to ε²?",
        tol=0.05,
    )


def exercise_3(mended_loss: object, leaky_loss: Loss, p: Mapping[str, Tensor]) -> Verdict:
    def examine(loss: Loss) -> str:
        same_value = torch.isclose(loss(), leaky_loss(), rtol=0, atol=1e-6)
        if check_gradient(loss, p):
            return "mended" if same_value else "another loss"
        return "leaky" if same_value else "neither"

    return check(
        mended_loss,
        "mended",
        {
            "The gradient is right, but the value has changed. Keep the penalty.": "another loss",
            "The value is right, but the penalty is still cut off from a.": "leaky",
        },
        probe=examine,
        hint="Keep both terms, and build the second from p['a'] with tensor operations only.",
    )
