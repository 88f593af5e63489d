"""The kinds of equation that people bring, against independent references, under the defaults.

To add a case of kinds.json, put its equation and the arguments of `solve` in `PROBLEMS`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import nddekit as nk

FILE = Path(__file__).with_name("kinds.json")
CASES = {case["name"]: case for case in json.loads(FILE.read_text(encoding="utf-8"))["cases"]}
WEIGHTS = CASES["network_matrix"]["constants"]["W"]


@nk.equation(shapes={"x": 12, "W": (12, 12)})
def network_matrix(t, x, W=WEIGHTS, gain=1.0, tau=1.0):
    return -x(t) + gain * W @ np.tanh(x(t - tau))


@nk.equation(shapes={"x": 4, "drive": 4})
def network_mean_field(t, x, drive=(1, 2, 3, 4), K=1.0, tau=1.0):
    return drive - x(t) + K * np.mean(x(t - tau))


@nk.equation
def daily_infusion(t, x, rate=1.0, hours=1.0, tau=1.0):
    return rate * (t % 24 < hours) - 0.1 * x(t - tau)


PROBLEMS = {
    "daily_infusion": (daily_infusion, {"history": 0.0}),
    "network_matrix": (network_matrix, {"history": np.cos(np.arange(12))}),
    "network_mean_field": (network_mean_field, {"history": 0.0}),
}


def miss(found, expected):
    """The largest error, relative to the larger of 1 and the largest entry."""
    expected = np.reshape(expected, np.shape(found))
    return np.abs(found - expected).max() / max(1, np.abs(expected).max())


@pytest.mark.parametrize("name", PROBLEMS)
def test_values_and_derivatives(name):
    case = CASES[name]
    equation, arguments = PROBLEMS[name]
    model = equation(**case["parameters"])
    x = nk.solve(model, t=[0, *case["times"]], **arguments).x[1:]
    assert miss(x.detach().numpy(), case["reference"]["x"]) < 1e-5

    leaves = [getattr(model, key) for key in case["derivatives"]]
    slopes = np.array([torch.autograd.grad(one, leaves, retain_graph=True) for one in x.flatten()])
    for column, (key, expected) in enumerate(case["derivatives"].items()):
        allowed = max(1e-4, case["accuracy"]["derivatives"][key])
        assert miss(slopes[:, column], expected["x"]) < allowed, key
