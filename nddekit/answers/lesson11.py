"""The checks of lesson 11, What an ODE cannot do."""

import numpy as np
import scipy.linalg
import torch

from nddekit.arrays import as_array
from nddekit.exercises import Verdict, check
from nddekit.layers import NeuralDDE


def exercise_1(field: object) -> Verdict:
    x0 = torch.tensor([[-1.0], [0.5], [3.0]])
    return check(
        field,
        x0**2,
        {
            "The point travels for T = 2 units of time, so halve its speed.": 2 * x0**2 - x0,
            "The point starts at x_0, so it has only F(x_0) - x_0 to travel.": x0**2 + x0,
        },
        probe=lambda f: NeuralDDE(f, delays=2.0, T=2.0, method="rk4", dt=0.1)(x0),
        hint="The velocity must stay constant, so use y and not x.",
    )


def exercise_2(A: object) -> Verdict:
    def arrival(A: object) -> np.ndarray:
        """Where x' = A x carries the point (1, 0) in a unit of time."""
        matrix = as_array(A, "A")
        if matrix.shape != (2, 2):
            raise ValueError("A must have two rows of two numbers.")
        return scipy.linalg.expm(matrix)[:, 0]

    return check(
        A,
        [-1.0, 0.0],
        {
            "That turns by one radian. You need half a circle.": lambda x: np.isclose(
                x[0], np.cos(1)
            )
        },
        probe=arrival,
        hint="Rotate the plane.",
        praise="The paths are half circles, which never meet.",
        tol=0.002,  # This lets 3.14 pass for π.
    )


def exercise_3(a: object) -> Verdict:
    return check(
        a,
        4.0,
        {"That was the answer for τ = 1. Here it stops at -x_0 / 2.": 2.0},
        hint="Set the bracket equal to -1.",
    )
