"""The checks of lesson 13, Images."""

import numpy as np
import torch
from torch import Tensor

from nddekit.exercises import Verdict, check
from nddekit.layers import NeuralDDE


def exercise_1(more: object) -> Verdict:
    channels, filters = 5, 16
    return check(
        more,
        channels * filters,
        {
            "The first convolution is 1 × 1, not 3 × 3.": 9 * channels * filters,
            "Each filter still has only one bias.": (channels + 1) * filters,
        },
        hint="Only the first convolution sees the delayed channels.",
    )


def exercise_2(chance: object) -> Verdict:
    p, n = 0.94, 597
    variance = p * (1 - p) / n
    return check(
        chance,
        100 * np.sqrt(variance),
        {
            "That is a fraction. Multiply by 100.": np.sqrt(variance),
            "That is the variance.": 100 * variance,
        },
        probe=lambda f: f(p, n),
        hint="The number of right answers is binomial.",
        praise="To tell 98.3% from 98.5%, even MNIST's 10,000 test images are barely enough.",
    )


def exercise_3(learner: object, images: Tensor) -> Verdict:
    def examine(layer: object) -> str:
        if not isinstance(layer, NeuralDDE):
            return "not a layer"
        if layer.shift is None:
            return "fixed"
        (slope,) = torch.autograd.grad(layer(images[:3]).sum(), layer.shift)
        return "moves" if slope.any() else "stuck"

    return check(
        learner,
        "moves",
        {
            "Its delay is fixed. Pass learn_delays=True.": "fixed",
            "The field sees only the constant history, so start with τ below T.": "stuck",
        },
        probe=examine,
        hint="Build a NeuralDDE from f, as the lesson built `layer`.",
    )
